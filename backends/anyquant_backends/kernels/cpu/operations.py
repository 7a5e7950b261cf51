"""The core's operations on NumPy arrays. They allocate outputs, and run kernels on threads."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from anyquant import Float, Format, Int, Params, PowerOfTwo, Scheme
from anyquant.common.arrays import widen
from anyquant.definition.scales import tensor_params
from anyquant.definition.search import error_weights
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.kernels import PlannedMinmax
from anyquant.dispatch.piecewise import Piecewise
from anyquant.extend import Array, DType, Kernels, Range, Rounding, SearchPlan, Shape
from anyquant.formats.packing import code_dtype_name
from anyquant_backends.kernels.cpu import codes, packing, parallel, search, views
from anyquant_backends.kernels.cpu.codes import CHUNK
from anyquant_backends.kernels.cpu.fused_minmax import plan_minmax, small_minmax
from anyquant_backends.kernels.cpu.layout import Striped, layout_of, period_of
from anyquant_backends.kernels.cpu.powers import POWERS
from anyquant_backends.kernels.cpu.products import product
from anyquant_backends.kernels.cpu.records import (
    NEAREST,
    PLAIN,
    describe_decoding,
    describe_rounding,
    element_of,
)
from anyquant_backends.kernels.cpu.scales import scale_rule
from anyquant_backends.kernels.cpu.source import PieceReader
from anyquant_backends.kernels.cpu.statistics import StatisticsKernels
from anyquant_backends.kernels.cpu.threaded import Totals
from anyquant_backends.kernels.cpu.transformed import sweep_transformed
from anyquant_backends.kernels.cpu.vectors import LANES

# The search does about this many times the work of a cast per value.
_SEARCH_COST = 16
# The search kernels do not saturate decoded values, so larger inputs go to the reference.
_LARGEST_SEARCHED = 2.0**99
# Up to this many values are copied as float32 to subtract their offsets.
_LARGEST_SHIFTED = 2**25


class CpuKernels(StatisticsKernels):
    def serving(self, x: np.ndarray, scheme: Scheme) -> Kernels:
        if scheme.has_offset:
            return _OFFSETS
        return POWERS if isinstance(scheme.element, PowerOfTwo) else self

    def pack(self, values: np.ndarray, element: Format) -> np.ndarray:
        bits, count = element.bits, values.size
        fields = np.zeros(-(-count // 8) * 8, np.uint16 if bits == 16 else np.uint8)
        np.copyto(fields[:count].reshape(values.shape), values, casting="unsafe")
        if bits >= 8:
            return fields[:count].view(np.uint8)
        data = views.new_data(count, bits)
        packing.pack_all(fields, count, bits, data)
        return data

    def store(self, values: np.ndarray, scheme: Scheme, params: Params | None) -> Array:
        if params is None and isinstance(scheme.element, Int):  # Integers are their own codes.
            return self.pack(values.astype(np.int32), scheme.element)
        return super().store(values, scheme, params)

    def unpack(self, data: np.ndarray, element: Format, count: int) -> np.ndarray:
        bits, dtype = element.bits, np.dtype(code_dtype_name(element))
        if bits >= 8:
            return data.copy().view(dtype)
        fields = np.empty(-(-count // 8) * 8, np.uint8)
        packing.unpack_all(views.writable(data, np.uint8), count, bits, fields)
        unpacked = fields[:count].view(dtype)
        if dtype.kind == "i":
            unpacked ^= 1 << (bits - 1)
            unpacked -= 1 << (bits - 1)
        return unpacked

    def encode(
        self, x: np.ndarray, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[np.ndarray, Array]:
        result = self._encode(x, scheme, params, rounding, decoded=False)
        return result or super().encode(x, scheme, params, rounding)

    def round_trip(
        self, x: np.ndarray, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[np.ndarray, Array]:
        result = self._encode(x, scheme, params, rounding, decoded=True)
        return result or super().round_trip(x, scheme, params, rounding)

    def _encode(
        self,
        x: np.ndarray,
        scheme: Scheme,
        params: Params | None,
        rounding: Rounding,
        decoded: bool,
    ) -> tuple[np.ndarray, bool] | None:
        element = element_of(scheme, rounding)
        mode = describe_rounding(rounding, element, finite=True)
        if mode is None:
            return None
        layout = layout_of(tiling_of(scheme, x.shape))
        given, output = views.block_params(params), views.Output(x, scheme, decoded)

        def task(flat: np.ndarray, start: int, stop: int) -> bool:
            span, rest = (flat, start, stop, layout, element), (given, output.sink())
            finite: bool = codes.encode(*span, mode, *rest)
            if not finite and mode is PLAIN:
                codes.encode(*span, NEAREST, *rest)
            return finite

        finite = all(self.sweep(task, x, CHUNK))
        return output.result(), finite

    def decode(
        self, data: np.ndarray, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> np.ndarray:
        data, count = views.writable(data, np.uint8), math.prod(shape)
        setup = (layout_of(tiling_of(scheme, shape)), describe_decoding(scheme.element))
        given, out = views.block_params(params), views.new_values(count, dtype)

        def task(start: int, stop: int) -> None:
            codes.decode(views.codes_of(data, scheme.element.bits), start, stop, *setup, given, out)

        self.spread(task, count, CHUNK)
        return views.finished(out, dtype).reshape(shape)

    def minmax(
        self, x: np.ndarray, scheme: Scheme, convention: str, rounding: Rounding, decoded: bool
    ) -> tuple[np.ndarray, Params, Array] | None:
        return self._minmax(x, scheme, convention, rounding, decoded, self.sweep)

    def transformed_minmax(
        self, x: np.ndarray, scheme: Scheme, convention: str, rounding: Rounding
    ) -> tuple[np.ndarray, Params, Array] | None:
        if scheme.tensor_scale is not None or scheme.run_axis != -1 or x.size < 2 * parallel.GRAIN:
            return None
        sweep = partial(sweep_transformed, self, scheme)
        return self._minmax(x, scheme.plain, convention, rounding, False, sweep)

    def _minmax(
        self,
        x: np.ndarray,
        scheme: Scheme,
        convention: str,
        rounding: Rounding,
        decoded: bool,
        sweep: Callable[..., list[bool]],
    ) -> tuple[np.ndarray, Params, Array] | None:
        if (plan := plan_minmax(scheme, x.shape, convention, rounding)) is None:
            return None
        rule, outer = plan.rule, None
        if scheme.tensor_scale is not None:
            extent, finite = self.block_range(x, dataclasses.replace(scheme, block=None, axis=None))
            if not finite:
                return None
            outer = tensor_params(extent, scheme, convention)
            rule = rule._replace(outer=np.float32(outer.scale))
        output, fitted = views.Output(x, scheme, decoded), views.new_params(scheme, plan.tiling)
        if not all(sweep(partial(plan.run, rule, fitted, output), x, plan.stride)):
            return None
        return output.result(), views.shaped_params(fitted, plan.tiling, outer), True

    def plan_minmax(self, like: np.ndarray, scheme: Scheme) -> PlannedMinmax | None:
        return small_minmax(like, scheme)

    def multiply_any(
        self, x: np.ndarray, data: np.ndarray, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        return product.multiply(x, data, shape, scheme, params)

    def squared_errors(
        self,
        x: np.ndarray,
        scheme: Scheme,
        candidates: Params,
        weights: np.ndarray,
        importance: np.ndarray | None = None,
    ) -> Array:
        is_huge = weights.min() < 1 / _LARGEST_SEARCHED
        if candidates.scale.shape[0] != LANES or is_huge or scheme.has_offset:
            return super().squared_errors(x, scheme, candidates, weights, importance)
        tiling = tiling_of(scheme, x.shape)
        zero_point = None if candidates.zero_point is None else candidates.zero_point.T
        tried = views.block_params(Params(candidates.scale.T, zero_point))
        setup = (layout_of(tiling), element_of(scheme), tried, views.writable(weights, np.float32))

        def add(flat: np.ndarray, start: int, stop: int, totals: np.ndarray) -> None:
            search.add_errors(flat, start, stop, *setup, _emphasis(importance), totals)

        sums = Totals((tiling.count * LANES,), np.float64, np.add.reduce)
        totals = self.reduce(add, PieceReader(x), tiling, sums, _SEARCH_COST)
        return totals.reshape(-1, LANES).T.astype(np.float32)

    def search(
        self,
        x: np.ndarray,
        scheme: Scheme,
        extent: Range,
        plan: SearchPlan,
        importance: np.ndarray | None = None,
        outer: Params | None = None,
    ) -> Params:
        rule, tiling = scale_rule(scheme), tiling_of(scheme, x.shape)
        layout, (period, _) = layout_of(tiling), period_of(tiling)
        runs_are_blocks = tiling.tile[:2] == (1, 1) and not isinstance(layout, Striped)
        amax = max(-extent.low.min(), extent.high.max())
        if (
            rule is None
            or not runs_are_blocks
            or tiling.block_size > parallel.GRAIN
            or amax > min(rule.largest, _LARGEST_SEARCHED)  # A scale could overflow its dtype.
        ):
            return super().search(x, scheme, extent, plan, importance, outer)
        if scheme.tensor_scale is not None:
            outer = outer or tensor_params(extent, scheme)
            rule = rule._replace(outer=np.float32(outer.scale))
        below, above = np.array(plan.rounds, np.float32).reshape(-1, 2).T.copy()
        limits = np.float32(plan.margin), np.float32(plan.largest_bound)
        setup = (
            layout,
            element_of(scheme),
            rule,
            search.Rounds(below, above, plan.signed, *limits),
        )
        ends = (*extent, error_weights(extent, plan))
        low, high, weights = [views.writable(values, np.float32) for values in ends]
        fitted = views.new_params(scheme, tiling)

        def task(flat: np.ndarray, start: int, stop: int) -> None:
            search.search_runs(
                flat, start, stop, *setup, low, high, weights, _emphasis(importance), fitted
            )

        self.sweep(task, x, period, _SEARCH_COST)
        return views.shaped_params(fitted, tiling, outer)


def _emphasis(importance: np.ndarray | None) -> search.Even | search.Uneven:
    if importance is None:
        return search.Even()
    return search.Uneven(views.writable(importance, np.float32))


KERNELS = CpuKernels()


class _OffsetKernels(Piecewise):
    """Gives schemes with offsets to the kernels wherever those have the same arithmetic."""

    pack, unpack, decode = KERNELS.pack, KERNELS.unpack, KERNELS.decode

    def block_range(self, x: np.ndarray, scheme: Scheme) -> tuple[Range, Array]:
        # The kernels extend each range to zero, which changes none that has both signs.
        extent, finite = KERNELS.block_range(x, _without_offset(scheme))
        if (extent.low < 0).all() and (extent.high > 0).all():
            return extent, finite
        return super().block_range(x, scheme)

    def encode(
        self, x: np.ndarray, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[np.ndarray, Array]:
        tiling = tiling_of(scheme, x.shape)
        if params is not None and params.offset is not None and x.size <= _LARGEST_SHIFTED:
            with np.errstate(all="ignore"):
                shifted = widen(x).reshape(tiling.view) - tiling.spread(params.offset)
            plain = _without_offset(scheme), Params(params.scale)
            data, finite = KERNELS.encode(shifted.reshape(x.shape), *plain, rounding)
            if finite:
                return data, finite
        return super().encode(x, scheme, params, rounding)

    def search(
        self, x: np.ndarray, scheme: Scheme, extent: Range, *arguments: Any, **options: Any
    ) -> Params:
        is_plain = isinstance(scheme.scale_dtype, Float) and isinstance(scheme.element, Int)
        is_plain = is_plain and scheme.scale_dtype == scheme.offset_dtype
        # The kernel reads a value that is not finite as zero, whose error an offset would change.
        if is_plain and KERNELS.block_range(x, _without_offset(scheme))[1]:
            return KERNELS.search(x, scheme, extent, *arguments, **options)
        return super().search(x, scheme, extent, *arguments, **options)


def _without_offset(scheme: Scheme) -> Scheme:
    is_unsigned = isinstance(scheme.element, Int) and not scheme.element.signed
    return dataclasses.replace(scheme, offset_dtype=None, zero_point=0 if is_unsigned else None)


_OFFSETS = _OffsetKernels()
