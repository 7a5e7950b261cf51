"""The ``entropy`` observer, which chooses the range with the least KL divergence, KL(P || Q).

P is the histogram, with the clipped values added to the outermost bins. Q spreads the values that
round to each level evenly over that level's cell, which is the interval that rounds to it. Exact
zeros are left out, since quantization preserves them.
"""

import dataclasses
from dataclasses import dataclass
from itertools import pairwise

import anyquant as aq
from anyquant.common.arrays import FLOAT32_SMALLEST_NORMAL, floats, pick, rank_within
from anyquant.extend import (
    Array,
    Blocks,
    Histogram,
    HistogramCalibrator,
    Range,
    Register,
    Statistics,
    clamp,
    device_of,
    namespace,
    params_from_range,
)
from anyquant.formats.floating import FP32
from anyquant.ops.levels import levels_of

_MOST_BITS = 8  # Wider formats have more levels than the histogram resolves, and use min/max.
_FEWEST_VALUES = 2048  # Blocks with fewer values are not clipped.
_MOST_CLIPPED = 8  # At most one value in this many is clipped.
_BATCH = 2**20  # This many cells are scored at once.


@dataclass(frozen=True)
class Entropy(HistogramCalibrator):
    def choose(self, statistics: Statistics, scheme: aq.Scheme) -> aq.Params:
        histogram = Histogram(**statistics)
        if scheme.element.bits > _MOST_BITS:
            return params_from_range(histogram.low, histogram.high, scheme)
        clipped = _clipped_counts(histogram)
        ends = histogram.by_runs(lambda part, run: _best_ends(part, clipped[run, :], scheme))
        return params_from_range(ends["low"], ends["high"], scheme)

    def choose_once(self, blocks: Blocks) -> aq.Params:
        if blocks.size < _FEWEST_VALUES:
            return params_from_range(*blocks.range, blocks.scheme)
        return super().choose_once(blocks)


def _best_ends(histogram: Histogram, clipped: Array, scheme: aq.Scheme) -> Statistics:
    xp, divergence = namespace(histogram.low), _Divergence(histogram, scheme)
    lows, highs = histogram.trimmed(clipped, scheme.two_sided)
    if scheme.two_sided:  # Optimize the two ends alternately, for two rounds.
        low = lows[:, :1]
        for _ in range(2):
            high = divergence.best(xp.broadcast_to(low, lows.shape), highs).high
            low = divergence.best(lows, xp.broadcast_to(high, lows.shape)).low
    else:
        low, high = divergence.best(lows, highs)
    return {"low": low[:, 0], "high": high[:, 0]}


def _clipped_counts(histogram: Histogram) -> Array:
    """Return, per block, how many values each candidate clips: 0, 1, 2, 3, 4, 6, 8, 11, ...

    Each candidate range then ends on a value, so its last cell is never empty, even with outliers.
    """
    xp = namespace(histogram.low)
    most = (histogram.total - histogram.zeros) // _MOST_CLIPPED
    most = xp.where(histogram.total < _FEWEST_VALUES, xp.zeros_like(most), most)
    steps = range(2 * int(xp.max(most)).bit_length())
    counts = sorted({0, *(round(2 ** (step / 2)) for step in steps)})
    return xp.minimum(xp.asarray([counts], dtype=most.dtype, device=device_of(most)), most[:, None])


