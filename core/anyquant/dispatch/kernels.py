"""The operations that a backend can make faster."""

import math
from typing import Any, NamedTuple

from anyquant.common.arrays import (
    LARGEST_VALUE,
    Array,
    DType,
    Shape,
    dtype_name,
    flatten,
    namespace,
    widen,
)
from anyquant.definition import codes, counting, ranges, search
from anyquant.definition.counting import Binning, Tally
from anyquant.definition.ranges import Range
from anyquant.definition.search import SearchPlan
from anyquant.definition.tiling import tiling_of
from anyquant.formats import packing
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST, Rounding
from anyquant.scheme import Params, Scheme


class Sums(NamedTuple):
    """Over values x and their errors e: of x * x, e * e, x * e and |e|, and the largest |e|."""

    signal: float
    noise: float
    overlap: float
    absolute: float
    largest: float


class Kernels:
    """These methods are the definition. A subclass overrides those it can speed up.

    Inputs have at least one value. Params are float32 arrays of the scheme's scale shape, or
    None for a cast without scales. Statistics leave NaN and infinity out. Where a method also
    returns ``finite``, that is a boolean, or a 0-d array of one, saying that ``x`` had neither.
    """

    def accepts(self, x: Array, scheme: Scheme) -> bool:
        """Whether to serve this scheme, for arrays placed like ``x``."""
        return True

    def serving(self, x: Array, scheme: Scheme) -> "Kernels":
        """The object that does an accepted call's work, for kernels that only pass it on."""
        return self

    def custom(self, operation: str, x: Array, *arguments: Any) -> Any:
        """A plugin's own operation, by name; None if these kernels lack it. See ``accelerated``."""
        return None

    def pack(self, values: Array, element: Format) -> Array:
        return packing.pack(values, element)

    def unpack(self, data: Array, element: Format, count: int) -> Array:
        """Flat codes, in their public dtype."""
        xp = namespace(data)
        dtype = getattr(xp, packing.code_dtype_name(element))
        return xp.astype(packing.unpack(data, element, count), dtype)

    def block_range(self, x: Array, scheme: Scheme) -> tuple[Range, Array]:
        """The range of each block, and ``finite``."""
        x = widen(x)
        return ranges.block_range(x, scheme), _all_finite(x)

    def encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        """Packed codes, and ``finite``."""
        x, tiling = widen(x), tiling_of(scheme, tuple(x.shape))
        view = namespace(x).reshape(x, tiling.view)
        values = codes.encode(view, scheme.element, codes.spread(params, tiling), rounding)
        return packing.pack(values, scheme.element), _all_finite(x)

    def store(self, values: Array, scheme: Scheme, params: Params | None) -> Array:
        """Packed codes of float32 scales or zero points, which ``scheme`` holds exactly."""
        return self.encode(values, scheme, params, NEAREST)[0]

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        xp, tiling = namespace(data), tiling_of(scheme, shape)
        count = math.prod(shape)
        view = xp.reshape(packing.unpack(data, scheme.element, count), tiling.view)
        largest = LARGEST_VALUE[dtype_name(dtype)]
        values = codes.decode(view, scheme.element, codes.spread(params, tiling), largest)
        return xp.reshape(xp.astype(values, dtype), shape)

    def round_trip(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        """What ``decode`` makes of ``encode``, in the dtype of ``x``, and ``finite``."""
        data, finite = self.encode(x, scheme, params, rounding)
        return self.decode(data, tuple(x.shape), scheme, params, x.dtype), finite

    def minmax(
        self, x: Array, scheme: Scheme, convention: str, rounding: Rounding, decoded: bool
    ) -> tuple[Array, Params, Array] | None:
        """``block_range``, its params and ``encode`` (``round_trip`` if ``decoded``) in one pass.

        The third result is ``finite``. None asks the caller to take the steps one by one, as it
        must for a scale that does not fit.
        """
        return None

    def encode_tallied(
        self, x: Array, scheme: Scheme, params: Params, rounding: Rounding
    ) -> tuple[Array, Tally]:
        """Packed codes of a symmetric scheme, with what delayed scaling needs to know of them."""
        tiling, element = tiling_of(scheme, tuple(x.shape)), scheme.element
        view = namespace(x).reshape(widen(x), tiling.view)
        levels, rounding = codes.to_levels(view, element, codes.spread(params, tiling), rounding)
        values = element.encode(levels, rounding)
        found = counting.tally(view, levels, values, element, rounding, tiling)
        return packing.pack(values, element), found

    def count_bins(self, x: Array, scheme: Scheme, binning: Binning) -> Array:
        """Each block's histogram, of shape (blocks, 2 signs, depth, bins)."""
        return counting.count_bins(tiling_of(scheme, tuple(x.shape)).rows(widen(x)), binning)

    def survey(self, x: Array, scheme: Scheme, binning: Binning) -> tuple[Array, Range, Array]:
        """``count_bins`` and ``block_range``, for kernels that do both in one pass."""
        return self.count_bins(x, scheme, binning), *self.block_range(x, scheme)

    def compare(self, x: Array, y: Array) -> Sums | None:
        """The sums behind ``aq.error``; None leaves them to the caller."""
        return None

    def multiply(
        self, x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        """float32 rows times the transposed weights; None has the caller decode them in panels."""
        return None

    def trimmed_range(self, rows: Array, skipped: Array, two_sided: bool) -> Range:
        """The ends of each of ``Blocks.rows``, without its ``skipped`` outermost values."""
        return counting.trimmed_range(rows, skipped, two_sided)

    def squared_errors(
        self,
        x: Array,
        scheme: Scheme,
        candidates: Params,
        weights: Array,
        importance: Array | None = None,
    ) -> Array:
        """For params of shape (candidates, blocks): each block's sum of (weight * error)^2.

        ``importance``, in the shape of the last axes of ``x``, multiplies each square.
        """
        tiling = tiling_of(scheme, tuple(x.shape))
        if importance is not None:
            importance = tiling.rows(namespace(x).broadcast_to(importance, x.shape))
        rows = tiling.rows(widen(x))
        return search.squared_errors(rows, scheme.element, candidates, weights, importance)

    def search(
        self,
        x: Array,
        scheme: Scheme,
        extent: Range,
        plan: SearchPlan,
        importance: Array | None = None,
        outer: Params | None = None,
    ) -> Params:
        """The params of least squared error among the plan's candidates, under ``outer``."""
        weights = search.error_weights(extent, plan)

        def score(tried: Params) -> Array:
            return self.squared_errors(x, scheme, tried, weights, importance)

        return search.search(extent, scheme, plan, score, outer)


def _all_finite(x: Array) -> Array:
    xp = namespace(x)
    return xp.all(xp.isfinite(flatten(x)))


DEFINITION = Kernels()
