"""The reference implementation of the steps of a scale search. Per-block arrays are flat."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from anyquant.common.arrays import flatten, floats, is_lazy, widen
from anyquant.dispatch.lookup import searched
from anyquant.extend import (
    Array,
    Rounding,
    clamp,
    device_of,
    divide,
    namespace,
    pack_codes,
    replace,
)
from anyquant_plugins.ggml.schemes import Grid
from anyquant_plugins.ggml.shapes import reshaped

# These bounds lie far outside the reach of fp16 scales, yet their squares are finite in float32.
LARGEST_VALUE = 2.0**48
SMALLEST_SCALE = 2.0**-40
# The largest float32 whose reciprocal overflows.
NOT_INVERTIBLE = 2.0**-128
# No slope is fitted to levels whose variance is less than this fraction of their mean square.
LEAST_SPREAD = 2.0**-16

# Candidates are scored in batches of up to this many values. A lazy array takes at least
# _LAZY_BATCH candidates at once, which keeps its graph small.
_BATCH_VALUES = 2**20
_LAZY_BATCH = 8

Pairs = tuple[tuple[float, float], ...]
Scored = tuple[Array, Array, Array]  # Each block's scale, offset and error.


class Trials(NamedTuple):
    """Starting scales and offsets for a block, each of which is then refitted by least squares."""

    # Each pair (gain, shift) maps a value to gain * its level under the min/max scale + shift.
    placements: Pairs
    polishes: int  # The number of further refits, each starting from the best fit so far.
    signed: bool  # Whether the largest magnitude maps to the lowest level, whatever its sign.


class Multiples(NamedTuple):
    """Each block's scale or offset as ``counts * units``, with integer counts within bounds."""

    counts: Array
    units: Array
    least: float
    most: float

    def moved(self, moves: Array) -> Array:
        return clamp(self.counts[:, None] + moves, self.least, self.most)


def run(step: Callable[..., Any], x: Array, *arguments: Any) -> Any:
    """Run a reference step, or its kernel if there is one for ``x``."""
    result = searched(f"ggml.{step.__name__}", x, *arguments)
    return step(x, *arguments) if result is None else result


def as_rows(x: Array, width: int) -> Array:
    return clamp(reshaped(widen(x), (-1, width)), -LARGEST_VALUE, LARGEST_VALUE)


def reciprocal(scale: Array) -> Array:
    """Return ``1 / scale``, or 0 where that would overflow."""
    xp = namespace(scale)
    lost = xp.abs(scale) <= NOT_INVERTIBLE
    return replace(xp.ones_like(scale) / replace(scale, lost, 1), lost, 0)


