"""``Value``, whose operators write the LLVM instructions that compute them.

Every CPU kernel is written in these terms. ``vectors`` offers them to the functions that Numba
compiles, and the products run on them directly.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from anyquant_backends.kernels.cpu.numba_internals import has_feature

BIT, BYTE, SHORT, WORD, INDEX = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT = ir.FloatType()
_ARM_BYTES = ir.VectorType(BYTE, 16)

Operand: TypeAlias = "Value | float | list[int] | list[float]"
_Operator: TypeAlias = Callable[["Value", Operand], "Value"]


def _arithmetic(on_integers: str, on_floats: str = "") -> _Operator:
    def emit(self: "Value", other: Operand) -> "Value":
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Value(self.builder, instruction(self.raw, self.like(other).raw))

    return emit


def _comparison(symbol: str) -> _Operator:
    def emit(self: "Value", other: Operand) -> "Value":
        on_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        compare = on_floats if self.is_float else self.builder.icmp_signed
        return Value(self.builder, compare(symbol, self.raw, self.like(other).raw))

    return emit


class Value:
    """A scalar or a vector in a kernel. An address is a pointer or a 64-bit integer.

    An operator's second operand takes the type of the first. ``//``, ``%`` and ``>>`` are unsigned.
    """

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw

    __array_ufunc__ = None  # A NumPy scalar on the left then defers to this class.
    __add__ = __radd__ = _arithmetic("add", "fadd")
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
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    @property
    def is_float(self) -> bool:
        return bool(_lane_type(self.raw.type) == FLOAT)

    @property
    def suffix(self) -> str:
        """The type as the names of LLVM's intrinsics spell it."""
        lane = "f32" if self.is_float else str(_lane_type(self.raw.type))
        return f"v{self.raw.type.count}{lane}" if isinstance(self.raw.type, ir.VectorType) else lane

    def of(self, kind: Any, operand: Operand) -> "Value":
        """Return a constant, or a scalar repeated in every lane, as a value of type ``kind``."""
        is_vector = isinstance(kind, ir.VectorType)
        if not isinstance(operand, Value):
            operand = operand.item() if isinstance(operand, np.generic) else operand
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
        old, new = _lane_type(self.raw.type), _lane_type(kind)
        if isinstance(old, ir.IntType) and isinstance(new, ir.IntType):
            instruction = "trunc" if new.width < old.width else "sext" if signed else "zext"
        elif isinstance(old, ir.IntType) or isinstance(new, ir.IntType):
            instruction = "sitofp" if new == FLOAT else "fptosi"
        else:
            instruction = "fpext" if new == FLOAT else "fptrunc"
        return self._new(getattr(self.builder, instruction)(self.raw, kind))

    def view(self, kind: Any) -> "Value":
        """Return the same bits as another type."""
        return self._new(self.builder.bitcast(self.raw, kind))

    def to_bfloat16(self) -> "Value":
        """Round float32 lanes to nearest even. The kernels' NaNs have no low bits to carry."""
        count = self.raw.type.count
        bits = self.view(ir.VectorType(WORD, count))
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).convert(ir.VectorType(SHORT, count))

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
        module, operands = self.builder.module, [value.raw for value in (self, *others)]
        if (function := module.globals.get(f"llvm.{name}")) is None:
            kind = ir.FunctionType(result, [operand.type for operand in operands])
            function = ir.Function(module, kind, f"llvm.{name}")
        return self._new(self.builder.call(function, operands))

    def multiply_add(self, factor: Operand, addend: Operand) -> "Value":
        others = self.like(factor), self.like(addend)
        return self.intrinsic(f"fmuladd.{self.suffix}", self.raw.type, *others)

    def shuffle(self, lanes: Iterable[int], other: "Value | None" = None) -> "Value":
        """Return the lanes with these numbers. Those of ``other`` follow this vector's own."""
        numbers = list(lanes)
        order = ir.Constant(ir.VectorType(WORD, len(numbers)), numbers)
        return self._new(self.builder.shuffle_vector(self.raw, (other or self).raw, order))

    def lane(self, index: "Value | int") -> "Value":
        return self._new(self.builder.extract_element(self.raw, self.of(WORD, index).raw))

    def gather(self, entry: Callable[["Value"], "Value"]) -> "Value":
        """Return a vector of ``entry(lane)`` for each lane, computed one at a time."""
        lanes = ir.Constant(ir.VectorType(FLOAT, self.raw.type.count), ir.Undefined)
        for index in range(self.raw.type.count):
            lanes = self.builder.insert_element(lanes, entry(self.lane(index)).raw, WORD(index))
        return self._new(lanes)

    def permute(self, indices: "Value") -> "Value":
        """Return the float lanes that the low bits of ``indices`` name. They fill one register.

        On Arm they fill two, as its registers are half as wide.
        """
        count: int = self.raw.type.count
        if has_feature("neon"):
            places = (indices & (count - 1)) * 0x04040404 + 0x03020100
            return self.look_up(places).view(self.raw.type)
        if not has_feature("avx2"):
            return (indices & (count - 1)).gather(self.lane)
        name = "x86.avx512.permvar.sf.512" if count == 16 else "x86.avx2.permps"
        return self.intrinsic(name, self.raw.type, indices)

    def look_up(self, places: "Value") -> "Value":
        """Return the bytes of this table that the bytes of ``places`` name. It needs Arm."""
        table = self.arm_registers()
        name = f"aarch64.neon.tbl{len(table)}.v16i8"
        found = (
            table[0].intrinsic(name, _ARM_BYTES, *table[1:], part)
            for part in places.arm_registers()
        )
        return joined(found)

    def arm_registers(self) -> list["Value"]:
        """Split this vector into vectors of 16 bytes."""
        lane = self.raw.type.element
        size = self.raw.type.count * (32 if lane == FLOAT else lane.width) // 8
        whole = self.view(ir.VectorType(BYTE, size))
        return [whole.shuffle(range(start, start + 16)) for start in range(0, size, 16)]

    def nearest(self) -> "Value":
        """Round floats to the nearest integers, with ties to even."""
        return self.intrinsic(f"rint.{self.suffix}", self.raw.type)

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
        flags = (self.of(WORD, flag) for flag in (0, 3, 1))  # Read it as data, into every level.
        self._new(self.pointer(BYTE)).intrinsic("prefetch.p0", ir.VoidType(), *flags)

    def pointer(self, kind: Any) -> Any:
        cast = self.builder.inttoptr if self.raw.type == INDEX else self.builder.bitcast
        return cast(self.raw, kind.as_pointer())

    def _new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)


class Buffer(Value):
    """The data of an array, with the name of its dtype and the LLVM type of one element."""

    def __init__(self, builder: Any, raw: Any, dtype: str, element: Any) -> None:
        super().__init__(builder, raw)
        self.dtype, self.element = dtype, element

    def at(self, index: Value) -> Value:
        return self._new(self.builder.gep(self.raw, [index.raw]))


class Variable:
    """A value that a loop or a branch changes."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self.address = Value(self._builder, self._builder.alloca(initial.raw.type))
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self.address.raw))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.raw, self.address.raw)


def joined(halves: Iterable[Value]) -> Value:
    """Return the lanes of two vectors as one."""
    low, high = halves
    return low.shuffle(range(2 * low.raw.type.count), high)


def _lane_type(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind
