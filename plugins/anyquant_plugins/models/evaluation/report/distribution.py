"""Builds a histogram of a layer's values relative to the levels of its format."""

from dataclasses import dataclass, replace
from itertools import pairwise

from anyquant.common import arrays
from anyquant.common.arrays import FLOAT32_SMALLEST_NORMAL, Array, flatten, floats, namespace
from anyquant.definition.codes import spread, to_levels
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.transforms import transform_values
from anyquant.formats.rounding import NEAREST
from anyquant.ops.levels import levels_of
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.evaluation.results import Pairs

_BINS = 120
_MARGIN = 0.1  # This fraction of the unclipped range is shown on each side of it.


@dataclass(frozen=True)
class Distribution:
    """A histogram in units of each block's scale. The end bins also count all values beyond them.

    ``kept`` reaches half a step past the lowest and highest level. A value outside it counts as
    clipped, since only there does its error exceed that of rounding.
    """

    levels: tuple[float, ...]
    kept: tuple[float, float]
    edges: list[float]
    counts: list[int]
    clipped: int

    @property
    def clipped_share(self) -> float:
        return self.clipped / sum(self.counts)


def distribution_of(pairs: Pairs) -> Distribution | None:
    """Return the histogram of a layer's original values, or None without scales or levels.

    A codec chooses a whole block's codes together, so its values have no levels to fall between.
    """
    histogram = None
    for original, stored in pairs:
        if not isinstance(stored, QuantizedTensor) or not stored.scheme.scaled:
            return None
        if stored.scheme.codec is not None:
            return None
        histogram = histogram or _empty(levels_of(stored.scheme.element))
        histogram = _with_values(histogram, _in_scale_units(original, stored))
    return histogram


def _empty(levels: tuple[float, ...]) -> Distribution:
    low = levels[0] - (levels[1] - levels[0]) / 2
    high = levels[-1] + (levels[-1] - levels[-2]) / 2
    start, width = low - _MARGIN * (high - low), (1 + 2 * _MARGIN) * (high - low) / _BINS
    edges = [start + width * number for number in range(_BINS + 1)]
    return Distribution(levels, (low, high), edges, [0] * _BINS, 0)


def _in_scale_units(original: Array, stored: QuantizedTensor) -> Array:
    xp, tiling = namespace(original), tiling_of(stored.scheme, stored.shape)
    params = spread(stored.params, tiling)
    assert params is not None
    # GGUF stores a scale of zero for a block of zeros.
    scale = arrays.replace(params.scale, params.scale == 0, FLOAT32_SMALLEST_NORMAL)
    # The zero point is added afterwards, since encoding rounds before it adds it.
    unshifted = replace(params, scale=scale, zero_point=None)
    values = xp.reshape(transform_values(original, stored.scheme)[0], tiling.view)
    values, _ = to_levels(values, stored.scheme.element, unshifted, NEAREST)
    return flatten(values if params.zero_point is None else values + params.zero_point)


def _with_values(histogram: Distribution, values: Array) -> Distribution:
    xp, (low, high) = namespace(values), histogram.kept
    below = xp.searchsorted(xp.sort(values, stable=False), floats(histogram.edges[1:-1], values))
    ranks = pairwise([0, *map(int, below), values.shape[0]])
    counts = [
        count + end - start for count, (start, end) in zip(histogram.counts, ranks, strict=True)
    ]
    clipped = int(xp.count_nonzero((values < low) | (values > high)))
    return replace(histogram, counts=counts, clipped=histogram.clipped + clipped)
