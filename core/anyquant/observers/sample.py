"""Scale searches over weighted points that represent each block's values."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from anyquant.common.arrays import Array, clamp, flatten, floats, namespace, replace
from anyquant.definition.ranges import Range
from anyquant.definition.search import (
    SearchPlan,
    each_candidate,
    error_weights,
    plan_search,
    search,
)
from anyquant.dispatch.lookup import kernels_for
from anyquant.formats.rounding import NEAREST
from anyquant.methods.blocks import Blocks
from anyquant.observers.histogram import Histogram
from anyquant.scheme import Params, Scheme

# Any useful scale puts most levels in the top octaves. There a bin can be wider than a quantization
# step, and a search would overfit to the bin centres, so each bin is split into several points.
_TOP_OCTAVES, _MOST_SPLITS = 6, 3
_LOWER_BINS = 32  # Each lower octave is merged into this many bins.
_FEWEST_BINS = 64


@dataclass(frozen=True)
class Sample:
    """Weighted points that represent each block's values, for a search over scales.

    Attributes:
        scheme: the scheme to choose params for.
        range: each block's minimum and maximum.
        size: the largest number of real values in any block.
        values: the points, in float32, with one row per block.
        counts: how many real values each point represents, in the shape of ``values``.
    """

    scheme: Scheme
    range: Range
    size: int
    values: Array
    counts: Array

    @classmethod
    def of_blocks(cls, blocks: Blocks) -> "Sample":
        """Return a sample of the blocks' own values. Each counts once, and NaN not at all."""
        xp = namespace(blocks.rows)
        absent = xp.isnan(blocks.rows)
        values, counts = replace(blocks.rows, absent, 0), xp.astype(~absent, xp.float32)
        return cls(blocks.scheme, blocks.range, blocks.size, values, counts)

    @classmethod
    def of_histogram(cls, histogram: Histogram, scheme: Scheme) -> "Sample":
        """Return a sample with points at the histogram's bins, weighted by their counts."""
        xp, bins = namespace(histogram.low), histogram.counts.shape[3]
        merged = xp.reshape(histogram.counts, (*histogram.counts.shape[:3], _LOWER_BINS, -1))
        coarse = dataclasses.replace(histogram, counts=xp.sum(merged, axis=4)).signed
        inner = slice(_TOP_OCTAVES * _LOWER_BINS, -_TOP_OCTAVES * _LOWER_BINS)
        values, shares = (
            [coarse.centres[:, inner]],
            [xp.astype(coarse.counts[:, inner], xp.float32)],
        )

        (centres, widths, counts), outer = histogram.signed, _TOP_OCTAVES * bins
        splits = 2 ** min(max(scheme.element.bits + 1 - bins.bit_length(), 0), _MOST_SPLITS)
        offsets = floats(tuple((step + 0.5) / splits - 0.5 for step in range(splits)), centres)
        for end in (slice(outer), slice(-outer, None)):
            points = centres[:, end, None] + widths[:, end, None] * offsets
            share = xp.astype(counts[:, end, None], xp.float32) / splits
            share = xp.broadcast_to(share, points.shape)
            values.append(xp.reshape(points, (-1, outer * splits)))
            shares.append(xp.reshape(share, (-1, outer * splits)))
        low, high, size = histogram.low, histogram.high, int(xp.max(histogram.total))
        held = clamp(xp.concat(values, axis=1), low[:, None], high[:, None])
        counts = xp.concat(shares, axis=1)
        if scheme.has_offset:
            # A range far from zero can span too few bins to search. Zero counts keep its min/max.
            coarse_range = high * 0.5 - low * 0.5 < xp.maximum(-low, high) * (
                _FEWEST_BINS / 2 / bins
            )
            counts = replace(counts, coarse_range[:, None] & ((low > 0) | (high < 0))[:, None], 0)
        return cls(scheme, Range(low, high), max(size, 1), held, counts)

    @classmethod
    def choose(
        cls, histogram: Histogram, scheme: Scheme, rule: Callable[["Sample"], Params]
    ) -> Params:
        """Return ``rule(Sample.of_histogram(histogram, scheme))``, in runs that limit memory."""
        if any(part is not None and part.scaled for part in scheme.parts.values()):
            # The scales are quantized together, so the blocks cannot be split into runs.
            return rule(cls.of_histogram(histogram, scheme))
        size = max(int(namespace(histogram.low).max(histogram.total)), 1)

        def chosen(part: Histogram, _: slice) -> dict[str, Array]:
            return rule(dataclasses.replace(cls.of_histogram(part, scheme), size=size))._arrays()

        return Params(**histogram.by_runs(chosen))

    def least_error(self) -> Params:
        """Return the params with the least squared error."""
        kernels = kernels_for(self.values, self._by_rows)
        weights = error_weights(self.range, self._plan)

        def score(tried: Params) -> Array:
            return kernels.squared_errors(self.values, self._by_rows, tried, weights, self.counts)

        return search(self.range, self.scheme, self._plan, score)

    def search(self, loss: Callable[[Array, Array], Array]) -> Params:
        """Return the params that minimize ``loss(values, decoded)``.

        ``loss`` returns a non-negative number per row. Both of its arguments are divided by their
        block's largest magnitude, so that squares stay finite.
        """
        xp, kernels = namespace(self.values), kernels_for(self.values, self._by_rows)
        unit = error_weights(self.range, self._plan)[:, None]
        values = self.values * unit

        def score(tried: Params) -> Array:
            decoded = (
                kernels.round_trip(self.values, self._by_rows, params, NEAREST)[0]
                for params in each_candidate(tried)
            )
            return xp.stack([flatten(loss(values, candidate * unit)) for candidate in decoded])

        return search(self.range, self.scheme, self._plan, score)

    @property
    def _by_rows(self) -> Scheme:
        return dataclasses.replace(self.scheme, block=(None,), axis=None)

    @property
    def _plan(self) -> SearchPlan:
        return plan_search(self.scheme, self.size, negative_scales=False, thorough=True)
