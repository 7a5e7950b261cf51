"""NumPy versions of the reference steps, which allocate outputs and run kernels on threads."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from anyquant.formats.packing import packed_size
from anyquant_backends.toolkit import LANES, ThreadedKernels, readable
from anyquant_plugins.ggml.bit_moves import Moves
from anyquant_plugins.ggml.cpu import bit_moves, search, spans, words
from anyquant_plugins.ggml.cpu.array_types import Bytes, Floats, Values
from anyquant_plugins.ggml.cpu.search import Levels, Tiles
from anyquant_plugins.ggml.fit import Multiples, Pairs, Trials
from anyquant_plugins.ggml.iq.words import Words
from anyquant_plugins.ggml.schemes import Grid

_spread = ThreadedKernels().spread
_NO_WEIGHTS = readable(np.empty(0, np.float32))


def all_finite(x: Values) -> bool:
    flat = readable(x)
    return all(_spread(lambda start, stop: spans.all_finite(flat, start, stop), x.size, LANES))


def span(x: Values, grid: Grid) -> tuple[Bytes, ...] | None:
    """Return None on NaN, infinity or a scale beyond fp16, which the reference then handles."""
    flat, count = readable(x), x.size // grid.size
    data = np.empty(packed_size(x.size, grid.bits), np.uint8)
    halves = np.empty(count, np.uint16), np.empty(count * grid.has_offset, np.uint16)

    def task(start: int, stop: int) -> bool:
        ends, factors = np.empty(2 * LANES, np.int32), np.empty(2 * LANES, np.float32)
        scratch = ends, factors, np.empty(spans.BATCH, np.uint8)
        outputs = data, *halves
        return spans.span(flat, start, stop, grid.bits, grid.has_offset, outputs, scratch)

    if not all(_spread(task, x.size, spans.BATCH)):
        return None
    return data, *(part.view(np.uint8) for part in halves if part.size)


def move_bits(largest: Bytes, sources: tuple[tuple[Bytes, Moves], ...]) -> Bytes:
    width = max(move.to + move.length for _, moves in sources for move in moves)
    out = np.zeros(len(largest) * width, np.uint8)
    jobs = [
        (np.require(rows, None, ["C", "W"]).ravel(), (rows.shape[1], width), np.array(moves, "i8"))
        for rows, moves in sources
    ]

    def task(start: int, stop: int) -> None:
        for flat, widths, moves in jobs:
            bit_moves.move(flat, start // width, stop // width, widths, moves, out)

    _spread(task, out.size, width)
    return out.reshape(-1, width)


def outlier_weights(x: Values, weights: Floats | None, width: int) -> Floats:
    flat, out = readable(x), np.empty(x.size, np.float32)
    given = _NO_WEIGHTS if weights is None else readable(weights)

    def task(start: int, stop: int) -> None:
        search.outlier_weights(flat, given, start, stop, width, out)

    _spread(task, x.size, width)
    return out


def fit(x: Values, weights: Floats | None, grid: Grid, trials: Trials) -> tuple[Floats, Floats]:
    scales, offsets = (np.empty(x.size // grid.size, np.float32) for _ in range(2))
    plan = np.array(trials.placements, np.float32), trials.polishes, trials.signed
    _over_tiles(search.fit, x, weights, grid, len(trials.placements), plan, scales, offsets)
    return scales, offsets


def choose(
    x: Values, weights: Floats | None, grid: Grid, scale: Multiples, offset: Multiples, moves: Pairs
) -> tuple[Floats, ...]:
    results = tuple(np.empty(x.size // grid.size, np.float32) for _ in range(3))
    parts = (
        Multiples(readable(counts), readable(units), float(least), float(most))
        for counts, units, least, most in (scale, offset)
    )
    table = np.array(moves, np.float32)
    _over_tiles(search.choose, x, weights, grid, len(moves), *parts, table, results)
    return results


def encode(x: Values, grid: Grid, scale: Floats, offset: Floats) -> Bytes:
    flat, levels, params = readable(x), _levels(grid), (readable(scale), readable(offset))
    data = np.empty(packed_size(x.size, grid.bits), np.uint8)

    def task(start: int, stop: int) -> None:
        codes = np.empty(LANES * grid.size, np.uint8)
        search.encode(flat, start, stop, levels, grid.bits, params, codes, data)

    _spread(task, x.size // grid.size, LANES, grid.size)
    return data


def least_errors(
    x: Floats, weights: Floats, table: Words, multipliers: tuple[float, ...]
) -> Floats:
    inputs, steps = _word_inputs(x, weights, table), np.array(multipliers, np.float32)
    out = np.empty((len(steps), x.shape[1]), np.float32)
    assert len(steps) % words.TOGETHER == 0

    def task(start: int, stop: int) -> None:
        scratch = _scratch(table), _scratch(table)
        words.least_errors(inputs, start, stop, *table[3:], steps, *scratch, out.ravel())

    _spread(task, x.shape[1], LANES, table.heads.size * len(steps))
    return out


def nearest_words(x: Floats, weights: Floats, table: Words) -> NDArray[np.int32]:
    inputs, out = _word_inputs(x, weights, table), np.empty(x.shape[1], np.int32)

    def task(start: int, stop: int) -> None:
        words.nearest_words(inputs, start, stop, table.heads, table.tails, _scratch(table), out)

    _spread(task, x.shape[1], LANES, table.heads.size)
    return out


def _word_inputs(x: Floats, weights: Floats, table: Words) -> words.Inputs:
    return readable(x), readable(weights), readable(table.halves), len(x) // 2


def _scratch(table: Words) -> Floats:
    """Return four vectors for each half, aligned so that no load crosses a cache line."""
    size = 4 * len(table.halves) * LANES
    memory = np.empty(size + LANES, np.float32)
    return memory[-memory.ctypes.data // 4 % LANES :][:size]


def _over_tiles(
    kernel: Callable[..., None],
    x: Values,
    weights: Floats | None,
    grid: Grid,
    passes: int,
    *arguments: object,
) -> None:
    flat, levels = readable(x), _levels(grid)
    weights = _NO_WEIGHTS if weights is None else readable(weights)

    def task(start: int, stop: int) -> None:
        tiles = Tiles(*(np.ones(LANES * grid.size, np.float32) for _ in Tiles._fields))
        kernel(flat, weights, start, stop, levels, tiles, *arguments)

    _spread(task, x.size // grid.size, LANES, grid.size * passes)


def _levels(grid: Grid) -> Levels:
    table = np.array(grid.table, np.float32)
    ends = np.float32(grid.lowest), np.float32(grid.highest)
    midpoints = (table[:-1] + table[1:]) / 2
    return Levels(grid.size, *ends, table, midpoints, grid.has_offset, grid.nested)
