"""Kernels for the scale search. Each of the 16 lanes tries a candidate, so no sum crosses lanes."""

import math
from typing import Any, NamedTuple

import numpy as np

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.codes import BlockParams, OffsetParams, params_at
from anyquant_backends.kernels.cpu.compiler import by_record, helper, kernel, record
from anyquant_backends.kernels.cpu.elements import (
    FLOAT32_MAX,
    INFINITY,
    clamp,
    nearest_steps,
    round_scale,
)
from anyquant_backends.kernels.cpu.layout import Layout, is_striped, run_after, run_at
from anyquant_backends.kernels.cpu.memory import load, store
from anyquant_backends.kernels.cpu.records import Element
from anyquant_backends.kernels.cpu.scales import ScaleRule, ideal_scale, stored_params
from anyquant_backends.kernels.cpu.vectors import (
    LANES,
    Vector,
    absolute,
    bits_of,
    counting_from,
    first_true,
    floats,
    from_bits,
    lane,
    multiply_add,
    select,
    smallest_lane,
    spill,
)

# Errors are summed in partial sums of this many values, to limit float32 rounding error.
_SPAN = 256


@record
class Rounds(NamedTuple):
    below: Array  # The factors that scale a block's range, LANES for each round.
    above: Array
    signed: bool
    margin: np.float32
    largest_bound: np.float32


@record
class Even(NamedTuple):
    """Every value's error has the same weight."""

    unused: bool = True


@record
class Uneven(NamedTuple):
    importance: Array  # The weights of the errors, which repeat along the flat tensor.


def _span_even(emphasis: Even, start: int, stop: int) -> tuple[int, int]:
    return stop, 0


def _span_uneven(emphasis: Uneven, start: int, stop: int) -> tuple[int, int]:
    origin = start - start % len(emphasis.importance)
    return min(stop, origin + len(emphasis.importance)), origin


# Returns where a span must end, and the position that corresponds to the first importance.
_span = by_record(Even=_span_even, Uneven=_span_uneven)


def _weigh_even(emphasis: Even, errors: Vector, index: int) -> Vector:
    return errors


def _weigh_uneven(emphasis: Uneven, errors: Vector, index: int) -> Vector:
    return errors * emphasis.importance[np.uint64(index)]


_weigh = by_record(Even=_weigh_even, Uneven=_weigh_uneven)


def _fit_zero(params: BlockParams, setup: Any, below: Vector, above: Vector) -> Any:
    rule, element = setup
    return stored_params(rule, element, ideal_scale(rule, below, above), below)


def _fit_offset(params: OffsetParams, setup: Any, below: Vector, above: Vector) -> Any:
    rule, element = setup
    scale = stored_params(rule, element, ideal_scale(rule, below, above), below)[0]
    offset = scale * (0 - element.lowest) - below
    if rule.rounded:
        magnitude = round_scale(rule.storage, absolute(offset))
        offset = select(offset < 0, 0 - magnitude, magnitude)
    return scale, offset


# Returns the scale and the zero point or offset of the range from ``-below`` to ``above``.
_fit = by_record(BlockParams=_fit_zero, OffsetParams=_fit_offset)


def _middle_zero(params: BlockParams, low: float, high: float) -> np.float32:
    return np.float32(0)


def _middle_offset(params: OffsetParams, low: float, high: float) -> np.float32:
    return np.float32(low) * np.float32(0.5) + np.float32(high) * np.float32(0.5)


# Returns the point that candidates scale a range around.
_middle = by_record(BlockParams=_middle_zero, OffsetParams=_middle_offset)


def _miss_zero(params: BlockParams, element: Element, value: Vector, grid: Any) -> Vector:
    scale, inverse, zero, _ = grid
    return value - nearest_steps(element, value * inverse, zero) * scale


def _miss_offset(params: OffsetParams, element: Element, value: Vector, grid: Any) -> Vector:
    scale, inverse, _, offset = grid
    return value - (nearest_steps(element, (value - offset) * inverse, floats(0)) * scale + offset)


_miss = by_record(BlockParams=_miss_zero, OffsetParams=_miss_offset)


