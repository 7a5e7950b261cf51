"""The base classes of backends, which handle an array library's dtypes, devices and transfers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import array_api_compat

from anyquant.common.arrays import (
    Array,
    DType,
    Shape,
    device_of,
    dtype_name,
    is_chunked,
    is_lazy,
    namespace,
)
from anyquant.dispatch.diagnosis import Diagnosis
from anyquant.errors import BackendError, DTypeError, OptionError, is_out_of_memory
from anyquant.registry.entries import registry
from anyquant.scheme import Params


class Backend:
    """Adapts one array library. A plugin overrides the methods that its library needs.

    The defaults work for any Array API library, and are the ``"reference"`` backend.
    """

    namespace: Any = None
    """An Array API namespace for this library's arrays, to use instead of the library's own."""

    def owns(self, x: Array) -> bool:
        """Return whether ``x`` is an array of this library, judging only by its type."""
        return False

    def devices(self) -> list[str]:
        """Return the names of the available devices, for display."""
        return []

    def prepare(self, x: Array) -> Array:
        """Return one of this library's arrays in a form that its Array API functions accept."""
        return x

    def working_on(self, x: Array) -> AbstractContextManager[Array]:
        """Return a context that yields ``x`` and, if necessary, makes its device current."""
        return nullcontext(x)

    def has_host_views(self, x: Array, *arguments: Any) -> bool:
        """Return whether NumPy can view ``x`` and the arrays in ``arguments``, without a copy."""
        return False

    def on_host_views(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function on those views, and return its results as this library's arrays."""
        return function(*arguments)

    def dtype(self, name: str, like: Array) -> DType:
        """Return the dtype called ``name`` in the library of ``like``, or raise ``DTypeError``."""
        xp = namespace(like)
        if is_chunked(like):  # Dask's chunks are NumPy arrays, so NumPy's dtypes apply.
            return registry().get("backends", "numpy").dtype(name, like)
        if not hasattr(xp, name):
            raise DTypeError(f"{xp.__name__} has no dtype {name}; pass dtype='float32'")
        return getattr(xp, name)

    def reinterpret(self, x: Array, dtype: DType) -> Array:
        """View the bits of ``x`` as another dtype of the same width."""
        return x.view(dtype)

    def adopt(self, x: Array, device: Any = None) -> Array:
        """Convert any library's array to this library and ``device``, copying only if needed."""
        if device is None:
            return x
        try:
            return array_api_compat.to_device(x, device)
        except (ValueError, TypeError, RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise BackendError(f"cannot move the array to device {device!r}: {error}") from error

    fake_quantize: Callable[[Array, Params | None, dict[str, Any]], Array] | None = None
    """Replaces ``aq.fake_quantize`` for a library that has gradients or a tracing compiler.

    It receives the array, the params and a dict of the other arguments, and should pass all three
    to ``anyquant.extend.round_trip``.
    """

    def noise_keys(
        self, seed: Array, derive: Callable[[int], tuple[int, int]]
    ) -> tuple[Array, Array]:
        """Return the two keys of stochastic rounding, for a seed that is an array of this library.

        ``derive`` gives the keys of an integer. Override this if seeds can be traced.
        """
        if seed.ndim or "int" not in dtype_name(seed.dtype):
            raise OptionError(f"seed must be an integer, not {seed!r}")
        return derive(int(seed))

    def when_computed(self, x: Array, check: Callable[[Array], None]) -> None:
        """Call ``check`` on the values of a traced array, once they are known."""

    def to_host(self, x: Array) -> Array:
        """Convert one of this library's arrays to something that ``numpy.asarray`` can read."""
        default = device_of(namespace(x).asarray(0))
        return x if is_lazy(x) or device_of(x) == default else self.adopt(x, default)


class HostBackend(Backend, ABC):
    """The backend that converts between arrays and the bytes of files."""

    def new_buffer(self, size: int) -> memoryview:
        """Return bytes to read a file into."""
        return memoryview(bytearray(size))

    @abstractmethod
    def from_buffer(self, buffer: bytearray | memoryview, dtype: str, shape: Shape) -> Array:
        """View little-endian bytes in C order as an array, without a copy."""

    @abstractmethod
    def to_buffer(self, x: Array) -> memoryview:
        """Return the little-endian bytes, in C order, of an array of any memory layout."""


class _Reference(Backend):
    def working_on(self, x: Array) -> AbstractContextManager[Array]:
        return Diagnosis(x)


REFERENCE: Backend = _Reference()
