"""Plans and runs min/max quantization in one pass over memory."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anyquant import Params, Scheme
from anyquant.definition.tiling import tiling_of
from anyquant.extend import Rounding, Shape, Tiling, dtype_name
from anyquant.formats.packing import packed_size
from anyquant_backends.kernels.cpu import scales, views
from anyquant_backends.kernels.cpu.codes import CHUNK, BlockParams
from anyquant_backends.kernels.cpu.compiler import call_known, entry_point
from anyquant_backends.kernels.cpu.layout import Layout, layout_of, period_of
from anyquant_backends.kernels.cpu.records import Element, Mode, describe_rounding, element_of
from anyquant_backends.kernels.cpu.scales import ScaleRule, scale_rule
from anyquant_backends.kernels.cpu.watchers import Reach

# Blocks that span more values than this leave the cache before they are read again.
_LONGEST_FUSED = 2**20
_SHORT_WIDTHS = (16, 32, 64, 128)  # Each of these divides a chunk.


class MinmaxPlan(NamedTuple):
    kernel: Any
    tiling: Tiling
    setup: tuple[Layout, Element, Mode]
    rule: ScaleRule
    stride: int  # The number of values whose ranges are found together.
    blocks: int  # The number of blocks in a stride.

    def new_reach(self) -> Reach:
        return Reach(np.empty(self.blocks, np.int32), np.empty(self.blocks, np.int32), 0, 0)

    def run(
        self,
        rule: ScaleRule,
        fitted: BlockParams,
        output: views.Output,
        flat: np.ndarray,
        start: int,
        stop: int,
    ) -> bool:
        sink = output.sink()
        kinds = (flat.dtype, type(sink), sink[0].dtype, *map(type, self.setup))
        rest = (fitted, sink, rule, self.new_reach(), self.stride)
        return bool(call_known(self.kernel, kinds, flat, start, stop, *self.setup, *rest))


@lru_cache(maxsize=1024)
def plan_minmax(
    scheme: Scheme, shape: Shape, convention: str, rounding: Rounding
) -> MinmaxPlan | None:
    """Plan the fused min/max kernel, or return None if one pass cannot do the work."""
    rule, element = scale_rule(scheme, convention), element_of(scheme, rounding)
    mode, tiling = describe_rounding(rounding, element, finite=True), tiling_of(scheme, shape)
    period, blocks = period_of(tiling)
    if rule is None or mode is None or period > _LONGEST_FUSED:
        return None
    if scheme.asymmetric and scheme.tensor_scale:  # This needs every block's range first.
        return None
    # A stride fills whole bytes, and is long enough to amortize the calls made for it.
    repeats = 8 // math.gcd(period, 8)
    repeats *= -(-CHUNK // (period * repeats))
    setup = layout_of(tiling), element, mode
    is_short = blocks == 1 and period == tiling.tile[2] and period in _SHORT_WIDTHS
    kernel = scales.quantize_short_blocks if is_short else scales.quantize_minmax
    return MinmaxPlan(kernel, tiling, setup, rule, period * repeats, blocks * repeats)


def small_minmax(
    like: np.ndarray, scheme: Scheme
) -> Callable[[np.ndarray], tuple[np.ndarray, Params] | None] | None:
    """Return a function that quantizes arrays of this shape and dtype with the fewest steps."""
    plan = plan_minmax(scheme, like.shape, "amax", Rounding())
    if plan is None or scheme.tensor_scale or dtype_name(like.dtype) not in views.tags():
        return None
    (_, tiling, setup, rule, stride, _), count, bits = plan, like.size, scheme.element.bits
    size = packed_size(count, bits)

    def arguments(x: np.ndarray, data: np.ndarray, fitted: BlockParams) -> tuple[object, ...]:
        sink, reach = views.codes_of(data, bits), plan.new_reach()
        return views.readable(x), 0, count, *setup, fitted, sink, rule, reach, stride

    outputs = np.empty(size, np.uint8), views.new_params(scheme, tiling)
    kernel = entry_point(plan.kernel, arguments(like, *outputs))

    def quantize(x: np.ndarray) -> tuple[np.ndarray, Params] | None:
        data, fitted = np.empty(size, np.uint8), views.new_params(scheme, tiling)
        is_done = kernel(*arguments(x, data, fitted))
        return (data, views.shaped_params(fitted, tiling, None)) if is_done else None

    return quantize