@helper
def _errors(
    x: np.ndarray,
    start: int,
    stop: int,
    element: Element,
    params: BlockParams,
    pair: tuple[Vector, Vector],
    weight: float,
    emphasis: Even | Uneven,
) -> Vector:
    # Values are rescaled by a power of two, which is exact. Multiplying by a reciprocal may round
    # a near-tie differently from a division, but both sides of a tie have the same error.
    unit, total = from_bits(bits_of(floats(weight)) & INFINITY), floats(0)
    scale = pair[0] * unit
    grid = scale, clamp(1 / scale, -FLOAT32_MAX, FLOAT32_MAX), pair[1], pair[1] * unit
    while start < stop:
        partial = floats(0)
        end, origin = _span(emphasis, start, min(start + _SPAN, stop))
        for index in range(start, end, LANES):
            count = min(end - index, LANES)
            values = load(x, index, count)
            values = spill(select(absolute(values) < math.inf, values, 0) * unit)  # 0 has no error.
            for offset in range(count):
                difference = _miss(params, element, floats(values[offset]), grid)
                weighed = _weigh(emphasis, difference, index + offset - origin)
                partial = multiply_add(weighed, difference, partial)
        total, start = total + partial, end
    return total * (weight / unit) * (weight / unit)


@kernel
def add_errors(
    x: np.ndarray,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    candidates: BlockParams,
    weights: np.ndarray,
    emphasis: Even | Uneven,
    totals: np.ndarray,
) -> None:
    """Add the squared errors of ``x[start:stop]`` to ``totals``.

    Both ``totals`` and ``candidates`` have ``LANES`` entries per block.
    """
    position, run = start, run_at(layout, start)
    while position < stop:
        end, block = min(run.stop, stop), run.block
        step = 1 if is_striped(layout) else _SPAN * LANES
        for index in range(position, end, step):
            pair, last = params_at(candidates, block * LANES, LANES, True), min(index + step, end)
            errors = _errors(x, index, last, element, candidates, pair, weights[block], emphasis)
            for offset in range(LANES):
                totals[np.uint64(block * LANES + offset)] += lane(errors, offset)
            block += is_striped(layout)
        position, run = end, run_after(layout, run)


@kernel
def search_runs(
    x: np.ndarray,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    rule: ScaleRule,
    plan: Rounds,
    low: np.ndarray,
    high: np.ndarray,
    weights: np.ndarray,
    emphasis: Even | Uneven,
    params: BlockParams,
) -> None:
    """Run the whole scale search, for a layout in which every run is one block."""
    is_first = counting_from(0) == 0
    position, run = start, run_at(layout, start)
    while position < stop:
        block = np.uint64(run.block)
        middle = _middle(params, low[block], high[block])
        below, above = abs(low[block] - middle), abs(high[block] - middle)
        sign = np.float32(-1 if plan.signed and above > below else 1)
        ends = 0 - floats(low[block]), floats(high[block]) + 0
        minmax_scale, minmax_zero = _fit(params, (rule, element), ends[0], ends[1])
        best_scale, best_zero = lane(minmax_scale, 0), lane(minmax_zero, 0)
        best = minmax = np.float32(math.inf)
        below, above = min(below, plan.largest_bound), min(above, plan.largest_bound)

        for first in range(0, len(plan.below), LANES):
            belows = load(plan.below, first, LANES) * below
            aboves = load(plan.above, first, LANES) * above
            scale, zero = _fit(params, (rule, element), belows - middle, aboves + middle)
            scale = select(is_first & (first == 0), minmax_scale, scale * sign)
            zero = select(is_first & (first == 0), minmax_zero, zero)
            errors = _errors(
                x, position, run.stop, element, params, (scale, zero), weights[block], emphasis
            )
            if first == 0:
                minmax = lane(errors, 0)
            winner = first_true(bits_of(errors) == smallest_lane(bits_of(errors)))
            if lane(errors, winner) < best:
                best = lane(errors, winner)
                best_scale, best_zero = lane(scale, winner), lane(zero, winner)
                below, above = lane(belows, winner), lane(aboves, winner)

        gains = best < minmax * plan.margin
        store(params.scale, block, 1, select(gains, best_scale, minmax_scale))
        if len(params.zero_point):
            store(params.zero_point, block, 1, select(gains, best_zero, minmax_zero))
        position, run = run.stop, run_after(layout, run)
