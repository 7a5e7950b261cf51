"""The definition of the steps that a search is made of. Per-block arrays are flat."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from anyquant.extend import (
    Array,
    Rounding,
    clamp,
    device_of,
    divide,
    floats,
    is_lazy,
    namespace,
    pack_codes,
    replace,
    widen,
)
from anyquant_plugins.precisions.ggml.schemes import Grid
from anyquant_plugins.precisions.ggml.shaping import reshaped

# Far outside what fp16 scales reach, and far enough inside float32 for squares to be finite.
LARGEST_VALUE = 2.0**48
SMALLEST_SCALE = 2.0**-40
# The largest float32 whose reciprocal overflows.
NOT_INVERTIBLE = 2.0**-128
# Levels that vary by less than this share of their mean square determine no slope.
LEAST_SPREAD = 2.0**-16

# Candidates are tried side by side up to this many values; a graph's size matters more still.
_BATCH_VALUES = 2**20
_LAZY_BATCH = 8

Pairs = tuple[tuple[float, float], ...]
Scored = tuple[Array, Array, Array]  # per block, two params and their error


class Trials(NamedTuple):
    """Ways to lay a block over the levels, each then corrected by least squares."""

    # A gain on the levels that the spanning scale gives, and a number of levels to add.
    placements: Pairs
    polishes: int  # further trials, each from the best fit so far
    signed: bool  # whether the block's extreme goes to the lowest level, whatever its sign


class Multiples(NamedTuple):
    """Per block, a scale or an offset as a whole number of units."""

    counts: Array
    units: Array
    least: float
    most: float

    def moved(self, moves: Array) -> Array:
        return clamp(self.counts[:, None] + moves, self.least, self.most)


def as_rows(x: Array, grid: Grid) -> Array:
    return clamp(reshaped(widen(x), (-1, grid.size)), -LARGEST_VALUE, LARGEST_VALUE)


def reciprocal(scale: Array) -> Array:
    """Zero where there is none."""
    xp = namespace(scale)
    lost = xp.abs(scale) <= NOT_INVERTIBLE
    return replace(xp.ones_like(scale) / replace(scale, lost, 1), lost, 0)


def fit(x: Array, weights: Array | None, grid: Grid, trials: Trials) -> tuple[Array, Array]:
    """Each block's best scale and offset among the trials, not yet rounded for storage."""
    xp, rows = namespace(x), as_rows(x, grid)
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
    """The pairs along a new first axis, as many at once as memory allows."""
    count = max(_BATCH_VALUES // math.prod(rows.shape), _LAZY_BATCH if is_lazy(rows) else 1)
    for first in range(0, len(pairs), count):
        table = floats([[[a], [b]] for a, b in pairs[first : first + count]], rows)
        yield table[:, :1, :], table[:, 1:, :]


def _least(best: Scored, batch: Scored) -> Scored:
    """The first of a batch's least errors, where that is below the best so far."""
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
    """Round under ``step`` and ``origin``; then the line through those levels, and its error.

    It is the misses that are fitted, since sums over the values themselves would cancel.
    """
    xp = namespace(rows)
    exact = (rows - origin) * reciprocal(step)
    levels = _nearest_levels(exact, grid)
    misses = exact - levels
    heavy_levels, heavy_misses = weights * levels, weights * misses
    squares, products = _total(heavy_levels * levels), _total(heavy_misses * levels)
    error = _total(heavy_misses * misses)
    if not grid.has_offset:
        slope = products * reciprocal(squares)
        return step + step * slope, origin, (error - slope * products) * (step * step)

    mass, level_sum, miss_sum = _total(weights), _total(heavy_levels), _total(heavy_misses)
    spread = mass * squares - level_sum * level_sum
    spread = replace(spread, spread <= mass * squares * LEAST_SPREAD, 0)
    slope = (mass * products - level_sum * miss_sum) * reciprocal(spread)
    lift = (miss_sum - slope * level_sum) * reciprocal(mass)
    if grid.nested:
        ceiling = -origin * reciprocal(step)
        held = lift > ceiling
        lift = xp.where(held, ceiling, lift)
        slope = xp.where(held, (products - lift * level_sum) * reciprocal(squares), slope)
    error = error + slope * (slope * squares + (lift * level_sum - products) * 2)
    error = error + lift * (lift * mass - miss_sum * 2)
    return step + step * slope, origin + step * lift, error * (step * step)


def choose(
    x: Array, weights: Array | None, grid: Grid, scale: Multiples, offset: Multiples, moves: Pairs
) -> Scored:
    """The counts of least error after one of the ``moves``, and that error."""
    xp, rows = namespace(x), as_rows(x, grid)
    weights = _weight_rows(weights, rows)
    column = scale.counts[:, None]
    best = column, column, xp.full_like(column, math.inf)
    for scale_moves, offset_moves in _batches(moves, rows):
        counts = scale.moved(scale_moves), offset.moved(offset_moves)
        step, origin = counts[0] * scale.units[:, None], counts[1] * offset.units[:, None]
        levels = _nearest_levels((rows - origin) * reciprocal(step), grid)
        misses = rows - (levels * step + origin)
        best = _least(best, (*counts, _total(weights * misses * misses)))
    return best[0][:, 0], best[1][:, 0], best[2][:, 0]


def encode(x: Array, grid: Grid, scale: Array, offset: Array) -> Array:
    """The nearest codes, packed."""
    return pack_codes(nearest_codes(as_rows(x, grid), grid, scale, offset), grid.element)


def nearest_codes(rows: Array, grid: Grid, scale: Array, offset: Array | None) -> Array:
    """Under a scale of zero, the code nearest to level zero."""
    scale = reshaped(scale, (-1, 1))
    rows = rows if offset is None else rows - reshaped(offset, (-1, 1))
    return grid.element.encode(divide(rows, replace(scale, scale == 0, math.inf)), Rounding())


def _total(terms: Array) -> Array:
    """Row sums from left to right, as kernels take them, so that near-ties break alike."""
    return namespace(terms).cumulative_sum(terms, axis=-1)[..., -1:]


def _nearest_levels(exact: Array, grid: Grid) -> Array:
    return grid.element.decode(grid.element.encode(exact, Rounding()))


def _weight_rows(weights: Array | None, rows: Array) -> Array:
    xp = namespace(rows)
    if weights is None:
        return xp.ones_like(rows[:1, :])
    shape = (math.prod(rows.shape) // weights.shape[0], weights.shape[0])
    return reshaped(xp.broadcast_to(weights, shape), rows.shape)
