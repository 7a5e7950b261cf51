"""Gives Numba a type for 16 SIMD lanes of float32, int32 or bool, and ``Value``'s operators on it.

LLVM splits a vector to the processor's own width. Unlike auto-vectorized loops, explicit vectors
keep every temporary 32 bits wide and spare short blocks the loop overhead. A scalar operand is
broadcast to all lanes. No operation carries a fast-math flag.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from anyquant_backends.kernels.cpu.compiler import Function
from anyquant_backends.kernels.cpu.numba_internals import ANY_ARGUMENTS, declare
from anyquant_backends.kernels.cpu.values import BIT, FLOAT, WORD, Buffer, Value, Variable

LANES = 16
"""The number of values in a vector."""

Vector: TypeAlias = Any
"""``LANES`` lanes of float32, int32 or bool. It exists only inside kernels."""
Scalar: TypeAlias = Any  # A number in a kernel, which an operation receives as a ``Value``.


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


FLOATS, INTS = VectorType(types.float32, FLOAT), VectorType(types.int32, WORD)
MASK = VectorType(types.boolean, BIT)
LANE_NUMBERS = list(range(LANES))
_SCALARS = (types.Number, types.Boolean)

# In a signature, GIVEN takes an argument as it is. The arguments marked SAME share one vector type,
# and LANE is the type of its lanes.
GIVEN, SAME, LANE = "given", "same", "lane"


def operation(result: Any, *wanted: Any) -> Callable[[Function], Function]:
    """Let kernels call a function of ``Value``s, which writes its instructions at the call."""
    return lambda function: _declare(function, result, wanted)


def _declare(
    function: Function,
    result: Any,
    wanted: tuple[Any, ...],
    vectors: tuple[VectorType, ...] = (FLOATS, INTS, MASK),
    patterns: Iterable[tuple[Any, ...]] = ANY_ARGUMENTS,
) -> Function:
    def resolved(kinds: Any) -> list[Any]:
        """Return the types of the result and the arguments, or nothing if ``kinds`` do not fit."""
        pairs = list(zip(kinds, wanted, strict=False))
        shared = next((kind for kind, want in pairs if want is SAME and kind in vectors), None)
        names = {SAME: shared, LANE: shared and shared.lane}
        targets = [kind if want is GIVEN else names.get(want, want) for kind, want in pairs]
        if len(kinds) != len(wanted) or None in targets:
            return []
        fits = all(a == b or isinstance(a, _SCALARS) for a, b in zip(kinds, targets, strict=True))
        return [names.get(result, result), *targets] if fits else []

    def signature_for(kinds: Any) -> Any:
        return targets[0](*kinds) if (targets := resolved(kinds)) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = zip(values, signature.args, resolved(signature.args)[1:], strict=True)
        output = function(*(_operand(context, builder, *argument) for argument in arguments))
        if isinstance(output, tuple):
            return context.make_tuple(builder, result, [item.raw for item in output])
        return output and output.raw

    declare(function, signature_for, lower, patterns)
    return function


def _operand(context: Any, builder: Any, value: Any, kind: Any, target: Any) -> Value:
    if isinstance(kind, types.Array):
        data = context.make_array(kind)(context, builder, value).data
        return Buffer(builder, data, str(kind.dtype), context.get_data_type(kind.dtype))
    if isinstance(target, VectorType) and kind != target:
        scalar = Value(builder, context.cast(builder, value, kind, target.lane))
        return scalar.of(target.ir, scalar)
    return Value(builder, context.cast(builder, value, kind, target))


# The patterns leave Numba's own operators on scalars alone.
_PATTERNS = [(VectorType, other) for other in (VectorType, *_SCALARS)]
_PATTERNS += [(scalar, VectorType) for scalar in _SCALARS]
for _names, _result, _vectors in (
    ("add sub mul", SAME, (FLOATS, INTS)),
    ("truediv", SAME, (FLOATS,)),
    ("and_ or_", SAME, (INTS, MASK)),
    ("xor lshift rshift", SAME, (INTS,)),
    ("lt le gt ge eq ne", MASK, (FLOATS, INTS)),
):
    for _name in _names.split():
        _declare(getattr(operator, _name), _result, (SAME, SAME), _vectors, _PATTERNS)


@operation(SAME, SAME, SAME)
def minimum(a: Vector, b: Vector) -> Vector:
    """Return the smaller of ``a`` and ``b`` in each lane, or ``b`` if either is NaN."""
    return (a if isinstance(a, Value) else b.like(a)).minimum(b)


@operation(SAME, SAME, SAME)
def maximum(a: Vector, b: Vector) -> Vector:
    """Return the larger of ``a`` and ``b`` in each lane, or ``b`` if either is NaN."""
    return (a if isinstance(a, Value) else b.like(a)).maximum(b)


@operation(SAME, GIVEN, SAME, SAME)
def select(condition: Vector, chosen: Vector, other: Vector) -> Vector:
    """Return ``chosen`` in the lanes where ``condition`` is true, and ``other`` in the rest."""
    return condition.select(chosen, other)


@operation(FLOATS, FLOATS, FLOATS, FLOATS)
def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    """Return ``a * b + c``. It is fused only on some processors, so its last bit may vary."""
    return a.multiply_add(b, c)


@operation(FLOATS, FLOATS)
def floats(x: Scalar) -> Vector:
    """Return a vector with the float32 ``x`` in every lane."""
    return x


@operation(INTS, INTS)
def ints(n: Scalar) -> Vector:
    """Return a vector with the int32 ``n`` in every lane."""
    return n


@operation(INTS, INTS)
def counting_from(n: Scalar) -> Vector:
    """Return the int32 lanes ``n``, ``n + 1`` and so on."""
    return n + LANE_NUMBERS


@operation(INTS, FLOATS)
def bits_of(vector: Vector) -> Vector:
    """Return the bit patterns of float32 lanes, as int32."""
    return vector.view(INTS.ir)


@operation(FLOATS, INTS)
def from_bits(vector: Vector) -> Vector:
    """Return the float32 lanes with these int32 bit patterns."""
    return vector.view(FLOATS.ir)


@operation(FLOATS, INTS)
def to_float(vector: Vector) -> Vector:
    """Convert int32 lanes to float32."""
    return vector.convert(FLOATS.ir)


@operation(INTS, FLOATS)
def to_int(vector: Vector) -> Vector:
    """Truncate float32 lanes to int32. They must be within its range."""
    return vector.convert(INTS.ir)


@operation(FLOATS, FLOATS)
def absolute(vector: Vector) -> Vector:
    """Return the magnitudes of float32 lanes."""
    return vector.intrinsic(f"fabs.{vector.suffix}", FLOATS.ir)


@operation(LANE, SAME, types.int32)
def lane(vector: Vector, index: Scalar) -> Scalar:
    """Return one lane as a scalar."""
    return vector.lane(index)


@operation(types.int32, INTS)
def largest_lane(vector: Vector) -> Scalar:
    """Return the largest of the int32 lanes."""
    return vector.intrinsic(f"vector.reduce.smax.{vector.suffix}", WORD)


@operation(types.int32, INTS)
def smallest_lane(vector: Vector) -> Scalar:
    """Return the smallest of the int32 lanes."""
    return vector.intrinsic(f"vector.reduce.smin.{vector.suffix}", WORD)


@operation(types.int32, INTS)
def lane_sum(vector: Vector) -> Scalar:
    return vector.intrinsic(f"vector.reduce.add.{vector.suffix}", WORD)


@operation(types.float32, FLOATS)
def float_sum(vector: Vector) -> Scalar:
    """Return the sum of the float32 lanes."""
    return vector.total()


@operation(types.int32, MASK)
def first_true(mask: Vector) -> Scalar:
    """Return the index of a comparison's first true lane, or 32 if none is."""
    bits = mask.view(ir.IntType(LANES)).convert(WORD, signed=False)
    return bits.intrinsic("cttz.i32", WORD, bits.of(BIT, 0))


def shuffler(sources: Iterable[int]) -> Callable[[Vector], Vector]:
    """Return a function for kernels, whose result has lane ``sources[i]`` of a vector in lane i."""
    order = list(sources)
    return operation(SAME, SAME)(lambda vector: vector.shuffle(order))


@operation(types.CPointer(types.float32), FLOATS)
def spill(vector: Vector) -> Any:
    """Store the lanes on the stack for a loop to index. ``lane`` would store them every time."""
    return Variable(vector).address.view(FLOAT.as_pointer())


@operation(types.UniTuple(types.int32, 2), INTS, INTS)
def largest_lanes(first: Vector, second: Vector) -> tuple[Scalar, Scalar]:
    """Return ``largest_lane`` of two vectors, for little more than the cost of one."""

    def larger(a: Vector, b: Vector, ours: Iterable[int], theirs: Iterable[int]) -> Vector:
        return a.shuffle(ours, b).maximum(a.shuffle(theirs, b))

    a, b = (larger(vector, vector, range(8), range(8, 16)) for vector in (first, second))
    both = larger(a, b, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15))
    both = larger(both, both, range(4), range(4, 8))
    both = larger(both, both, range(4), (2, 3, 2, 3))
    return both.lane(0), both.lane(1)
