"""The operations that a backend can make faster."""

import math
from collections.abc import Callable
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

# Returns the packed codes and the params of an array, or None where ``Kernels.minmax`` would.
PlannedMinmax = Callable[[Array], tuple[Array, Params] | None]


class Sums(NamedTuple):
    """The sums from which ``aq.error`` is computed, over values x and their errors e.

    Attributes:
        signal: the sum of x * x.
        noise: the sum of e * e.
        overlap: the sum of x * e, where e is the approximation minus x.
        absolute: the sum of |e|.
        largest: the largest |e|.
    """

    signal: float
    noise: float
    overlap: float
    absolute: float
    largest: float


class Kernels:
    """The reference implementation of each operation. A subclass overrides those it speeds up.

    Inputs have at least one value. Params are float32 arrays of the scheme's scale shape, or
    None for a cast without scales. Statistics ignore NaN and infinity. Some methods also return
    ``finite``, a boolean or a 0-d boolean array that is true if ``x`` has no NaN or infinity.
    """

    def accepts(self, x: Array, scheme: Scheme) -> bool:
        """Return whether these kernels handle the scheme on the device of ``x``."""
        return True

    def serving(self, x: Array, scheme: Scheme) -> "Kernels":
        """Return the kernels that run an accepted call. Override it to delegate to others."""
        return self

    def custom(self, operation: str, x: Array, *arguments: Any) -> Any:
        """Run a plugin's own operation, or return None if it is unknown. See ``accelerated``."""
        return None

    def pack(self, values: Array, element: Format) -> Array:
        """Pack integer codes into a flat uint8 array, in C order and lowest bits first."""
        return packing.pack(values, element)

    def unpack(self, data: Array, element: Format, count: int) -> Array:
        """Return the first ``count`` codes as a flat array, of dtype ``code_dtype_name``."""
        xp = namespace(data)
        dtype = getattr(xp, packing.code_dtype_name(element))
        return xp.astype(packing.unpack(data, element, count), dtype)

    def block_range(self, x: Array, scheme: Scheme) -> tuple[Range, Array]:
        """Return the range of each block, and ``finite``."""
        x = widen(x)
        return ranges.block_range(x, scheme), _all_finite(x)

    def encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        """Return the packed codes of ``x``, and ``finite``."""
        x, tiling = widen(x), tiling_of(scheme, tuple(x.shape))
        view = namespace(x).reshape(x, tiling.view)
        values = codes.encode(view, scheme.element, codes.spread(params, tiling), rounding)
        return packing.pack(values, scheme.element), _all_finite(x)

    def store(self, values: Array, scheme: Scheme, params: Params | None) -> Array:
        """Return the packed codes of float32 params that ``scheme`` represents exactly."""
        return self.encode(values, scheme, params, NEAREST)[0]

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        """Return the values of packed codes, as an array of ``shape`` and ``dtype``."""
        xp, tiling = namespace(data), tiling_of(scheme, shape)
        count = math.prod(shape)
        view = xp.reshape(packing.unpack(data, scheme.element, count), tiling.view)
        largest = LARGEST_VALUE[dtype_name(dtype)]
        values = codes.decode(view, scheme.element, codes.spread(params, tiling), largest)
        return xp.reshape(xp.astype(values, dtype), shape)

    def round_trip(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        """Encode and decode ``x``. Return the values in the dtype of ``x``, and ``finite``."""
        data, finite = self.encode(x, scheme, params, rounding)
        return self.decode(data, tuple(x.shape), scheme, params, x.dtype), finite

    def minmax(
        self, x: Array, scheme: Scheme, convention: str, rounding: Rounding, decoded: bool
    ) -> tuple[Array, Params, Array] | None:
        """Find the min/max params and encode ``x`` in one pass.

        Return the packed codes (or their values, if ``decoded``), the params and ``finite``,
        which may have a flag for each block, in the shape of the scales. Return None to have the
        caller run the steps separately. That is required when a scale does not fit its stored
        format, so that the caller raises the error.
        """
        return None

    def plan_minmax(self, like: Array, scheme: Scheme) -> PlannedMinmax | None:
        """Return a quicker ``minmax`` with default options, for arrays of this shape and dtype."""
        return None

    def transformed_minmax(
        self, x: Array, scheme: Scheme, convention: str, rounding: Rounding
    ) -> tuple[Array, Params, Array] | None:
        """Do the work of ``minmax`` for a scheme with a transform, while the runs are in cache.

        No other method is given such a scheme. Return None to have the caller transform ``x``.
        """
        return None

    def encode_tallied(
        self, x: Array, scheme: Scheme, params: Params, rounding: Rounding
    ) -> tuple[Array, Tally]:
        """Return the packed codes for a symmetric scheme, and the tally for delayed scaling."""
        tiling, element = tiling_of(scheme, tuple(x.shape)), scheme.element
        view = namespace(x).reshape(widen(x), tiling.view)
        levels, rounding = codes.to_levels(view, element, codes.spread(params, tiling), rounding)
        values = element.encode(levels, rounding)
        tally = counting.tally(view, levels, values, element, rounding, tiling)
        return packing.pack(values, element), tally

    def count_bins(self, x: Array, scheme: Scheme, binning: Binning) -> Array:
        """Return each block's histogram, of shape (blocks, 2 signs, depth, bins)."""
        return counting.count_bins(tiling_of(scheme, tuple(x.shape)).rows(widen(x)), binning)

    def survey(self, x: Array, scheme: Scheme, binning: Binning) -> tuple[Array, Range, Array]:
        """Return the results of ``count_bins`` and ``block_range``, in one pass if possible."""
        return self.count_bins(x, scheme, binning), *self.block_range(x, scheme)

    def compare(self, x: Array, y: Array) -> Sums | None:
        """Return the sums for ``aq.error(x, y)``, or None to have the caller compute them."""
        return None

    def multiply(
        self, x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        """Multiply the float32 matrix ``x`` by the transpose of packed weights of ``shape``.

        Return None to have the caller decode and multiply a few rows of weights at a time.
        """
        return None

    def multiply_any(
        self, x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        """Do the work of ``multiply`` for any scheme, even one that ``accepts`` refuses."""
        if scheme.codec is None:
            return None
        return self.custom("multiply_blocks", x, data, shape, scheme, params)

    def trimmed_range(self, rows: Array, skipped: Array, two_sided: bool) -> Range:
        """Return the range of each row of ``Blocks.rows``, without its ``skipped`` outliers.

        If ``two_sided``, that many are dropped from each end. Otherwise the largest magnitudes
        are dropped, and the range is symmetric.
        """
        return counting.trimmed_range(rows, skipped, two_sided)

    def squared_errors(
        self,
        x: Array,
        scheme: Scheme,
        candidates: Params,
        weights: Array,
        importance: Array | None = None,
    ) -> Array:
        """Return the sum of (weight * error)^2 for each candidate and block.

        The candidates and the result have the shape (candidates, blocks), and ``weights`` has one
        number per block. ``importance`` is shaped like the last axes of ``x``, and multiplies each
        square.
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
        """Return the params of least squared error among the plan's candidates.

        ``extent`` is each block's range, and ``outer`` fixes the per-tensor scale, if any.
        """
        weights = search.error_weights(extent, plan)

        def score(tried: Params) -> Array:
            return self.squared_errors(x, scheme, tried, weights, importance)

        return search.search(extent, scheme, plan, score, outer)


def _all_finite(x: Array) -> Array:
    xp = namespace(x)
    return xp.all(xp.isfinite(flatten(x)))


DEFINITION = Kernels()
