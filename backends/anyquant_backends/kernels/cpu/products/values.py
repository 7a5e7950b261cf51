"""``Value``, whose operators write the LLVM instructions that compute them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir

from anyquant_backends.kernels.cpu.compiler import has_feature
from anyquant_backends.kernels.cpu.vectors import call, lane_numbers

LANES = 16 if has_feature("avx512bw") else 8
RUN = 4 * LANES  # The number of bytes in a vector.

BYTE, SHORT, WORD, INDEX = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(WORD, LANES)
SHORTS, BYTES = ir.VectorType(SHORT, 2 * LANES), ir.VectorType(BYTE, 4 * LANES)

Operand: TypeAlias = "Value | float | list[int] | list[float]"
_Operator: TypeAlias = Callable[["Value", Operand], "Value"]


def _arithmetic(on_integers: str, on_floats: str = "") -> _Operator:
    def emit(self: "Value", other: Operand) -> "Value":
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Value(self.builder, instruction(self.raw, self.like(other).raw))

    return emit


def _comparison(symbol: str) -> _Operator:
    def emit(self: "Value", other: Operand) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, compare(symbol, self.raw, self.like(other).raw))

    return emit


class Value:
    """A scalar or a vector in a kernel. Addresses are 64-bit integers.

    An operator's second operand takes the type of the first. ``//``, ``%`` and ``>>`` are unsigned.
    """

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    __add__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    signed_shift = _arithmetic("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")
    differs = _comparison("!=")

    @property
    def is_float(self) -> bool:
        return bool(getattr(self.raw.type, "element", self.raw.type) == FLOAT)

    def of(self, kind: Any, operand: Operand) -> "Value":
        """Return a constant, or a scalar repeated in every lane, as a value of type ``kind``."""
        is_vector = isinstance(kind, ir.VectorType)
        if not isinstance(operand, Value):
            spread = is_vector and not isinstance(operand, list)
            return self._new(ir.Constant(kind, [operand] * kind.count if spread else operand))
        if not is_vector or isinstance(operand.raw.type, ir.VectorType):
            return operand
        blank = ir.Constant(kind, ir.Undefined)
        first = self.builder.insert_element(blank, operand.convert(kind.element).raw, WORD(0))
        return self._new(first).shuffle([0] * kind.count)

    def like(self, operand: Operand) -> "Value":
        return self.of(self.raw.type, operand)

    def convert(self, kind: Any, signed: bool = True) -> "Value":
        """Return the same numbers in another type."""
        if kind == self.raw.type:
            return self
        old, new = (getattr(each, "element", each) for each in (self.raw.type, kind))
        if FLOAT in (old, new):
            instruction = "sitofp" if new == FLOAT else "fptosi"
        else:
            instruction = "trunc" if new.width < old.width else "sext" if signed else "zext"
        return self._new(getattr(self.builder, instruction)(self.raw, kind))

    def view(self, kind: Any) -> "Value":
        """Return the same bits as another type."""
        return self._new(self.builder.bitcast(self.raw, kind))

    def select(self, chosen: "Value", other: Operand) -> "Value":
        """Return ``chosen`` where this condition holds, and ``other`` elsewhere."""
        return self._new(self.builder.select(self.raw, chosen.raw, chosen.like(other).raw))

    def minimum(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def maximum(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def blocks_of(self, size: int) -> "Value":
        """Return how many blocks of ``size`` items hold this many items."""
        return (self + (size - 1)) // size

    def intrinsic(self, name: str, result: Any, *others: "Value") -> "Value":
        operands = (each.raw for each in (self, *others))
        return self._new(call(self.builder, f"llvm.{name}", result, *operands))

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        others = self.like(factor), self.like(addend)
        return self.intrinsic(f"fmuladd.v{LANES}f32", FLOATS, *others)

    def shuffle(self, lanes: Iterable[int]) -> "Value":
        return self._new(self.builder.shuffle_vector(self.raw, self.raw, lane_numbers(lanes)))

    def lane(self, index: "Value | int") -> "Value":
        return self._new(self.builder.extract_element(self.raw, self.of(WORD, index).raw))

    def gather(self, entry: Callable[["Value"], "Value"]) -> "Value":
        """Return a vector of ``entry(lane)`` for each lane, computed one at a time."""
        found = ir.Constant(FLOATS, ir.Undefined)
        for index in range(LANES):
            found = self.builder.insert_element(found, entry(self.lane(index)).raw, WORD(index))
        return self._new(found)

    def permute(self, indices: "Value") -> "Value":
        """Return the float lanes that the low bits of ``indices`` name."""
        if not has_feature("avx2"):
            return (indices & (LANES - 1)).gather(self.lane)
        name = "x86.avx512.permvar.sf.512" if LANES == 16 else "x86.avx2.permps"
        return self.intrinsic(name, FLOATS, indices)

    def nearest(self) -> "Value":
        """Round floats to the nearest integers, with ties to even."""
        kind = f"v{LANES}f32" if self.raw.type == FLOATS else "f32"
        return self.intrinsic(f"rint.{kind}", self.raw.type)

    def total(self) -> "Value":
        return self.reduce(Value.__add__)

    def reduce(self, combine: _Operator) -> "Value":
        """Combine all the lanes into one scalar."""
        vector, count = self, self.raw.type.count
        while count := count // 2:
            vector = combine(vector.shuffle(range(count)), vector.shuffle(range(count, 2 * count)))
        return vector.lane(0)

    def load(self, kind: Any) -> "Value":
        return self._new(self.builder.load(self.pointer(kind), align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.pointer(value.raw.type), align=1)

    def prefetch(self) -> None:
        """Start loading this address, which need not be valid, into the cache."""
        flags = WORD(0), WORD(3), WORD(1)  # It is read as data, and kept in every level.
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.pointer(BYTE), *flags)

    def pointer(self, kind: Any) -> Any:
        return self.builder.inttoptr(self.raw, kind.as_pointer())

    def _new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)
