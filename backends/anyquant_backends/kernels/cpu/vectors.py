"""A Numba type for 16 SIMD lanes of float32, int32 or bool, with its operators.

LLVM splits a vector to the processor's own width. Unlike auto-vectorized loops, explicit vectors
keep every temporary 32 bits wide and spare short blocks the loop overhead. A scalar operand is
broadcast to all lanes. No operation carries a fast-math flag.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

LANES = 16
"""The number of values in a vector."""

Vector: TypeAlias = Any
"""``LANES`` lanes of float32, int32 or bool. It exists only inside kernels."""
Emit: TypeAlias = Callable[..., Any]


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any, ir_lane: Any) -> None:
        self.lane = lane
        self.ir = ir.VectorType(ir_lane, LANES)
        super().__init__(f"{lane}x{LANES}")

    @property
    def key(self) -> Any:
        return self.lane


@register_model(VectorType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.ir)


I32 = ir.IntType(32)
FLOATS = VectorType(types.float32, ir.FloatType())
INTS = VectorType(types.int32, I32)
MASK = VectorType(types.boolean, ir.IntType(1))
LANE_NUMBERS = ir.Constant(INTS.ir, list(range(LANES)))


def lane_numbers(numbers: Iterable[int]) -> Any:
    listed = list(numbers)
    return ir.Constant(ir.VectorType(I32, len(listed)), listed)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def broadcast(builder: Any, scalar: Any) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(blank, scalar, I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(INTS.ir, None))


def _operand(context: Any, builder: Any, value: Any, kind: Any, vector: VectorType) -> Any:
    if isinstance(kind, VectorType):
        return value
    return broadcast(builder, context.cast(builder, value, kind, vector.lane))


def _common(*kinds: Any) -> VectorType | None:
    """Return the one vector type among the operands, or None unless all others are scalars."""
    vectors = {kind for kind in kinds if isinstance(kind, VectorType)}
    plain = all(isinstance(kind, VectorType | types.Number | types.Boolean) for kind in kinds)
    return vectors.pop() if plain and len(vectors) == 1 else None


def _binary(function: Any, emitters: dict[VectorType, Emit], result: Any = None) -> None:
    @infer_global(function)
    class _Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, kinds: Any, _: Any) -> Any:
            vector = _common(*kinds)
            return (result or vector)(*kinds) if vector in emitters else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _common(*signature.args)
        assert vector is not None
        pairs = zip(values, signature.args, strict=True)
        return emitters[vector](builder, *(_operand(context, builder, *p, vector) for p in pairs))

    lower_builtin(function, VectorType, VectorType)(lower)
    for scalar in (types.Number, types.Boolean):
        lower_builtin(function, VectorType, scalar)(lower)
        lower_builtin(function, scalar, VectorType)(lower)


def _comparisons(symbol: str) -> dict[VectorType, Emit]:
    floats = ir.IRBuilder.fcmp_unordered if symbol == "!=" else ir.IRBuilder.fcmp_ordered
    return {
        FLOATS: lambda builder, a, b: floats(builder, symbol, a, b),
        INTS: lambda builder, a, b: builder.icmp_signed(symbol, a, b),
    }


def minimum(a: Vector, b: Vector) -> Vector:
    """Return the smaller of ``a`` and ``b`` in each lane, or ``b`` if either is NaN."""
    raise TypeError("this function can be called only from a compiled kernel")


def maximum(a: Vector, b: Vector) -> Vector:
    """Return the larger of ``a`` and ``b`` in each lane, or ``b`` if either is NaN."""
    raise TypeError("this function can be called only from a compiled kernel")


def _picks(symbol: str) -> dict[VectorType, Emit]:
    def pick(compare: Emit) -> Emit:
        return lambda builder, a, b: builder.select(compare(builder, a, b), a, b)

    return {vector: pick(compare) for vector, compare in _comparisons(symbol).items()}


_IR = ir.IRBuilder
_binary(operator.add, {FLOATS: _IR.fadd, INTS: _IR.add})
_binary(operator.sub, {FLOATS: _IR.fsub, INTS: _IR.sub})
_binary(operator.mul, {FLOATS: _IR.fmul, INTS: _IR.mul})
_binary(operator.truediv, {FLOATS: _IR.fdiv})
_binary(operator.and_, {INTS: _IR.and_, MASK: _IR.and_})
_binary(operator.or_, {INTS: _IR.or_, MASK: _IR.or_})
_binary(operator.xor, {INTS: _IR.xor})
_binary(operator.lshift, {INTS: _IR.shl})
_binary(operator.rshift, {INTS: _IR.lshr})  # This is a logical shift, which shifts in zeros.
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _binary(getattr(operator, _name), _comparisons(_symbol), MASK)
_binary(minimum, _picks("<"))
_binary(maximum, _picks(">"))


def _unary(argument: Any, result: Any, emit: Emit) -> Callable[[Any], Any]:
    def typer(_: Any, value: Any) -> Any:
        if isinstance(value, VectorType) != isinstance(argument, VectorType):
            return None
        return result(argument), lambda _, builder, __, values: emit(builder, values[0])

    return intrinsic(typer)  # type: ignore[no-any-return]


def _mask_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), I32)


def _reduction(name: str) -> Emit:
    return lambda builder, v: call(builder, f"llvm.vector.reduce.{name}.v{LANES}i32", I32, v)


def _float_sum(builder: Any, vector: Any) -> Any:
    for half in (8, 4, 2, 1):
        other = builder.shuffle_vector(vector, vector, lane_numbers(i ^ half for i in range(LANES)))
        vector = builder.fadd(vector, other)
    return builder.extract_element(vector, I32(0))


def _first_true(builder: Any, mask: Any) -> Any:
    return builder.cttz(_mask_bits(builder, mask), cgutils.false_bit)


floats = _unary(types.float32, FLOATS, broadcast)
"""``floats(x)`` returns a vector with the float32 ``x`` in every lane."""
ints = _unary(types.int32, INTS, broadcast)
"""``ints(n)`` returns a vector with the int32 ``n`` in every lane."""
counting_from = _unary(types.int32, INTS, lambda b, n: b.add(broadcast(b, n), LANE_NUMBERS))
"""``counting_from(n)`` returns the int32 lanes ``n``, ``n + 1`` and so on."""
bits_of = _unary(FLOATS, INTS, lambda builder, v: builder.bitcast(v, INTS.ir))
"""``bits_of(vector)`` returns the bit patterns of float32 lanes, as int32."""
from_bits = _unary(INTS, FLOATS, lambda builder, v: builder.bitcast(v, FLOATS.ir))
"""``from_bits(vector)`` returns the float32 lanes with these int32 bit patterns."""
to_float = _unary(INTS, FLOATS, lambda builder, v: builder.sitofp(v, FLOATS.ir))
"""``to_float(vector)`` converts int32 lanes to float32."""
to_int = _unary(FLOATS, INTS, lambda builder, v: builder.fptosi(v, INTS.ir))
"""``to_int(vector)`` truncates float32 lanes to int32. They must be within its range."""
absolute = _unary(FLOATS, FLOATS, lambda b, v: call(b, f"llvm.fabs.v{LANES}f32", FLOATS.ir, v))
"""``absolute(vector)`` returns the magnitudes of float32 lanes."""
largest_lane = _unary(INTS, types.int32, _reduction("smax"))
"""``largest_lane(vector)`` returns the largest of the int32 lanes."""
smallest_lane = _unary(INTS, types.int32, _reduction("smin"))
"""``smallest_lane(vector)`` returns the smallest of the int32 lanes."""
lane_sum = _unary(INTS, types.int32, _reduction("add"))
float_sum = _unary(FLOATS, types.float32, _float_sum)
"""``float_sum(vector)`` returns the sum of the float32 lanes."""
first_true = _unary(MASK, types.int32, _first_true)
"""``first_true(mask)`` returns the index of a comparison's first true lane, or 32 if none is."""


