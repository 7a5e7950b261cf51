"""Kernels for the steps of a scale search. Each SIMD lane has a block, so no sum crosses lanes."""

import math
from typing import NamedTuple

import numpy as np

from anyquant_backends.toolkit import (
    LANES,
    Vector,
    absolute,
    floats,
    helper,
    ints,
    kernel,
    lane,
    load,
    maximum,
    minimum,
    pack,
    select,
    store,
    store_ints,
    to_int,
)
from anyquant_plugins.ggml.cpu.array_types import Bytes, Floats, Values
from anyquant_plugins.ggml.fit import (
    LARGEST_VALUE,
    LEAST_SPREAD,
    NOT_INVERTIBLE,
    SMALLEST_SCALE,
    Multiples,
)

# Adding and subtracting this rounds a small float32 to the nearest even integer.
_ROUNDER = 1.5 * 2.0**23


class Levels(NamedTuple):
    size: int
    lowest: np.float32
    highest: np.float32
    table: Floats
    midpoints: Floats
    has_offset: bool
    nested: bool


class Tiles(NamedTuple):
    """One thread's scratch: LANES blocks, transposed so that a vector holds one value of each."""

    values: Floats
    weights: Floats


@helper
def _bounded(x: Values, index: int) -> Vector:
    return minimum(maximum(load(x, index, LANES), -LARGEST_VALUE), LARGEST_VALUE)


@kernel
def load_tile(x: Values, first: int, count: int, size: int, tile: Floats) -> None:
    """Transpose ``count`` blocks into ``tile``. ``x`` repeats if it is too short."""
    index = first * size % len(x)
    for block in range(count):
        for position in range(0, size, LANES):
            values = _bounded(x, index + position)
            for offset in range(LANES):
                tile[np.uint64((position + offset) * LANES + block)] = lane(values, offset)
        index = index + size if index + size < len(x) else 0


@helper
def _reciprocal(scale: Vector) -> Vector:
    return select(absolute(scale) > NOT_INVERTIBLE, 1 / scale, 0)


@helper
def _square(x: Values, index: int) -> Vector:
    values = _bounded(x, index)
    return values * values


