"""The kernel for GGUF's reference encoding. It reads memory once, a few blocks at a time."""

import numpy as np
from numpy.typing import NDArray

from anyquant.formats.floating import FP16
from anyquant_backends.toolkit import (
    LANES,
    Vector,
    absolute,
    bits_of,
    block_reach,
    first_true,
    floats,
    from_bits,
    half_bits,
    helper,
    ints,
    kernel,
    lane,
    largest_lane,
    load,
    load_ints,
    maximum,
    minimum,
    pack,
    prefetch,
    select,
    smallest_lane,
    store,
    store_ints,
    to_int,
)
from anyquant_plugins.ggml.cpu.array_types import Bytes, Floats, Values
from anyquant_plugins.ggml.fit import NOT_INVERTIBLE
from anyquant_plugins.ggml.spans import ALMOST_HALF

BLOCK = 2 * LANES
BATCH = LANES * BLOCK

_MAGNITUDE = 0x7FFFFFFF
_SIGN = -0x80000000
_INFINITY = 0x7F800000
_LARGEST_HALF = int(np.float32(FP16.max).view(np.int32))


@kernel
def all_finite(x: Values, start: int, stop: int) -> bool:
    largest = ints(0)
    for index in range(start, stop, LANES):
        largest = maximum(largest, bits_of(load(x, index, stop - index)) & _MAGNITUDE)
    return bool(largest_lane(largest) < _INFINITY)


@helper
def _ordered(bits: Vector) -> Vector:
    """Map float bits to integers that sort as the floats do. The map is its own inverse."""
    return select(bits < 0, bits ^ _MAGNITUDE, bits)


@helper
def _find_ends(
    x: Values, first: int, count: int, has_offset: bool, bits: int, ends: NDArray[np.int32]
) -> None:
    """Store the bits of each block's extreme value in ``ends[block]``.

    With an offset, that is the maximum, and the minimum goes to ``ends[block + LANES]``.
    """
    if not has_offset:
        below, above = block_reach(x, first, first + count * BLOCK, BLOCK)
        is_negative = (below > above) & (bits < 8)
        store_ints(ends, 0, LANES, select(is_negative, below | _SIGN, maximum(below, above)))
        if bits == 8 or first_true(below == above) >= count:  # The first of two extremes wins.
            return
    for block in range(count):
        index, slot = first + block * BLOCK, np.uint64(block)
        a, b = bits_of(load(x, index, LANES)), bits_of(load(x, index + LANES, LANES))
        if has_offset:
            a, b = _ordered(a), _ordered(b)
            ends[slot] = largest_lane(maximum(a, b))
            ends[np.uint64(block + LANES)] = smallest_lane(minimum(a, b))
        else:
            a, b = a & _MAGNITUDE, b & _MAGNITUDE
            end = largest_lane(maximum(a, b))
            index += min(first_true(a == end), first_true(b == end) + LANES)
            ends[slot] = lane(bits_of(load(x, index, 1)), 0)


@kernel
def span(
    x: Values,
    start: int,
    stop: int,
    bits: int,
    has_offset: bool,
    outputs: tuple[Bytes, NDArray[np.uint16], NDArray[np.uint16]],
    scratch: tuple[NDArray[np.int32], Floats, Bytes],
) -> bool:
    """Encode the blocks. Return False early on NaN, infinity or a scale beyond fp16."""
    (data, scales, offsets), (ends, factors, codes) = outputs, scratch
    lowest = 0 if has_offset else -(1 << (bits - 1))
    highest = lowest + (1 << bits) - 1
    divisor = highest if has_offset or bits == 8 else lowest
    for first in range(start, stop, BATCH):
        count = min(stop - first, BATCH) // BLOCK
        _find_ends(x, first, count, has_offset, bits, ends)
        high, low = from_bits(load_ints(ends, 0, count)), floats(0)
        if has_offset:
            low = from_bits(_ordered(load_ints(ends, LANES, count)))
            high = absolute(from_bits(_ordered(bits_of(high))) - low)
            store_ints(offsets, first // BLOCK, count, half_bits(low))
        scale = high / divisor
        if largest_lane(maximum(bits_of(absolute(scale)), bits_of(absolute(low)))) > _LARGEST_HALF:
            return False
        store_ints(scales, first // BLOCK, count, half_bits(scale))
        store(factors, 0, LANES, select(absolute(scale) > NOT_INVERTIBLE, 1 / scale, 0))
        store(factors, LANES, LANES, low)

        for position in range(0, count * BLOCK, LANES):
            block = position >> 5
            prefetch(x, first + position + 2 * BATCH)
            values = load(x, first + position, LANES)
            if bits == 8:
                levels = values * factors[np.uint64(block)]
                nudge = from_bits(bits_of(floats(ALMOST_HALF)) | (bits_of(levels) & _SIGN))
                store_ints(data, first + position, LANES, to_int(levels + nudge))
            else:
                levels = (values - factors[np.uint64(block + LANES)]) * factors[np.uint64(block)]
                rounded = to_int(levels + (0.5 - lowest)) + lowest
                store_ints(codes, position, LANES, minimum(rounded, highest))
        if bits < 8:
            pack(codes, count * BLOCK, bits, data, first)
    return True
