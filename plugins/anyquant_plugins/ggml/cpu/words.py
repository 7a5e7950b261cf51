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

# The runs and their weights, whose values are as many apart as there are runs. Then the table's
# distinct halves, and their length.
Inputs = tuple[Floats, Floats, Floats, int]
Numbers = NDArray[np.uint32]
TOGETHER = 4  # So many multipliers share a walk through the table.


@helper
def _get(array: Floats, index: int) -> Vector:
    return load(array, index * LANES, LANES)


@helper
def _fill_terms(inputs: Inputs, first: int, count: int, terms: Floats) -> None:
    """Write the squares and the products of each half, as a head and then as a tail."""
    x, weights, halves, length = inputs
    terms[:] = 0
    for at in range(2 * length):
        index, base = at * (len(x) // (2 * length)) + first, at // length * (len(halves) // length)
        weight = load(weights, index, count)
        doubled = floats(2) * weight * load(x, index, count)
        for half in range(len(halves) // length):
            entry, place = floats(halves[half * length + at % length]), 2 * (base + half)
            store(terms, place * LANES, LANES, _get(terms, place) + weight * (entry * entry))
            store(terms, (place + 1) * LANES, LANES, _get(terms, place + 1) + doubled * entry)


@helper
def _error(terms: Floats, half: int, multiplier: np.float32) -> Vector:
    return floats(multiplier) * _get(terms, 2 * half) - _get(terms, 2 * half + 1)


@helper
def _lower(errors: Floats, one: int, two: int, least: Vector) -> Vector:
    return minimum(minimum(_get(errors, one), _get(errors, two)), least)


@kernel
def least_errors(
    inputs: Inputs,
    start: int,
    stop: int,
    followers: Numbers,
    starts: Numbers,
    multipliers: Floats,
    terms: Floats,
    tails: Floats,
    out: Floats,
) -> None:
    runs, halves = len(inputs[0]) // (2 * inputs[3]), len(starts) - 1
    for first in range(start, stop, LANES):
        _fill_terms(inputs, first, stop - first, terms)
        for turn in range(0, len(multipliers), TOGETHER):
            m = (
                multipliers[turn],
                multipliers[turn + 1],
                multipliers[turn + 2],
                multipliers[turn + 3],
            )
            for half in range(halves):
                for at in range(TOGETHER):
                    error = _error(terms, halves + half, m[at])
                    store(tails, (half * TOGETHER + at) * LANES, LANES, error)
            least = floats(math.inf), floats(math.inf), floats(math.inf), floats(math.inf)
            for head in range(halves):
                a = b = c = d = floats(math.inf)
                for word in range(starts[head], starts[head + 1], 2):
                    one = followers[np.uint64(word)] * TOGETHER
                    two = followers[np.uint64(min(word + 1, starts[head + 1] - 1))] * TOGETHER
                    a, b = _lower(tails, one, two, a), _lower(tails, one + 1, two + 1, b)
                    c, d = _lower(tails, one + 2, two + 2, c), _lower(tails, one + 3, two + 3, d)
                least = (
                    minimum(_error(terms, head, m[0]) + a, least[0]),
                    minimum(_error(terms, head, m[1]) + b, least[1]),
                    minimum(_error(terms, head, m[2]) + c, least[2]),
                    minimum(_error(terms, head, m[3]) + d, least[3]),
                )
            for at in range(TOGETHER):
                store(out, (turn + at) * runs + first, stop - first, least[at] * floats(m[at]))


@helper
def _tried(terms: Floats, heads: Numbers, tails: Numbers, word: int) -> tuple[Vector, Vector]:
    at, halves = np.uint64(word), len(terms) // (4 * LANES)
    return _get(terms, heads[at]) + _get(terms, halves + tails[at]), ints(word)


@helper
def _better(first: tuple[Vector, Vector], second: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
    return minimum(second[0], first[0]), select(second[0] < first[0], second[1], first[1])


@kernel
def nearest_words(
    inputs: Inputs,
    start: int,
    stop: int,
    heads: Numbers,
    tails: Numbers,
    terms: Floats,
    out: NDArray[np.int32],
) -> None:
    halves = len(inputs[2]) // inputs[3]
    for first in range(start, stop, LANES):
        _fill_terms(inputs, first, stop - first, terms)
        for half in range(2 * halves):
            store(terms, half * LANES, LANES, _error(terms, half, np.float32(1)))
        least, best = floats(math.inf), ints(0)
        # Four words are compared first, so that each step waits less for the one before.
        for word in range(0, len(heads), 4):
            a = _better(_tried(terms, heads, tails, word), _tried(terms, heads, tails, word + 1))
            b = _better(
                _tried(terms, heads, tails, word + 2), _tried(terms, heads, tails, word + 3)
            )
            least, best = _better((least, best), _better(a, b))
        store_ints(out, first, stop - first, best)
