"""The ``cosine`` observer, which maximizes the cosine similarity of data and decoded data."""

from dataclasses import dataclass

import anyquant as aq
from anyquant.extend import (
    Array,
    Blocks,
    Histogram,
    HistogramCalibrator,
    Register,
    Statistics,
    clamp,
    namespace,
)
from anyquant.methods.moments import folded_sums
from anyquant.observers.sample import Sample

# Cosine similarity ignores length, so this fraction of the squared error is added to break ties.
_TIE_BREAK = 2.0**-10
# Longer blocks are searched through their histogram, which has fewer points than they have values.
_LONGEST_EXACT = 2**17


@dataclass(frozen=True)
class Cosine(HistogramCalibrator):
    def choose(self, statistics: Statistics, scheme: aq.Scheme) -> aq.Params:
        return Sample.choose(Histogram(**statistics), scheme, _search)

    def choose_once(self, blocks: Blocks) -> aq.Params:
        if blocks.size > _LONGEST_EXACT:
            return super().choose_once(blocks)
        return _search(Sample.of_blocks(blocks))


def _search(sample: Sample) -> aq.Params:
    xp = namespace(sample.values)

    def dot(a: Array, b: Array) -> Array:
        return folded_sums(sample.counts * a * b)  # A GPU's own order changes with the rows.

    def squared_sine(values: Array, decoded: Array) -> Array:
        # 1 - cosine would cancel in float32, so this uses the error's part orthogonal to the data.
        error, signal = decoded - values, clamp(dot(values, values), low=2.0**-60)
        orthogonal = error - values * (dot(error, values) / signal)[:, None]
        length = dot(decoded, decoded)
        sine = dot(orthogonal, orthogonal) / clamp(length, low=2.0**-60)
        sine = xp.where(length > 0, sine, xp.ones_like(sine))
        return sine + _TIE_BREAK * dot(error, error) / signal

    return sample.search(squared_sine)


@aq.hookimpl
def anyquant_observers(register: Register) -> None:
    register("cosine", lambda: Cosine)