@kernel
def outlier_weights(
    x: Values, weights: Floats, start: int, stop: int, width: int, out: Floats
) -> None:
    for first in range(start, stop, width):
        sums, total = floats(0), floats(0)
        for index in range(first, first + width, LANES):
            sums = sums + _square(x, index)
        for offset in range(LANES):
            total = total + lane(sums, offset)
        inverse = _reciprocal(total / (width // 4))
        given = first % max(len(weights), 1)  # The weights repeat if they are fewer than ``x``.
        for index in range(first, first + width, LANES):
            emphasis = _square(x, index) * inverse + 1
            if len(weights):
                emphasis = emphasis * load(weights, given + index - first, LANES)
            store(out, index, LANES, emphasis)


@helper
def _nearest(
    exact: Vector, lowest: np.float32, highest: np.float32, table: Floats, midpoints: Floats
) -> Vector:
    if len(table) == 0:
        return (minimum(maximum(exact, lowest), highest) + _ROUNDER) - _ROUNDER
    level = floats(lowest)
    for index in range(LANES - 1):
        level = select(exact > midpoints[np.uint64(index)], table[np.uint64(index + 1)], level)
    return level


@helper
def _spanning(tile: Floats, levels: Levels, signed: bool) -> tuple[Vector, Vector]:
    low = high = load(tile, 0, LANES)
    for index in range(LANES, len(tile), LANES):
        values = load(tile, index, LANES)
        low, high = minimum(low, values), maximum(high, values)
    if levels.has_offset:
        if levels.nested:
            low = minimum(low, 0)
        return maximum((high - low) / levels.highest, SMALLEST_SCALE), low
    top = -levels.lowest if signed else levels.highest
    scale = maximum(maximum(low / levels.lowest, high / top), SMALLEST_SCALE)
    return select((high > 0 - low) & signed, 0 - scale, scale), floats(0)


@helper
def _regress(
    tiles: Tiles, levels: Levels, mass: Vector, step: Vector, origin: Vector
) -> tuple[Vector, Vector, Vector]:
    inverse = _reciprocal(step)
    squares = products = error = level_sum = residual_sum = floats(0)
    for index in range(0, len(tiles.values), LANES):
        exact = (load(tiles.values, index, LANES) - origin) * inverse
        level = _nearest(exact, levels.lowest, levels.highest, levels.table, levels.midpoints)
        residual, weight = exact - level, load(tiles.weights, index, LANES)
        weighted_level, weighted_residual = weight * level, weight * residual
        squares, products = squares + weighted_level * level, products + weighted_residual * level
        error = error + weighted_residual * residual
        level_sum, residual_sum = level_sum + weighted_level, residual_sum + weighted_residual
    if not levels.has_offset:
        slope = products * _reciprocal(squares)
        return step + step * slope, origin, (error - slope * products) * (step * step)

    spread = mass * squares - level_sum * level_sum
    spread = select(spread <= mass * squares * LEAST_SPREAD, 0, spread)
    slope = (mass * products - level_sum * residual_sum) * _reciprocal(spread)
    lift = (residual_sum - slope * level_sum) * _reciprocal(mass)
    if levels.nested:
        ceiling = (0 - origin) * inverse
        held = lift > ceiling
        lift = select(held, ceiling, lift)
        slope = select(held, (products - lift * level_sum) * _reciprocal(squares), slope)
    error = error + slope * (slope * squares + (lift * level_sum - products) * 2)
    error = error + lift * (lift * mass - residual_sum * 2)
    return step + step * slope, origin + step * lift, error * (step * step)


@kernel
def fit(
    x: Values,
    weights: Floats,
    start: int,
    stop: int,
    levels: Levels,
    tiles: Tiles,
    trials: tuple[Floats, int, bool],
    scales: Floats,
    offsets: Floats,
) -> None:
    placements, polishes, signed = trials
    for first in range(start, stop, LANES):
        count = min(stop - first, LANES)
        load_tile(x, first, count, levels.size, tiles.values)
        if len(weights):
            load_tile(weights, first, count, levels.size, tiles.weights)
        mass = floats(0)
        for index in range(0, len(tiles.weights), LANES):
            mass = mass + load(tiles.weights, index, LANES)
        spanning, low = _spanning(tiles.values, levels, signed)
        scale, offset, least = spanning, low, floats(math.inf)
        for index in range(len(placements) + polishes):
            step, origin = scale, offset
            if index < len(placements):
                step = spanning / placements[index, 0]
                origin = low - step * placements[index, 1]
            step, origin, error = _regress(tiles, levels, mass, step, origin)
            better = error < least
            scale, offset = select(better, step, scale), select(better, origin, offset)
            least = select(better, error, least)
        store(scales, first, count, scale)
        store(offsets, first, count, offset)


@helper
def _moved(multiples: Multiples, first: int, count: int, move: float) -> tuple[Vector, Vector]:
    counts = load(multiples.counts, first, count) + move
    counts = minimum(maximum(counts, multiples.least), multiples.most)
    return counts, counts * load(multiples.units, first, count)


@kernel
def choose(
    x: Values,
    weights: Floats,
    start: int,
    stop: int,
    levels: Levels,
    tiles: Tiles,
    scale: Multiples,
    offset: Multiples,
    moves: Floats,
    results: tuple[Floats, Floats, Floats],
) -> None:
    lowest, highest, table, midpoints = levels[1:5]
    for first in range(start, stop, LANES):
        count = min(stop - first, LANES)
        load_tile(x, first, count, levels.size, tiles.values)
        if len(weights):
            load_tile(weights, first, count, levels.size, tiles.weights)
        best_scale = best_offset = least = floats(math.inf)
        for move in range(len(moves)):
            scale_counts, step = _moved(scale, first, count, moves[move, 0])
            offset_counts, origin = _moved(offset, first, count, moves[move, 1])
            inverse, error = _reciprocal(step), floats(0)
            for index in range(0, len(tiles.values), LANES):
                values = load(tiles.values, index, LANES)
                level = _nearest((values - origin) * inverse, lowest, highest, table, midpoints)
                residual = values - (level * step + origin)
                error = error + load(tiles.weights, index, LANES) * residual * residual
            better = error < least
            best_scale = select(better, scale_counts, best_scale)
            best_offset = select(better, offset_counts, best_offset)
            least = select(better, error, least)
        store(results[0], first, count, best_scale)
        store(results[1], first, count, best_offset)
        store(results[2], first, count, least)


@kernel
def encode(
    x: Values,
    start: int,
    stop: int,
    levels: Levels,
    bits: int,
    params: tuple[Floats, Floats],
    codes: Bytes,
    data: Bytes,
) -> None:
    """Write the nearest codes, packed. Lanes hold values; ``codes`` is scratch for LANES blocks."""
    size, (scales, offsets) = levels.size, params
    for first in range(start, stop, LANES):
        count = min(stop - first, LANES)
        for block in range(count):
            scale = floats(scales[first + block])
            scale = select(scale == 0, math.inf, scale)
            for index in range(block * size, (block + 1) * size, LANES):
                exact = (load(x, first * size + index, LANES) - offsets[first + block]) / scale
                if len(levels.table):
                    code = ints(0)
                    for entry in range(LANES - 1):
                        code = select(exact > levels.midpoints[np.uint64(entry)], entry + 1, code)
                else:
                    exact = minimum(maximum(exact, levels.lowest), levels.highest)
                    code = to_int((exact + _ROUNDER) - _ROUNDER)
                store_ints(codes, index, LANES, code)
        pack(codes, count * size, bits, data, first * size)