def shuffler(sources: Iterable[int]) -> Callable[[Vector], Vector]:
    """Return a function for kernels, whose result has lane ``sources[i]`` of a vector in lane i."""
    order = lane_numbers(sources)

    def typer(_: Any, vector: Any) -> Any:
        return vector(vector), lambda _, b, __, values: b.shuffle_vector(*values * 2, order)

    return intrinsic(typer)  # type: ignore[no-any-return]


@intrinsic  # type: ignore[untyped-decorator]
def select(_: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """``select(condition, chosen, other)`` takes ``chosen`` in true lanes, and else ``other``."""
    vector = _common(chosen, other)
    if vector is None:
        return None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_operand(context, builder, *p, vector) for p in pairs))

    return vector(condition, chosen, other), lower


@intrinsic  # type: ignore[untyped-decorator]
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``. It is fused only on some processors, so its last bit may vary."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS.ir, *values)

    return FLOATS(FLOATS, FLOATS, FLOATS), lower


@intrinsic  # type: ignore[untyped-decorator]
def lane(_: Any, vector: Any, index: Any) -> Any:
    """``lane(vector, index)`` returns one lane as a scalar."""
    return vector.lane(vector, types.int32), lambda _, b, __, values: b.extract_element(*values)


@intrinsic  # type: ignore[untyped-decorator]
def spill(_: Any, vector: Any) -> Any:
    """Store the lanes on the stack for a loop to index. ``lane`` would store them every time."""

    def lower(_: Any, builder: Any, __: Any, values: Any) -> Any:
        slot = cgutils.alloca_once_value(builder, values[0])
        return builder.bitcast(slot, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(FLOATS), lower


@intrinsic  # type: ignore[untyped-decorator]
def largest_lanes(_: Any, first: Any, second: Any) -> Any:
    """Return ``largest_lane`` of two vectors, for little more than the cost of one."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def larger(a: Any, b: Any, ours: Iterable[int], theirs: Iterable[int]) -> Any:
            a, b = (builder.shuffle_vector(a, b, lane_numbers(each)) for each in (ours, theirs))
            return builder.select(builder.icmp_signed(">", a, b), a, b)

        a, b = (larger(each, each, range(8), range(8, 16)) for each in values)
        both = larger(a, b, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15))
        both = larger(both, both, range(4), range(4, 8))
        both = larger(both, both, range(4), (2, 3, 2, 3))
        found = [builder.extract_element(both, I32(index)) for index in range(2)]
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(types.int32, 2)(INTS, INTS), lower
