"""What the kernels need from an array library: memory, addresses and a stream."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import Structure, sizeof
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from anyquant.extend import Array, Shape
from anyquant_backends.kernels.cuda.compiler import image_of
from anyquant_backends.kernels.cuda.records import THREADS
from anyquant_backends.kernels.cuda.variants import Variant

# An integer or an address is passed in 64 bits, and a record by value.
Argument = int | Structure
NOTED: ContextVar[set[Variant] | None] = ContextVar("anyquant_variants", default=None)
_used_devices: set[int] = set()


class Launcher(ABC):
    # This is enough to fill any device many times over. Kernels loop over whatever is left.
    most_thread_blocks = 8192

    @abstractmethod
    def serves(self, x: Array) -> bool:
        """Return whether kernels can be launched on ``x``."""

    @abstractmethod
    def device(self, x: Array) -> Hashable: ...

    @abstractmethod
    def is_capturing(self, x: Array) -> bool:
        """Return whether work on ``x`` is being recorded in a CUDA graph."""

    @abstractmethod
    def allocate(self, shape: Shape, dtype: str, like: Array, fill: int | None = None) -> Array:
        """Return a new array on the device of ``like``. ``fill`` is 0, or 1 for booleans."""

    @abstractmethod
    def contiguous(self, x: Array) -> Array:
        """Return ``x`` in C order, copied only if it is not already."""

    @abstractmethod
    def copy(self, x: Array) -> Array:
        """Return a C-ordered copy of ``x`` in newly allocated memory."""

    @abstractmethod
    def pointer(self, x: Array) -> int: ...

    @abstractmethod
    def launch(
        self, variant: Variant, thread_blocks: int, arguments: Sequence[Argument], like: Array
    ) -> None:
        """Queue a kernel on the device of ``like``, on the library's current stream there."""


@contextmanager
def noting_variants() -> Iterator[set[Variant]]:
    """Yield a set that collects the variants which this thread launches."""
    variants: set[Variant] = set()
    token = NOTED.set(variants)
    try:
        yield variants
    finally:
        NOTED.reset(token)


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Make a device current, and then go back to the previous one if that is in use.

    Selecting a device makes a context there, which takes hundreds of megabytes. A new thread starts
    on GPU 0, so leaving CuPy's own ``Device`` block would make a context on GPU 0.
    """
    from cupy import cuda

    previous = cuda.runtime.getDevice()
    returns = previous != device and (previous in _used_devices or cuda.driver.ctxGetCurrent())
    cuda.runtime.setDevice(device)
    _used_devices.add(device)
    try:
        yield
    finally:
        if returns:
            cuda.runtime.setDevice(previous)


class _Stream(NamedTuple):
    """A stream of any library. CuPy's launcher reads only this attribute."""

    ptr: int


def launch_on(
    device: int, stream: int, variant: Variant, thread_blocks: int, arguments: Sequence[Argument]
) -> None:
    """Launch a kernel through CuPy, on a stream of ``device``."""
    passed = tuple([item if type(item) is int else _by_value(item) for item in arguments])
    with on_device(device):
        _function(variant, device)((thread_blocks,), (THREADS,), passed, stream=_Stream(stream))


def _by_value(record: Any) -> np.ndarray:
    """Wrap a record as one structured NumPy item, which CuPy passes to a kernel by value."""
    return np.frombuffer(record, _record_dtype(sizeof(record)))


@cache
def _record_dtype(size: int) -> np.dtype[Any]:
    return np.dtype([("bytes", np.uint8, (size,))])


@cache
def _function(variant: Variant, device: int) -> Any:
    import cupy

    module = cupy.cuda.Module()
    module.load(image_of(variant, int(cupy.cuda.Device(device).compute_capability)))
    return module.get_function(variant.kernel)
