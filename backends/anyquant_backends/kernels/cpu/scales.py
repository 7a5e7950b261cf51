"""Kernels that find block ranges, compute params from them, and quantize by min/max in one pass."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anyquant import Float, PowerOfTwo, Scheme
from anyquant.definition.powers import power_rule
from anyquant.definition.scales import divisors, smallest_scale
from anyquant_backends.kernels.cpu.codes import (
    BlockParams,
    Codes,
    Values,
    encode_blocks,
    encode_span,
)
from anyquant_backends.kernels.cpu.compiler import helper, kernel, record
from anyquant_backends.kernels.cpu.coverage import is_describable
from anyquant_backends.kernels.cpu.elements import INFINITY, nearest_steps, round_scale, with_sign
from anyquant_backends.kernels.cpu.layout import Layout, is_striped, run_after, run_at
from anyquant_backends.kernels.cpu.memory import AHEAD, load_ints, prefetch, store, store_ints
from anyquant_backends.kernels.cpu.records import (
    Element,
    FloatElement,
    Mode,
    describe,
)
from anyquant_backends.kernels.cpu.short_blocks import block_reach
from anyquant_backends.kernels.cpu.vectors import (
    LANES,
    Vector,
    bits_of,
    floats,
    from_bits,
    ints,
    largest_lane,
    maximum,
    minimum,
    select,
)
from anyquant_backends.kernels.cpu.watchers import Reach, blank, note, see

_BACKWARD_STEP = 2**17


@record
class ScaleRule(NamedTuple):
    """How a block's params follow from its range."""

    # A symmetric block's negative and positive extents are divided by these. Infinity ignores one.
    below: np.float32
    above: np.float32
    half_span: np.float32  # Half the format's range if the scheme is two-sided, and otherwise 0.
    signed: bool
    fixed_zero: np.float32
    rounded: bool  # Whether scales are stored in a narrower format than float32.
    storage: FloatElement
    smallest: np.float32
    largest: np.float32
    outer: np.float32  # The tensor scale that multiplies the stored scales, or 1.
    # For power-of-two scales, ``carry`` is added to the bits of the amax, and ``exponent`` is then
    # subtracted from its exponent. For other scales they are -1 and 0.
    carry: np.int32
    exponent: np.int32


@lru_cache(maxsize=256)
def scale_rule(scheme: Scheme, convention: str = "amax") -> ScaleRule | None:
    """Return the scheme's rule, or None if kernels cannot round its scale or might overflow."""
    element, nested, f32 = scheme.element, scheme.tensor_scale, np.float32
    storage = scheme.scale_dtype if nested is None else nested.element
    below, above = divisors(scheme, convention)
    rounded = isinstance(storage, Float) and scheme.parts["scale"] is not None
    carry, exponent = -1, 0
    if isinstance(storage, PowerOfTwo) and below > 0 and not (scheme.asymmetric or nested):
        exponent, limit = power_rule(element, above, convention)
        carry = round((2 - limit) * 2**23) - 1
    elif not isinstance(storage, Float) or (rounded and not is_describable(storage)):
        return None
    if above < 1:
        return None
    described = describe(storage if rounded else Float(8, 7, 127, "ieee"))
    assert isinstance(described, FloatElement)
    return ScaleRule(
        below=f32(below or np.inf),
        above=f32(above),
        half_span=f32((element.max - element.min) / 2 if scheme.two_sided else 0),
        signed=convention == "signed_extreme",
        fixed_zero=f32(scheme.zero_point or -0.0),
        rounded=rounded,
        storage=described,
        smallest=f32(smallest_scale(storage, nested is not None)),
        largest=f32(storage.max if nested is None else np.inf),
        outer=f32(1),
        carry=np.int32(carry),
        exponent=np.int32(exponent),
    )


@helper
def ideal_scale(rule: ScaleRule, below: Vector, above: Vector) -> Vector:
    if rule.half_span > 0:
        return (above * 0.5 + below * 0.5) / rule.half_span
    if rule.carry >= 0:
        field = maximum((bits_of(maximum(below, above)) + rule.carry) >> 23, 1) - rule.exponent
        return minimum(from_bits(minimum(maximum(field, 1), 254) << 23), rule.largest)
    return maximum(above / rule.above, below / rule.below)


