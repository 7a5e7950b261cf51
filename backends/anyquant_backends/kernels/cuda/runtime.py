"""What the kernels need from an array library: memory, addresses and a stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from anyquant.extend import Array, Shape
from anyquant_backends.kernels.cuda.compiling import image_of
from anyquant_backends.kernels.cuda.records import THREADS
from anyquant_backends.kernels.cuda.variants import Variant


class Runtime(ABC):
    # Enough to fill any device many times over. Kernels loop over whatever is left.
    most_thread_blocks = 8192

    @abstractmethod
    def serves(self, x: Array) -> bool:
        """Whether kernels can be launched on ``x``."""

    @abstractmethod
    def allocate(self, shape: Shape, dtype: str, like: Array, fill: int | None = None) -> Array:
        """A new array on the device of ``like``. ``fill`` is 0, or 1 for booleans."""

    @abstractmethod
    def contiguous(self, x: Array) -> Array:
        """``x`` in C order; itself if it is already."""

    @abstractmethod
    def copy(self, x: Array) -> Array:
        """A C-ordered array in newly allocated memory."""

    @abstractmethod
    def pointer(self, x: Array) -> int: ...

    @abstractmethod
    def launch(
        self, variant: Variant, thread_blocks: int, arguments: Sequence[bytes], like: Array
    ) -> None:
        """Queue a kernel on the device of ``like``, on the library's current stream there."""


class _Stream(NamedTuple):
    """All that CuPy's launcher reads of a stream, whichever library made it."""

    ptr: int


def launch_on(
    device: int, stream: int, variant: Variant, thread_blocks: int, arguments: Sequence[bytes]
) -> None:
    """Launch through CuPy, on ``device``, which must be the current one."""
    function = _function(variant, device)
    function((thread_blocks,), (THREADS,), by_value(arguments), stream=_Stream(stream))


def by_value(arguments: Sequence[bytes]) -> tuple[Any, ...]:
    """CuPy passes a NumPy array of one record to a kernel as that record's bytes."""
    return tuple(np.frombuffer(argument, _record_dtype(len(argument))) for argument in arguments)


@cache
def _record_dtype(size: int) -> np.dtype[Any]:
    return np.dtype([("bytes", np.uint8, (size,))])


@cache
def _function(variant: Variant, device: int) -> Any:
    import cupy

    module = cupy.cuda.Module()
    module.load(image_of(variant, int(cupy.cuda.Device(device).compute_capability)))
    return module.get_function(variant.kernel)
