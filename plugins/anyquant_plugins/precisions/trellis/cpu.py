"""The trellis's CPU kernels, which give the same codes and values as ``code`` does."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from anyquant import Codec
from anyquant_backends.toolkit import (
    LANES,
    ThreadedKernels,
    Vector,
    floats,
    helper,
    kernel,
    load,
    load_word,
    minimum,
    multiply_add,
    readable,
    shuffler,
    store,
)
from anyquant_plugins.precisions.trellis.code import (
    GRID,
    LARGEST_INPUT,
    SEAM,
    SIZE,
    ComputedTrellis,
    Ring,
    Trellis,
)

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_spread = ThreadedKernels().spread
_OURS = (Trellis, ComputedTrellis)  # A subclass may encode or decode in its own way.


@lru_cache(maxsize=32)
def _levels(code: Ring, on_grid: bool = False) -> Floats:
    return np.array(code.grid_levels if on_grid else code.state_levels, np.float32)


def encode_blocks(blocks: Floats, code: Codec) -> Bytes | None:
    if not isinstance(code, Ring) or type(code) not in _OURS:
        return None
    x, levels = readable(blocks), _levels(code, on_grid=True)
    codes = np.zeros((len(blocks), code.nbytes), np.uint8)

    def task(start: int, stop: int) -> None:
        costs = np.empty((SIZE + 1) * (len(levels) >> code.bits) + 2 * LANES, np.float32)
        aligned = costs[-costs.ctypes.data % 64 // costs.itemsize :]
        scratch = np.empty(SEAM + SIZE, np.float32), aligned
        _encode(x, start, stop, levels, code.bits, *scratch, codes.reshape(-1))

    _spread(task, len(blocks), 1, SIZE * len(levels) // 2)
    return codes


def decode_blocks(codes: Bytes, code: Codec, scales: Floats) -> Floats | None:
    if not isinstance(code, Ring) or type(code) not in _OURS:
        return None
    out = np.empty((len(codes), SIZE), np.float32)
    given = _frozen(codes), _levels(code), code.bits, readable(scales), out.reshape(-1)
    _spread(lambda start, stop: _decode(start, stop, *given), len(codes), 1, SIZE)
    return out


def _frozen(data: Bytes) -> Bytes:
    """Return the bytes flat and read-only, so that one compiled kernel serves every input."""
    flat = np.ascontiguousarray(data).reshape(-1).view()
    flat.setflags(write=False)
    return flat


def _stepper(fewest_bits: int) -> Callable[..., None]:
    """Return one step of the search. From 4 bits on, all lanes lead to the same overlap."""
    repeated = shuffler(lane >> fewest_bits for lane in range(LANES))

    @helper
    def total(value: Vector, levels: Floats, state: int, costs: Floats, later: int) -> Vector:
        error = value - load(levels, state, LANES)
        return multiply_add(error, error, repeated(load(costs, later, LANES)))

    @helper
    def step(value: Vector, levels: Floats, bits: int, costs: Floats, now: int) -> None:
        overlaps = len(levels) >> bits
        later = now + overlaps
        for overlap in range(0, overlaps, LANES):
            even = odd = floats(np.inf)
            for branch in range(0, 1 << bits, 2):
                first = overlap + branch * overlaps
                second = first + overlaps
                even = minimum(total(value, levels, first, costs, later + (first >> bits)), even)
                odd = minimum(total(value, levels, second, costs, later + (second >> bits)), odd)
            store(costs, now + overlap, LANES, minimum(even, odd))

    return step


_step_1, _step_2, _step_3, _step_4 = map(_stepper, (1, 2, 3, 4))


@helper
def _search(
    values: Floats, first: int, count: int, levels: Floats, bits: int, costs: Floats
) -> None:
    """Fill in the costs before each of ``count`` values, from those after the last."""
    for position in range(count - 1, -1, -1):
        value, now = floats(values[first + position]), position * (len(levels) >> bits)
        if bits == 1:  # A constant width lets the compiler unroll the step.
            _step_1(value, levels, 1, costs, now)
        elif bits == 2:
            _step_2(value, levels, 2, costs, now)
        elif bits == 3:
            _step_3(value, levels, 3, costs, now)
        elif bits == 4:
            _step_4(value, levels, 4, costs, now)
        else:
            _step_4(value, levels, bits, costs, now)


@helper
def _follow(
    value: float, levels: Floats, bits: int, costs: Floats, later: int, overlap: int
) -> int:
    """Return the next overlap on the best path."""
    best, least = overlap, np.float32(np.inf)
    for state in range(overlap, len(levels), len(levels) >> bits):
        error = value - levels[np.uint64(state)]
        total = error * error + costs[np.uint64(later + (state >> bits))]
        best, least = state if total < least else best, min(total, least)
    return best >> bits


@helper
def _fill(costs: Floats, start: int, count: int, value: float) -> None:
    for index in range(start, start + count, LANES):
        store(costs, index, LANES, floats(value))


@kernel
def _encode(
    x: Floats,
    start: int,
    stop: int,
    levels: Floats,
    bits: int,
    values: Floats,
    costs: Floats,
    codes: Bytes,
) -> None:
    overlaps, limit = len(levels) >> bits, np.float32(LARGEST_INPUT)
    for block in range(start, stop):
        for index in range(SEAM + SIZE):  # The block's last values also come before its first.
            value = min(max(x[block * SIZE + (index - SEAM) % SIZE], -limit), limit)
            values[index] = np.rint(value * np.float32(GRID)) / np.float32(GRID)
        _fill(costs, 2 * SEAM * overlaps, overlaps, 0)
        _search(values, 0, 2 * SEAM, levels, bits, costs)
        overlap = 0
        for other in range(overlaps):
            overlap = other if costs[other] < costs[overlap] else overlap
        for index in range(SEAM):
            overlap = _follow(values[index], levels, bits, costs, (index + 1) * overlaps, overlap)
        _fill(costs, SIZE * overlaps, overlaps, np.inf)
        costs[SIZE * overlaps + overlap] = 0
        _search(values, SEAM, SIZE, levels, bits, costs)
        for index in range(SIZE):
            at = (block * SIZE + index) * bits
            field = (overlap & ((1 << bits) - 1)) << (at & 7)
            codes[at >> 3] |= field & 255
            if field > 255:
                codes[(at >> 3) + 1] |= field >> 8
            value, later = values[SEAM + index], (index + 1) * overlaps
            overlap = _follow(value, levels, bits, costs, later, overlap)


@helper
def _decode_block(
    data: Bytes, block: int, levels: Floats, bits: int, scale: np.float32, out: Floats, to: int
) -> None:
    """Eight symbols fill ``bits`` bytes, so one word holds the states of eight values."""
    size, mask = SIZE // 8 * bits, np.uint64(len(levels) - 1)
    for eighth in range(SIZE // 8):
        word = _bits_at(data, block * size, size, eighth * bits)
        for index in range(8):
            state = (word >> np.uint64(index * bits)) & mask
            out[np.uint64(to + 8 * eighth + index)] = levels[state] * scale


@helper
def _bits_at(data: Bytes, first: int, size: int, at: int) -> int:
    """Return the 64 bits from byte ``at`` of a block on, continuing at its start if it ends."""
    if at + 8 <= size:
        return load_word(data, first + at)  # type: ignore[no-any-return]
    kept = np.uint64(8 * (size - at))
    tail = load_word(data, first + size - 8) >> (np.uint64(64) - kept)
    return tail | (load_word(data, first) << kept)  # type: ignore[no-any-return]


@helper
def _decode_any(
    data: Bytes, block: int, levels: Floats, bits: int, scale: np.float32, out: Floats, to: int
) -> None:
    """The usual widths have their own copies, in which the shifts are constants."""
    if bits == 2:
        _decode_block(data, block, levels, 2, scale, out, to)
    elif bits == 3:
        _decode_block(data, block, levels, 3, scale, out, to)
    elif bits == 4:
        _decode_block(data, block, levels, 4, scale, out, to)
    else:
        _decode_block(data, block, levels, bits, scale, out, to)


@kernel
def _decode(
    start: int, stop: int, data: Bytes, levels: Floats, bits: int, scales: Floats, out: Floats
) -> None:
    for block in range(start, stop):
        _decode_any(data, block, levels, bits, scales[block], out, block * SIZE)
