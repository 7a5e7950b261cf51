"""Finds the ranges of ``LANES`` short blocks at once, which shares the steps across lanes."""

from collections.abc import Callable

import numpy as np

from anyquant_backends.kernels.cpu.compiler import helper
from anyquant_backends.kernels.cpu.elements import SIGN
from anyquant_backends.kernels.cpu.memory import load
from anyquant_backends.kernels.cpu.vectors import INTS, LANES, Vector, bits_of, maximum, operation

Ends = tuple[Vector, Vector]


def _merger(first: list[int], gap: int) -> Callable[[Vector, Vector], Vector]:
    """Return a function of two vectors, whose lane i is the larger of two of their 32 lanes."""
    second = [number + gap for number in first]
    return operation(INTS, INTS, INTS)(
        lambda a, b: a.shuffle(first, b).maximum(a.shuffle(second, b))
    )


def _in_turn(run: int, step: int, picked: tuple[int, ...]) -> list[int]:
    """Return the ``picked`` lanes of each run of ``step``, from the two vectors in turn."""
    return [
        start + side + i for start in range(0, run, step) for side in (0, LANES) for i in picked
    ]


# Each step halves the lanes that a block has. On AVX2 each takes one shuffle per register.
_to_eight = _merger(_in_turn(LANES, LANES, tuple(range(8))), 8)
_to_four = _merger(_in_turn(LANES, 8, (0, 1, 2, 3)), 4)
_to_two = _merger(_in_turn(LANES, 4, (0, 1)), 2)
_to_one = _merger(_in_turn(LANES, 4, (0, 2)), 1)


@helper
def _two(x: np.ndarray, at: int, width: int, last: int) -> Ends:
    first, second = min(at, last), min(at + 8 * width, last)
    a, b = bits_of(load(x, first, LANES)), bits_of(load(x, second, LANES))
    a_below, b_below = a ^ SIGN, b ^ SIGN
    for offset in range(LANES, width, LANES):
        c, d = bits_of(load(x, first + offset, LANES)), bits_of(load(x, second + offset, LANES))
        a, a_below = maximum(a, c), maximum(a_below, c ^ SIGN)
        b, b_below = maximum(b, d), maximum(b_below, d ^ SIGN)
    return _to_eight(a_below, b_below), _to_eight(a, b)


@helper
def _four(x: np.ndarray, at: int, width: int, last: int) -> Ends:
    a, b = _two(x, at, width, last), _two(x, at + 4 * width, width, last)
    return _to_four(a[0], b[0]), _to_four(a[1], b[1])


@helper
def _eight(x: np.ndarray, at: int, width: int, last: int) -> Ends:
    a, b = _four(x, at, width, last), _four(x, at + width, width, last)
    return _to_two(a[0], b[0]), _to_two(a[1], b[1])


@helper
def block_reach(x: np.ndarray, start: int, stop: int, width: int) -> Ends:
    """Return how far each of ``LANES`` blocks from ``start`` extends below and above zero.

    The results are the int32 bits of those magnitudes, among which NaN and infinity are the
    largest. ``LANES`` must divide ``width``. Lanes beyond ``stop`` repeat the last block.
    """
    last = stop - width
    a, b = _eight(x, start, width, last), _eight(x, start + 2 * width, width, last)
    return maximum(_to_one(a[0], b[0]), 0), maximum(_to_one(a[1], b[1]), 0)
