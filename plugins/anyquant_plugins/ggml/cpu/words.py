"""Kernels that search a table of words. Each SIMD lane has a run, so no sum crosses lanes."""

import math

import numpy as np
from numpy.typing import NDArray

from anyquant_backends.toolkit import (
    LANES,
    Vector,
    floats,
    helper,
    ints,
    kernel,
    load,
    minimum,
    select,
    store,
    store_ints,
)
from anyquant_plugins.ggml.cpu.array_types import Floats

# A run's values are as many apart as there are runs. The table has each entry and then its square.
Inputs = tuple[Floats, Floats, Floats, int]
TOGETHER = 4  # So many words share the loads of a run.
Terms = tuple[Vector, Vector, Vector, Vector]


@helper
def _gather(inputs: Inputs, first: int, count: int, tile: Floats) -> None:
    """Put the weights of some runs side by side with twice their weighted values."""
    x, weights, _, length = inputs
    for at in range(length):
        index = at * (len(x) // length) + first
        weight = load(weights, index, count)
        store(tile, 2 * at * LANES, LANES, floats(2) * weight * load(x, index, count))
        store(tile, (2 * at + 1) * LANES, LANES, weight)


@helper
def _sums(inputs: Inputs, tile: Floats, word: int, term: int) -> Terms:
    """Return the products, if ``term`` is 0, or else the squares, of four words."""
    table, step = inputs[2], np.uint64(2 * inputs[3])
    a = b = c = d = floats(0)
    for at in range(inputs[3]):
        own = load(tile, (2 * at + term) * LANES, LANES)
        index = np.uint64(word * 2 * inputs[3] + 2 * at + term)
        a = a + own * floats(table[index])
        b = b + own * floats(table[index + step])
        c = c + own * floats(table[index + step + step])
        d = d + own * floats(table[index + step + step + step])
    return a, b, c, d


@kernel
def least_errors(
    inputs: Inputs, start: int, stop: int, multipliers: Floats, scratch: Floats, out: Floats
) -> None:
    length, runs = inputs[3], len(inputs[0]) // inputs[3]
    tile, least = scratch[: 2 * length * LANES], scratch[2 * length * LANES :]
    for first in range(start, stop, LANES):
        _gather(inputs, first, stop - first, tile)
        least[:] = math.inf
        for word in range(0, len(inputs[2]) // (2 * length), TOGETHER):
            p, s = _sums(inputs, tile, word, 0), _sums(inputs, tile, word, 1)
            for at in range(len(multipliers)):
                m = floats(multipliers[at])
                lower = minimum(m * s[0] - p[0], m * s[1] - p[1])
                lower = minimum(lower, minimum(m * s[2] - p[2], m * s[3] - p[3]))
                store(least, at * LANES, LANES, minimum(lower, load(least, at * LANES, LANES)))
        for at in range(len(multipliers)):
            errors = load(least, at * LANES, LANES) * floats(multipliers[at])
            store(out, at * runs + first, stop - first, errors)


@kernel
def nearest_words(
    inputs: Inputs, start: int, stop: int, tile: Floats, out: NDArray[np.int32]
) -> None:
    for first in range(start, stop, LANES):
        _gather(inputs, first, stop - first, tile)
        least, best = floats(math.inf), ints(0)
        for word in range(0, len(inputs[2]) // (2 * inputs[3]), TOGETHER):
            p, s = _sums(inputs, tile, word, 0), _sums(inputs, tile, word, 1)
            for at in range(TOGETHER):
                error = s[at] - p[at]
                best, least = select(error < least, ints(word + at), best), minimum(error, least)
        store_ints(out, first, stop - first, best)
