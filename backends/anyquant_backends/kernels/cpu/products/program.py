"""Writes one kernel, and compiles it to a function that any number of threads run together."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from anyquant_backends.kernels.cpu.numba_internals import compile_module
from anyquant_backends.kernels.cpu.products.teams import CACHE_LINE, Header, Kernel
from anyquant_backends.kernels.cpu.values import BIT, BYTE, INDEX, Operand, Value, Variable

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_numbers = itertools.count()


class Scratch(NamedTuple):
    """Equally long rows of one thread's scratch memory. Indexing gives a row's address."""

    start: Value
    stride: Value

    def at(self, row: Value | int = 0) -> Value:
        return self.start + self.stride * row


class Program:
    """A kernel that is being written. It first reserves its scratch memory, then calls ``start``.

    The Python code of a loop runs once, and writes the loop's body.
    """

    def __init__(self) -> None:
        self._name = f"anyquant_product_{next(_numbers)}"
        self._module = ir.Module(self._name)
        function = ir.Function(self._module, ir.FunctionType(INDEX, [INDEX]), self._name)
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._block = Value(self._builder, function.args[0])
        self._tables: dict[bytes, Any] = {}
        self._base = self._end = self._take("scratch", self._field("scratch_size").load(INDEX))
        self.arguments = (
            (self._block + 8 * place).load(INDEX) for place in itertools.count(len(Header._fields))
        )

    def constant(self, kind: Any, operand: Operand) -> Value:
        return self._block.of(kind, operand)

    def table(self, content: bytes) -> Value:
        """Return the address of constant data."""
        if (variable := self._tables.get(content)) is None:
            data = ir.Constant(ir.ArrayType(BYTE, len(content)), bytearray(content))
            variable = ir.GlobalVariable(self._module, data.type, f"table_{next(_numbers)}")
            variable.linkage, variable.global_constant = "internal", True
            variable.initializer, self._tables[content] = data, variable
        return Value(self._builder, self._builder.ptrtoint(variable, INDEX))

    def scratch(self, size: Value | int, rows: Value | int = 1) -> Scratch:
        # An odd number of cache lines keeps the rows from competing for the same sets of the cache.
        stride = (self.constant(INDEX, size).blocks_of(CACHE_LINE) | 1) * CACHE_LINE
        start, self._end = self._end, self._end + stride * rows
        return Scratch(start, stride)

    def start(self) -> None:
        with self.when(self._base == 0):
            self._builder.ret(self._end.raw)

    def thread_number(self) -> Value:
        """Return a number below the number of threads, which no other thread gets."""
        return self._take("numbered", self.constant(INDEX, 1))

    def fail(self) -> None:
        self._field("failed").store(self.constant(INDEX, 1))
        self._builder.ret(INDEX(0))

    def tiles(self, height: int) -> Iterator[tuple[Value, Value]]:
        """Loop over this thread's share of the rows. Yield each tile's first row, and the end."""
        stop, chunk = (self._field(name).load(INDEX) for name in ("stop", "chunk"))
        first = Variable(self._take("next_row", chunk))
        with self.repeat(lambda: first.value < stop):
            end = (first.value + chunk).minimum(stop)
            for row in self.range(first.value, end, height):
                yield row, end
            first.value = self._take("next_row", chunk)

    def range(
        self, start: Value | int, stop: Value | int, step: Value | int = 1
    ) -> Iterator[Value]:
        index = Variable(self.constant(INDEX, start))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        builder = self._builder
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().raw, body, after)
        builder.position_at_end(body)
        yield
        # Unrolling or vectorizing these loops again would only make compiling slower.
        hints = ("llvm.loop.disable_nonforced",), ("llvm.loop.unroll.disable",)
        builder.branch(test).set_metadata("llvm.loop", self._loop_identity(hints))
        builder.position_at_end(after)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.raw):
            yield

    def copy(self, target: Value, source: Value, size: Value) -> None:
        operands = [target.pointer(BYTE), source.pointer(BYTE), size.raw]
        memcpy = self._module.declare_intrinsic("llvm.memcpy", [raw.type for raw in operands])
        self._builder.call(memcpy, [*operands, BIT(0)])

    def compile(self) -> Kernel:
        self._builder.ret(INDEX(0))
        address, library = compile_module(self._module, self._name)
        return Kernel(address, _SIGNATURE(address), library)

    def _field(self, name: str) -> Value:
        return self._block + 8 * Header._fields.index(name)

    def _take(self, name: str, amount: Value) -> Value:
        """Add to a field of the header atomically, and return what it held before."""
        pointer = self._field(name).pointer(INDEX)
        return Value(
            self._builder, self._builder.atomic_rmw("add", pointer, amount.raw, "monotonic")
        )

    def _loop_identity(self, hints: Any) -> Any:
        """Return the metadata of a loop, which LLVM requires to refer to itself."""
        node = self._module.add_metadata([f"loop {next(_numbers)}"])
        node.operands = (node, *(self._module.add_metadata(list(hint)) for hint in hints))
        return node
