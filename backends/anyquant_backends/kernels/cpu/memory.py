"""Loads vectors from arrays and stores them. Only the first ``count`` lanes touch memory.

Numba has no 16-bit floats, so an integer dtype stands for each: in an array of values, uint16 means
bfloat16 and int16 means float16.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from anyquant_backends.kernels.cpu.vectors import (
    FLOATS,
    I32,
    INTS,
    LANE_NUMBERS,
    LANES,
    Emit,
    broadcast,
    call,
)

# Kernels prefetch this many values ahead, so that memory is not idle during the arithmetic.
AHEAD = 1024

_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)


def address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _masked(builder: Any, action: str, vector: Any, count: Any) -> tuple[str, Any]:
    lane = "f32" if vector == FLOATS.ir else str(vector.element)
    mask = builder.icmp_signed("<", LANE_NUMBERS, broadcast(builder, builder.trunc(count, I32)))
    return f"llvm.masked.{action}.v{LANES}{lane}.p0", mask


def _is_whole(builder: Any, count: Any) -> Any:
    return builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True)


def _loader(result: Any, widen: Emit, lane: Any = None) -> Callable[..., Any]:
    def typer(_: Any, array: Any, index: Any, count: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            vector = ir.VectorType(lane or context.get_data_type(array.dtype), LANES)
            pointer = address(context, builder, array, *values[:2])
            pointer = builder.bitcast(pointer, vector.as_pointer())
            slot = cgutils.alloca_once(builder, vector)
            with _is_whole(builder, values[2]) as (whole, partial):
                with whole:
                    builder.store(builder.load(pointer, align=1), slot)
                with partial:
                    name, mask = _masked(builder, "load", vector, values[2])
                    zeros = ir.Constant(vector, None)
                    builder.store(call(builder, name, vector, pointer, I32(1), mask, zeros), slot)
            return widen(builder, builder.load(slot), array.dtype)

        return result(array, types.intp, types.intp), lower

    return intrinsic(typer)  # type: ignore[no-any-return]


def _storer(argument: Any, narrow: Emit) -> Callable[..., None]:
    def typer(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
            stored = narrow(builder, values[3], array.dtype)
            pointer = address(context, builder, array, *values[:2])
            pointer = builder.bitcast(pointer, stored.type.as_pointer())
            with _is_whole(builder, values[2]) as (whole, partial):
                with whole:
                    builder.store(stored, pointer, align=1)
                with partial:
                    name, mask = _masked(builder, "store", stored.type, values[2])
                    call(builder, name, ir.VoidType(), stored, pointer, I32(1), mask)

        return types.void(array, types.intp, types.intp, argument), lower

    return intrinsic(typer)  # type: ignore[no-any-return]


def _constant(value: int) -> Any:
    return ir.Constant(INTS.ir, [value] * LANES)


def _widen_values(builder: Any, stored: Any, dtype: Any) -> Any:
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, INTS.ir), _constant(16)), FLOATS.ir)
    if dtype == types.int16:
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS.ir)
    return stored


def _narrow_values(builder: Any, values: Any, dtype: Any) -> Any:
    if dtype == types.uint16:  # Round to nearest even. The kernels' NaNs have no low bits to carry.
        bits = builder.bitcast(values, INTS.ir)
        odd = builder.and_(builder.lshr(bits, _constant(16)), _constant(1))
        bits = builder.add(builder.add(bits, _constant(0x7FFF)), odd)
        return builder.trunc(builder.lshr(bits, _constant(16)), _SHORTS)
    if dtype == types.int16:
        return builder.bitcast(builder.fptrunc(values, _HALVES), _SHORTS)
    return values


def _widen_codes(builder: Any, stored: Any, dtype: Any) -> Any:
    return builder.zext(stored, INTS.ir)


def _narrow_codes(builder: Any, codes: Any, dtype: Any) -> Any:
    return builder.trunc(codes, ir.VectorType(ir.IntType(dtype.bitwidth), LANES))


load = _loader(FLOATS, _widen_values)
"""``load(array, index, count)`` reads up to ``count`` values as float32. Other lanes are zero."""
store = _storer(FLOATS, _narrow_values)
"""``store(array, index, count, vector)`` writes up to ``count`` lanes, in the array's dtype."""
load_ints = _loader(INTS, _widen_codes)
"""``load_ints(array, index, count)`` reads up to ``count`` unsigned integers into int32 lanes."""
store_ints = _storer(INTS, _narrow_codes)
"""``store_ints(array, index, count, vector)`` writes int32 lanes, truncated to the dtype."""
# These two work like load_ints and store_ints, with two bytes of a uint8 array in each lane.
load_pairs = _loader(INTS, _widen_codes, _SHORTS.element)
store_pairs = _storer(INTS, lambda builder, pairs, _: builder.trunc(pairs, _SHORTS))


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """``prefetch(array, index)`` starts loading an element into the cache. Any index is safe."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        pointer = builder.bitcast(address(context, builder, array, *values), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    return types.void(array, types.intp), lower


@intrinsic  # type: ignore[untyped-decorator]
def pack_nibbles(_: Any, codes: Any, index: Any, data: Any, position: Any) -> Any:
    """Pack the low four bits of ``4 * LANES`` bytes. Lanes of 16 bits take half the steps."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        pairs, packed = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 8))
        source = builder.bitcast(address(context, builder, codes, *values[:2]), pairs.as_pointer())
        target = builder.bitcast(address(context, builder, data, *values[2:]), packed.as_pointer())
        both = builder.and_(builder.load(source, align=1), pairs([0x0F0F] * pairs.count))
        both = builder.or_(both, builder.lshr(both, pairs([4] * pairs.count)))
        builder.store(builder.trunc(both, packed), target, align=1)

    return types.void(codes, types.intp, data, types.intp), lower


def _word_pointer(context: Any, builder: Any, array: Any, values: Any) -> Any:
    pointer = address(context, builder, array, *values[:2])
    return builder.bitcast(pointer, ir.IntType(64).as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load_word(_: Any, array: Any, index: Any) -> Any:
    """Load eight bytes as a uint64 from any position of a uint8 array."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_word_pointer(context, builder, array, values), align=1)

    return types.uint64(array, types.intp), lower


@intrinsic  # type: ignore[untyped-decorator]
def store_word(_: Any, array: Any, index: Any, word: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[2], _word_pointer(context, builder, array, values), align=1)

    return types.void(array, types.intp, types.uint64), lower