class _Divergence:
    """Scores ranges by KL(P || Q), in units of counts and up to a constant.

    All positions are halved, so that their differences cannot overflow.
    """

    def __init__(self, histogram: Histogram, scheme: aq.Scheme) -> None:
        xp, (centres, widths, counts) = namespace(histogram.low), histogram.signed
        # The candidates are independent, so their scales must not be quantized together.
        self.scheme = dataclasses.replace(
            scheme, scale_dtype=FP32, offset_dtype=FP32 if scheme.has_offset else None
        )
        levels = levels_of(scheme.element)
        inner = [(low + high) / 2 for low, high in pairwise(levels)]
        self.edges = floats([2 * levels[0] - inner[0], *inner, 2 * levels[-1] - inner[-1]], centres)

        counts = counts * xp.astype(widths > 0, counts.dtype)
        self.starts = centres * 0.5 - widths * 0.25
        self.widths = clamp(widths * 0.5, low=FLOAT32_SMALLEST_NORMAL)
        self.counts = xp.astype(counts, xp.float32)
        self.before = xp.cumulative_sum(counts, axis=1) - counts
        self.total = xp.sum(counts, axis=1, keepdims=True)
        # Densities are relative to their mean, which keeps the sums small enough for float32.
        log_density = _log(self.counts) - xp.log(self.widths)
        share = self.counts / clamp(xp.astype(self.total, xp.float32), low=1)
        self.usual = xp.sum(share * log_density, axis=1, keepdims=True)
        self.terms = self.counts * (log_density - self.usual)
        self.terms_below = xp.cumulative_sum(self.terms, axis=1)
        self.terms_above = xp.flip(xp.cumulative_sum(xp.flip(self.terms, axis=1), axis=1), axis=1)

    def best(self, lows: Array, highs: Array) -> Range:
        xp, (count, candidates) = namespace(lows), lows.shape
        step = max(_BATCH // (count * self.edges.shape[0]), 1)
        parts = (slice(at, min(at + step, candidates)) for at in range(0, candidates, step))
        scores = xp.concat([self._scores(lows[:, part], highs[:, part]) for part in parts], axis=1)
        winner = xp.argmin(scores, axis=1, keepdims=True)
        return Range(pick(lows, winner), pick(highs, winner))

    def _scores(self, lows: Array, highs: Array) -> Array:
        xp = namespace(lows)
        params = params_from_range(lows * 0.5, highs * 0.5, self.scheme).map(lambda p: p[..., None])
        edges = self.edges if params.zero_point is None else self.edges - params.zero_point
        edges = edges * params.scale + (0 if params.offset is None else params.offset)
        bins = clamp(rank_within(self.starts, xp.reshape(edges, (lows.shape[0], -1))) - 1, low=0)

        def at(per_bin: Array) -> Array:
            return xp.reshape(pick(per_bin, bins), edges.shape)

        widths, before = at(self.widths), at(self.before)
        into = clamp(edges * 0.5 - at(self.starts) * 0.5, 0, widths * 0.5) * 2 / widths
        partly = into * at(self.counts)
        masses = xp.astype(before[..., 1:] - before[..., :-1], xp.float32)
        masses = clamp(masses + (partly[..., 1:] - partly[..., :-1]), low=0)
        cells = clamp(edges[..., 1:] - edges[..., :-1], low=FLOAT32_SMALLEST_NORMAL)
        scores = -xp.sum(masses * (_log(masses) - xp.log(cells) - self.usual[..., None]), axis=2)

        terms = at(self.terms)
        below = xp.astype(before[..., 0], xp.float32) + partly[..., 0]
        above = xp.astype(self.total - before[..., -1], xp.float32) - partly[..., -1]
        scores = scores - (at(self.terms_below) - (1 - into) * terms)[..., 0]
        scores = scores - (at(self.terms_above) - into * terms)[..., -1]
        for end, clipped in ((0, below), (-1, above)):
            share = xp.minimum(widths[..., end], cells[..., end]) / cells[..., end]
            expected = clamp(masses[..., end], low=0.5) * clamp(share, low=2.0**-10)
            scores = scores + (expected + clipped) * xp.log1p(clamp(clipped, low=0) / expected)
        return scores


def _log(counts: Array) -> Array:
    return namespace(counts).log(clamp(counts, low=2.0**-60))


@aq.hookimpl
def anyquant_observers(register: Register) -> None:
    register("entropy", lambda: Entropy, aliases=["kl"])
