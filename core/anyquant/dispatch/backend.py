"""What a backend knows about its array library: dtypes, devices and moving data."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat

from anyquant.common.arrays import Array, DType, Shape, device_of, is_chunked, is_lazy, namespace
from anyquant.errors import BackendError, DTypeError, is_out_of_memory
from anyquant.registry.entries import registry
from anyquant.scheme import Params


class Backend:
    """The defaults suit any Array API library, and are the ``reference`` backend."""

    def owns(self, x: Array) -> bool:
        """Whether ``x`` is an array of this library. The answer may depend only on its type."""
        return False

    def devices(self) -> list[str]:
        return []

    def prepare(self, x: Array) -> Array:
        """One of the library's arrays, in a form that its Array API functions treat plainly."""
        return x

    def working_on(self, x: Array) -> AbstractContextManager[Array]:
        """A context that gives ``x`` and makes its device current, if the library needs that."""
        return nullcontext(x)

    def dtype(self, name: str, like: Array) -> DType:
        xp = namespace(like)
        if is_chunked(like):  # its chunks are NumPy's, and may have any of their dtypes
            return registry().get("backends", "numpy").dtype(name, like)
        if not hasattr(xp, name):
            raise DTypeError(f"{xp.__name__} has no dtype {name}; pass dtype='float32'")
        return getattr(xp, name)

    def adopt(self, x: Array, device: Any = None) -> Array:
        """Any library's array as one of this library, without a copy where possible."""
        if device is None:
            return x
        try:
            return array_api_compat.to_device(x, device)
        except (ValueError, TypeError, RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise BackendError(f"cannot move the array to device {device!r}: {error}") from error

    # Takes over ``aq.fake_quantize`` for a library that has gradients or a tracer. It is given the
    # array, the params and the other arguments by name, and calls ``round_trip`` with them.
    fake_quantize: Callable[[Array, Params | None, dict[str, Any]], Array] | None = None

    def model_adapter(self, model: Any) -> Any:
        """A ``ModelAdapter``, if this is one of the library's models; otherwise None."""
        return None

    def to_host(self, x: Array) -> Array:
        """One of the library's arrays, as something that ``numpy.asarray`` reads."""
        default = device_of(namespace(x).asarray(0))
        return x if is_lazy(x) or device_of(x) == default else self.adopt(x, default)


class HostBackend(Backend, ABC):
    """The backend through which arrays enter and leave files."""

    @abstractmethod
    def from_buffer(self, buffer: bytearray, dtype: str, shape: Shape) -> Array:
        """Little-endian bytes in C order as an array, without a copy."""

    @abstractmethod
    def to_buffer(self, x: Array) -> memoryview:
        """The reverse, for an array of any strides and byte order."""


REFERENCE = Backend()
