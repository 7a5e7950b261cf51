"""Loads vectors from arrays and stores them. Only the first ``count`` lanes touch memory.

Numba has no 16-bit floats, so an integer dtype stands for each: in an array of values, uint16 means
bfloat16 and int16 means float16.
"""

from typing import Any

from llvmlite import ir
from numba import types

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.values import BYTE, INDEX, SHORT, WORD, Value, Variable
from anyquant_backends.kernels.cpu.vectors import (
    FLOATS,
    GIVEN,
    INTS,
    LANE_NUMBERS,
    LANES,
    Scalar,
    Vector,
    operation,
)

# Kernels prefetch this many values ahead, so that memory is not idle during the arithmetic.
AHEAD = 1024

_SHORTS, _HALVES = ir.VectorType(SHORT, LANES), ir.VectorType(ir.HalfType(), LANES)
_PLACE = (GIVEN, types.intp)  # An array and an index.


def _mask(count: Value) -> Value:
    return count.of(INTS.ir, LANE_NUMBERS) < count


def _load_lanes(address: Value, kind: Any, count: Value) -> Value:
    lanes = Variable(zeros := count.of(kind, 0))
    with count.builder.if_else((count >= LANES).raw, likely=True) as (whole, partial):
        with whole:
            lanes.value = address.load(kind)
        with partial:
            pointer, rest = address.view(kind.as_pointer()), (count.of(WORD, 1), _mask(count))
            lanes.value = pointer.intrinsic(f"masked.load.{zeros.suffix}.p0", kind, *rest, zeros)
    return lanes.value


def _store_lanes(address: Value, lanes: Value, count: Value) -> None:
    with count.builder.if_else((count >= LANES).raw, likely=True) as (whole, partial):
        with whole:
            address.store(lanes)
        with partial:
            rest = address.view(lanes.raw.type.as_pointer()), count.of(WORD, 1), _mask(count)
            lanes.intrinsic(f"masked.store.{lanes.suffix}.p0", ir.VoidType(), *rest)


@operation(FLOATS, *_PLACE, types.intp)
def load(array: Array, index: Scalar, count: Scalar) -> Vector:
    """Read up to ``count`` values as float32. The other lanes are zero."""
    stored = _load_lanes(array.at(index), ir.VectorType(array.element, LANES), count)
    if array.dtype == "uint16":
        return (stored.convert(INTS.ir, signed=False) << 16).view(FLOATS.ir)
    return stored.view(_HALVES).convert(FLOATS.ir) if array.dtype == "int16" else stored


@operation(types.void, *_PLACE, types.intp, FLOATS)
def store(array: Array, index: Scalar, count: Scalar, vector: Vector) -> None:
    """Write up to ``count`` lanes, in the array's dtype."""
    if array.dtype == "uint16":
        vector = vector.to_bfloat16()
    elif array.dtype == "int16":
        vector = vector.convert(_HALVES).view(_SHORTS)
    _store_lanes(array.at(index), vector, count)


@operation(INTS, *_PLACE, types.intp)
def load_ints(array: Array, index: Scalar, count: Scalar) -> Vector:
    """Read up to ``count`` unsigned integers into int32 lanes."""
    stored = _load_lanes(array.at(index), ir.VectorType(array.element, LANES), count)
    return stored.convert(INTS.ir, signed=False)


@operation(types.void, *_PLACE, types.intp, INTS)
def store_ints(array: Array, index: Scalar, count: Scalar, vector: Vector) -> None:
    """Write up to ``count`` int32 lanes, truncated to the array's dtype."""
    _store_lanes(array.at(index), vector.convert(ir.VectorType(array.element, LANES)), count)


@operation(INTS, *_PLACE, types.intp)
def load_pairs(array: Array, index: Scalar, count: Scalar) -> Vector:
    """Do what ``load_ints`` does, with two bytes of a uint8 array in each lane."""
    return _load_lanes(array.at(index), _SHORTS, count).convert(INTS.ir, signed=False)


@operation(types.void, *_PLACE, types.intp, INTS)
def store_pairs(array: Array, index: Scalar, count: Scalar, vector: Vector) -> None:
    _store_lanes(array.at(index), vector.convert(_SHORTS), count)


@operation(types.void, *_PLACE)
def prefetch(array: Array, index: Scalar) -> None:
    """Start loading an element into the cache. Any index is safe."""
    array.at(index).prefetch()


@operation(types.void, *_PLACE, *_PLACE)
def pack_nibbles(codes: Array, index: Scalar, data: Array, position: Scalar) -> None:
    """Pack the low four bits of ``4 * LANES`` bytes. Lanes of 16 bits take half the steps."""
    pairs = codes.at(index).load(ir.VectorType(SHORT, 2 * LANES)) & 0x0F0F
    data.at(position).store((pairs | pairs >> 4).convert(ir.VectorType(BYTE, 2 * LANES)))


@operation(types.uint64, *_PLACE)
def lowest_bits(codes: Array, index: Scalar) -> Scalar:
    """Gather the lowest bit of each of 64 bytes."""
    return (codes.at(index).load(ir.VectorType(BYTE, 64)) & 1 != 0).view(INDEX)


@operation(types.uint64, *_PLACE)
def load_word(array: Array, index: Scalar) -> Scalar:
    """Load eight bytes as a uint64 from any position of a uint8 array."""
    return array.at(index).load(INDEX)


@operation(types.void, *_PLACE, types.uint64)
def store_word(array: Array, index: Scalar, word: Scalar) -> None:
    array.at(index).store(word)