def outlier_weights(x: Array, weights: Array | None, width: int) -> Array:
    """Return ``weights`` times ``1 + (x / (2 * rms)) ** 2``, for rows of ``width`` values."""
    xp, rows = namespace(x), as_rows(x, width)
    squares = rows * rows
    # The kernels keep one running sum in each of 16 lanes.
    lanes = xp.cumulative_sum(reshaped(squares, (-1, width // 16, 16)), axis=1)[:, -1, :]
    emphasis = 1 + squares * reciprocal(divide(_total(lanes), width // 4))
    return flatten(emphasis if weights is None else emphasis * reshaped(weights, (-1, width)))


def fit(x: Array, weights: Array | None, grid: Grid, trials: Trials) -> tuple[Array, Array]:
    """Return each block's best scale and offset among the trials, not yet rounded for storage."""
    xp, rows = namespace(x), as_rows(x, grid.size)
    weights = _weight_rows(weights, rows)
    spanning, low = _spanning(rows, grid, trials.signed)
    best = spanning, low, xp.full_like(low, math.inf)
    for gains, shifts in _batches(trials.placements, rows):
        step = divide(xp.broadcast_to(spanning, (gains.shape[0], *spanning.shape)), gains)
        best = _least(best, _regress(rows, weights, grid, step, low - step * shifts))
    for _ in range(trials.polishes):
        step, origin = best[0][None, ...], best[1][None, ...]
        best = _least(best, _regress(rows, weights, grid, step, origin))
    return best[0][:, 0], best[1][:, 0]


def _batches(pairs: Pairs, rows: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the pairs stacked along a new first axis, in batches that bound the memory."""
    count = max(_BATCH_VALUES // math.prod(rows.shape), _LAZY_BATCH if is_lazy(rows) else 1)
    for first in range(0, len(pairs), count):
        table = floats(tuple(((a,), (b,)) for a, b in pairs[first : first + count]), rows)
        yield table[:, :1, :], table[:, 1:, :]


def _least(best: Scored, batch: Scored) -> Scored:
    """Return, per block, the batch's first candidate of least error if it beats ``best``."""
    errors = batch[2]
    xp = namespace(errors)
    order = xp.arange(errors.shape[0], device=device_of(errors))[:, None, None]
    lost = order != xp.argmin(errors, axis=0, keepdims=True)
    winner = [xp.max(replace(part, lost, -math.inf), axis=0) for part in batch]
    first, second, error = (
        xp.where(winner[2] < best[2], new, old) for new, old in zip(winner, best, strict=True)
    )
    return first, second, error


def _spanning(rows: Array, grid: Grid, signed: bool) -> tuple[Array, Array]:
    xp = namespace(rows)
    low, high = xp.min(rows, axis=1, keepdims=True), xp.max(rows, axis=1, keepdims=True)
    if grid.has_offset:
        low = clamp(low, high=0) if grid.nested else low
        return clamp(divide(high - low, grid.highest), low=SMALLEST_SCALE), low
    top = -grid.lowest if signed else grid.highest
    scale = clamp(xp.maximum(divide(low, grid.lowest), divide(high, top)), low=SMALLEST_SCALE)
    return xp.where(high > -low, -scale, scale) if signed else scale, xp.zeros_like(low)


def _regress(rows: Array, weights: Array, grid: Grid, step: Array, origin: Array) -> Scored:
    """Round with scale ``step`` and offset ``origin``, then refit both by least squares.

    Return the new scale, offset and error. The fit is to the residuals, because sums over the
    values themselves would cancel.
    """
    xp = namespace(rows)
    exact = (rows - origin) * reciprocal(step)
    levels = _nearest_levels(exact, grid)
    residuals = exact - levels
    weighted_levels, weighted_residuals = weights * levels, weights * residuals
    squares, products = _total(weighted_levels * levels), _total(weighted_residuals * levels)
    error = _total(weighted_residuals * residuals)
    if not grid.has_offset:
        slope = products * reciprocal(squares)
        return step + step * slope, origin, (error - slope * products) * (step * step)

    mass, level_sum, residual_sum = map(_total, (weights, weighted_levels, weighted_residuals))
    spread = mass * squares - level_sum * level_sum
    spread = replace(spread, spread <= mass * squares * LEAST_SPREAD, 0)
    slope = (mass * products - level_sum * residual_sum) * reciprocal(spread)
    lift = (residual_sum - slope * level_sum) * reciprocal(mass)
    if grid.nested:
        ceiling = -origin * reciprocal(step)
        held = lift > ceiling
        lift = xp.where(held, ceiling, lift)
        slope = xp.where(held, (products - lift * level_sum) * reciprocal(squares), slope)
    error = error + slope * (slope * squares + (lift * level_sum - products) * 2)
    error = error + lift * (lift * mass - residual_sum * 2)
    return step + step * slope, origin + step * lift, error * (step * step)


def choose(
    x: Array, weights: Array | None, grid: Grid, scale: Multiples, offset: Multiples, moves: Pairs
) -> Scored:
    """Try each of ``moves`` on the scale and offset counts. Return the best, and their error."""
    xp, rows = namespace(x), as_rows(x, grid.size)
    weights = _weight_rows(weights, rows)
    column = scale.counts[:, None]
    best = column, column, xp.full_like(column, math.inf)
    for scale_moves, offset_moves in _batches(moves, rows):
        counts = scale.moved(scale_moves), offset.moved(offset_moves)
        step, origin = counts[0] * scale.units[:, None], counts[1] * offset.units[:, None]
        levels = _nearest_levels((rows - origin) * reciprocal(step), grid)
        residuals = rows - (levels * step + origin)
        best = _least(best, (*counts, _total(weights * residuals * residuals)))
    return best[0][:, 0], best[1][:, 0], best[2][:, 0]


def encode(x: Array, grid: Grid, scale: Array, offset: Array) -> Array:
    """Return the nearest codes, packed."""
    return pack_codes(nearest_codes(as_rows(x, grid.size), grid, scale, offset), grid.element)


def nearest_codes(rows: Array, grid: Grid, scale: Array, offset: Array | None) -> Array:
    """Return the nearest codes. A block with a scale of 0 gets the code nearest to level 0."""
    scale = reshaped(scale, (-1, 1))
    rows = rows if offset is None else rows - reshaped(offset, (-1, 1))
    return grid.element.encode(divide(rows, replace(scale, scale == 0, math.inf)), Rounding())


def _total(terms: Array) -> Array:
    """Sum rows from left to right, as the kernels do, so that near-ties break the same way."""
    return namespace(terms).cumulative_sum(terms, axis=-1)[..., -1:]


def _nearest_levels(exact: Array, grid: Grid) -> Array:
    return grid.element.decode(grid.element.encode(exact, Rounding()))


def _weight_rows(weights: Array | None, rows: Array) -> Array:
    xp = namespace(rows)
    if weights is None:
        return xp.ones_like(rows[:1, :])
    shape = (math.prod(rows.shape) // weights.shape[0], weights.shape[0])
    return reshaped(xp.broadcast_to(weights, shape), rows.shape)
