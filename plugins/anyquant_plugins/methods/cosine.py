"""The ``cosine`` observer: the range under which quantizing turns the data by the least angle."""

from dataclasses import dataclass

import anyquant as aq
from anyquant.extend import (
    Array,
    Blocks,
    Histogram,
    HistogramCalibrator,
    Register,
    Sample,
    Statistics,
    clamp,
    namespace,
)

# An angle is blind to length, so this share of the squared error settles its ties.
_TIE_BREAK = 2.0**-10
# Longer blocks have more values than their histogram has points.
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
        return xp.sum(sample.counts * a * b, axis=1)

    def squared_sine(values: Array, decoded: Array) -> Array:
        # From the error's part across the data: 1 - cosine itself would cancel in float32.
        error, signal = decoded - values, clamp(dot(values, values), low=2.0**-60)
        across = error - values * (dot(error, values) / signal)[:, None]
        length = dot(decoded, decoded)
        sine = dot(across, across) / clamp(length, low=2.0**-60)
        sine = xp.where(length > 0, sine, xp.ones_like(sine))
        return sine + _TIE_BREAK * dot(error, error) / signal

    return sample.search(squared_sine)


@aq.hookimpl
def anyquant_observers(register: Register) -> None:
    register("cosine", lambda: Cosine)
