"""Manages the kernel launches of one operation, and the arrays that they read and write."""

import math

from anyquant import Params
from anyquant.extend import Array, Shape, dtype_name, namespace
from anyquant_backends.kernels.cuda.geometry import ceil_div
from anyquant_backends.kernels.cuda.launcher import NOTED, Argument, Launcher
from anyquant_backends.kernels.cuda.records import THREADS, BlockParams
from anyquant_backends.kernels.cuda.variants import Variant

_ALIGNMENT = 16


class Call:
    """Allocates and launches on the device of ``like``.

    It keeps temporary copies alive until their kernels are queued. That is long enough, because
    the allocator gives freed memory only to later work on the same stream.
    """

    def __init__(self, launcher: Launcher, like: Array) -> None:
        self._launcher, self._like = launcher, like
        self._held: list[Array] = []

    def new(self, shape: Shape, dtype: str, fill: int | None = None) -> Array:
        return self._launcher.allocate(shape, dtype, self._like, fill)

    def flag(self) -> Array:
        """Return a boolean on the device that is true until a kernel clears it."""
        return self.new((), "bool", 1)

    def output(self, x: Array | None) -> int:
        """Return the address of an array that ``new`` made, or 0 for None."""
        return 0 if x is None else self._launcher.pointer(x)

    def address(self, x: Array | None, dtype: str | None = None, alignment: int = 1) -> int:
        """Return the address of the values of ``x`` in C order, or 0 for None."""
        if x is None:
            return 0
        if dtype is not None and dtype_name(x.dtype) != dtype:
            xp = namespace(x)
            x = xp.astype(x, getattr(xp, dtype))
        x = self._launcher.contiguous(x)
        pointer = self._launcher.pointer(x)
        if pointer % alignment:
            x = self._launcher.copy(x)
            pointer = self._launcher.pointer(x)
        self._held.append(x)
        return pointer

    def aligned(self, x: Array) -> int:
        """Return an address of ``x`` from which 16 bytes can be loaded at once."""
        return self.address(x, alignment=_ALIGNMENT)

    def values(self, x: Array) -> tuple[int, str]:
        """Return the address of ``x``, and the dtype that kernels read there."""
        dtype = dtype_name(x.dtype)
        if dtype != "float64":
            return self.aligned(x), dtype
        return self.aligned(self.converted(x, "from_float64", "float32")), "float32"

    def converted(self, x: Array, kernel: str, dtype: str) -> Array:
        out, count = self.new(tuple(x.shape), dtype), math.prod(x.shape)
        self.launch(Variant(kernel), count, self.address(x), count, self.output(out))
        return out

    def restored(self, values: Array, dtype: str) -> Array:
        """Return a kernel's result in the dtype that was asked for."""
        return self.converted(values, "to_float64", dtype) if dtype == "float64" else values

    def params(self, params: Params | None) -> BlockParams:
        parts = () if params is None else (params.scale, params.zero_point)
        return BlockParams(*(self.address(part, "float32") for part in parts))

    def launch(self, variant: Variant, threads: int, *arguments: Argument) -> None:
        if (noted := NOTED.get()) is not None:
            noted.add(variant)
        blocks = min(ceil_div(threads, THREADS), self._launcher.most_thread_blocks)
        self._launcher.launch(variant, blocks, arguments, self._like)