@helper
def stored_params(
    rule: ScaleRule, element: Element, ideal: Vector, below: Vector
) -> tuple[Vector, Vector]:
    """Return the positive scale, rounded as it will be stored, and its zero point."""
    scale = round_scale(rule.storage, ideal / rule.outer) if rule.rounded else ideal
    scale = maximum(scale, rule.smallest) * rule.outer
    if rule.half_span > 0:
        zero = nearest_steps(element, element.lowest + below / scale, floats(0))
        return scale, zero + 0.0  # Adding 0.0 turns -0.0 into 0.0.
    return scale, floats(rule.fixed_zero)


@kernel
def find_reach(x: np.ndarray, start: int, stop: int, layout: Layout, reach: Reach) -> None:
    """Widen ``reach`` by ``x[start:stop]``. Going backwards leaves its start in the cache."""
    for end in range(stop, start, -_BACKWARD_STEP):
        _find_reach(x, max(end - _BACKWARD_STEP, start), end, layout, reach)


@helper
def _find_reach(x: np.ndarray, start: int, stop: int, layout: Layout, reach: Reach) -> None:
    index, run, state, striped = start, run_at(layout, start), blank(), is_striped(layout)
    while index < stop:
        end, first = min(run.stop, stop), run.block - index
        while index + LANES <= end:
            prefetch(x, index + AHEAD)
            state = see(reach, state, x, index, LANES, None)
            if striped:
                state = note(reach, state, first + index, LANES, True)
            index += LANES
        left = end - index
        if left > 0:
            state = see(reach, state, x, index, left, None)
        state = note(reach, state, first + index if striped else run.block, left, striped)
        index, run = end, run_after(layout, run)


@helper
def fit_params(
    reach: Reach, count: int, rule: ScaleRule, element: Element, params: BlockParams, first: int
) -> bool:
    """Write the params of ``count`` blocks, starting at block ``first``, and clear ``reach``.

    Return False if a block is not finite, or if its scale is too large to store.
    """
    unfit = ints(0)
    for index in range(0, count, LANES):
        left = count - index
        below, above = load_ints(reach.below, index, left), load_ints(reach.above, index, left)
        store_ints(reach.below, index, left, ints(0))
        store_ints(reach.above, index, left, ints(0))
        ideal = ideal_scale(rule, from_bits(below), from_bits(above))
        unfit = select((maximum(below, above) >= INFINITY) | (ideal > rule.largest), 1, unfit)
        scale, zero = stored_params(rule, element, ideal, from_bits(below))
        scale = select((above > below) & rule.signed, with_sign(scale, floats(-1)), scale)
        store(params.scale, first + index, left, scale)
        if len(params.zero_point):
            store(params.zero_point, first + index, left, zero)
    return bool(largest_lane(unfit) == 0)


@kernel
def quantize_minmax(
    x: np.ndarray,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    mode: Mode,
    params: BlockParams,
    sink: Codes | Values,
    rule: ScaleRule,
    reach: Reach,
    stride: int,
) -> bool:
    """Find the ranges, params and codes of ``stride`` values at a time, while they are in cache.

    Each stride holds ``len(reach.below)`` whole blocks in the same pattern, so the next stride's
    ranges are found while this one is encoded. Return False as soon as ``fit_params`` does.
    """
    blocks, offset = len(reach.below), 0
    for position in range(start, stop, stride):
        end, first = min(position + stride, stop), position // stride * blocks
        if offset == 0:
            for index in range(blocks):
                reach.below[index] = reach.above[index] = 0
            _find_reach(x, position, end, layout, Reach(reach.below, reach.above, first, 0))
        count = min(blocks, len(params.scale) - first)
        if not fit_params(reach, count, rule, element, params, first):
            return False
        offset = stride if end + stride <= stop else 0
        ahead = Reach(reach.below, reach.above, first, offset)
        encode_span(x, position, end, layout, element, mode, params, sink, ahead, offset)
    return True


@kernel
def quantize_short_blocks(
    x: np.ndarray,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    mode: Mode,
    params: BlockParams,
    sink: Codes | Values,
    rule: ScaleRule,
    reach: Reach,
    stride: int,
) -> bool:
    """Do what ``quantize_minmax`` does, for consecutive blocks of a few whole vectors each."""
    width = layout.width
    for position in range(start, stop, stride):
        end, first = min(position + stride, stop), position // width
        count = (end - position) // width
        for block in range(0, count, LANES):
            below, above = block_reach(x, position + block * width, end, width)
            store_ints(reach.below, block, count - block, below)
            store_ints(reach.above, block, count - block, above)
        if not fit_params(reach, count, rule, element, params, first):
            return False
        encode_blocks(x, position, end, width, element, mode, params, sink)
    return True
