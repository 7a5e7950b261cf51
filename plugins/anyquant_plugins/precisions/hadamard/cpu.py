"""The Hadamard rotation's CPU kernels, which add in the same order as ``rotation`` does."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyquant import Transform
from anyquant_backends.toolkit import (
    LANES,
    ThreadedKernels,
    Vector,
    counting_from,
    float_sum,
    floats,
    helper,
    kernel,
    load,
    maximum,
    minimum,
    multiply_add,
    prefetch,
    select,
    shuffler,
    store,
)
from anyquant_plugins.precisions.hadamard.rotation import Hadamard, sign_bytes, window_of

Floats = NDArray[np.float32]

_KERNELS = ThreadedKernels()
_AHEAD = 1024
_ROOT_HALF = np.float32(math.sqrt(0.5))
_apart_1, _apart_2, _apart_4, _apart_8 = (
    shuffler(lane ^ distance for lane in range(LANES)) for distance in (1, 2, 4, 8)
)


class _Factors(NamedTuple):
    before: Floats  # These multiply a window before its additions.
    after: Floats
    signs: Floats  # These are for a whole run.


@lru_cache(maxsize=32)
def _factors(size: int, signed: bool, inverse: bool) -> _Factors:
    negative = (np.frombuffer(sign_bytes(size), np.uint8) >= 128) & signed
    signs, window = np.where(negative, np.float32(-1), np.float32(1)), window_of(size)
    ones, own = np.ones(window, np.float32), signs[:window]
    before, after = (ones, own) if inverse else (own, ones)
    return _Factors(before, after * np.float32(math.sqrt(1 / window)), signs)


def transform(
    x: NDArray[Any], rotation: Transform, inverse: bool, limit: float, out: Floats | None
) -> tuple[Floats, bool] | None:
    size = rotation.size or x.shape[-1]
    if type(rotation) is not Hadamard or size < 2 * LANES:
        return None
    if out is None or not out.flags.carray:
        out = np.empty(x.shape, np.float32)
    factors, flat_out = _factors(size, rotation.signed, inverse), out.reshape(-1)
    bound = np.float32(limit)

    def task(flat: NDArray[Any], start: int, stop: int) -> bool:
        if size == len(factors.before):
            return _rotate(flat, start, stop, factors.before, factors.after, bound, flat_out)
        return _rotate_uneven(flat, start, stop, *factors, inverse, bound, flat_out)

    return out, all(_KERNELS.sweep(task, x, size))


@helper
def _clamped(values: Vector, limit: np.float32) -> Vector:
    return minimum(floats(limit), maximum(floats(-limit), values))


@helper
def _signs(distance: int) -> Vector:
    return select((counting_from(0) & distance) == 0, floats(1), -1)


@helper
def _within_lanes(values: Vector) -> Vector:
    """Run the first four rounds. A product by -1 or 1 is exact, so fusing it changes nothing."""
    values = multiply_add(values, _signs(1), _apart_1(values))
    values = multiply_add(values, _signs(2), _apart_2(values))
    values = multiply_add(values, _signs(4), _apart_4(values))
    return multiply_add(values, _signs(8), _apart_8(values))


@helper
def _window(
    x: NDArray[Any], at: int, before: Floats, after: Floats, limit: np.float32, out: Floats
) -> Vector:
    """Rotate one window of ``x`` into ``out``. Return lanes that are NaN unless it was finite."""
    size, zeros = len(before), floats(0)
    for index in range(0, size, 2 * LANES):
        here, there = at + index, at + index + LANES
        prefetch(x, here + _AHEAD)
        prefetch(x, there + _AHEAD)
        first, second = load(x, here, LANES), load(x, there, LANES)
        zeros = zeros + multiply_add(first, floats(0), second * 0.0)
        first = _within_lanes(_clamped(first, limit) * load(before, index, LANES))
        second = _within_lanes(_clamped(second, limit) * load(before, index + LANES, LANES))
        store(out, here, LANES, first + second)
        store(out, there, LANES, first - second)
    distance = 2 * LANES
    while 4 * distance <= size:
        for start in range(0, size, 4 * distance):
            for index in range(start, start + distance, LANES):
                _two_rounds(out, at, index, distance, after, 4 * distance == size)
        distance *= 4
    if 2 * distance == size:
        for index in range(0, distance, LANES):
            first, second = load(out, at + index, LANES), load(out, at + index + distance, LANES)
            _put(out, at, index, first + second, after, True)
            _put(out, at, index + distance, first - second, after, True)
    elif size == 2 * LANES:
        for index in range(0, size, LANES):
            _put(out, at, index, load(out, at + index, LANES), after, True)
    return zeros


@helper
def _two_rounds(out: Floats, at: int, index: int, step: int, after: Floats, last: bool) -> None:
    a, b = load(out, at + index, LANES), load(out, at + index + step, LANES)
    c, d = load(out, at + index + 2 * step, LANES), load(out, at + index + 3 * step, LANES)
    a, b, c, d = a + b, a - b, c + d, c - d
    _put(out, at, index, a + c, after, last)
    _put(out, at, index + step, b + d, after, last)
    _put(out, at, index + 2 * step, a - c, after, last)
    _put(out, at, index + 3 * step, b - d, after, last)


@helper
def _put(out: Floats, at: int, index: int, values: Vector, after: Floats, last: bool) -> None:
    store(out, at + index, LANES, values * load(after, index, LANES) if last else values)


@kernel
def _rotate(
    x: NDArray[Any],
    start: int,
    stop: int,
    before: Floats,
    after: Floats,
    limit: np.float32,
    out: Floats,
) -> bool:
    zeros = floats(0)
    for at in range(start, stop, len(before)):
        zeros = zeros + _window(x, at, before, after, limit, out)
    return bool(float_sum(zeros) == 0)


@helper
def _mix_halves(out: Floats, at: int, half: int) -> None:
    for here in range(at, at + half, LANES):
        left = at + half - here
        first, second = load(out, here, left), load(out, here + half, left)
        store(out, here, left, (first + second) * _ROOT_HALF)
        store(out, here + half, left, (first - second) * _ROOT_HALF)


@kernel
def _rotate_uneven(
    x: NDArray[Any],
    start: int,
    stop: int,
    before: Floats,
    after: Floats,
    signs: Floats,
    inverse: bool,
    limit: np.float32,
    out: Floats,
) -> bool:
    size, zeros = len(signs), floats(0)
    shift = size - len(before)
    for at in range(start, stop, size):
        for index in range(0, size, LANES):
            values = load(x, at + index, size - index)
            zeros, values = multiply_add(values, floats(0), zeros), _clamped(values, limit)
            values = values if inverse else values * load(signs, index, size - index)
            store(out, at + index, size - index, values)
        if not inverse:
            _mix_halves(out, at, size // 2)
        for offset in (shift, 0) if inverse else (0, shift):
            _window(out, at + offset, before, after, np.float32(np.inf), out)
        if inverse:
            _mix_halves(out, at, size // 2)
            for index in range(0, size, LANES):
                values = load(out, at + index, size - index) * load(signs, index, size - index)
                store(out, at + index, size - index, values)
    return bool(float_sum(zeros) == 0)
