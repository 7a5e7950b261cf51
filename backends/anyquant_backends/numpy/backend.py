"""The backend for NumPy arrays. It uses ml_dtypes for the dtypes that NumPy lacks."""

import sys
from typing import Any

import numpy as np

from anyquant import BackendError, DTypeError
from anyquant.dispatch.backend import HostBackend
from anyquant.errors import is_out_of_memory
from anyquant.extend import Array, Shape, backend_of
from anyquant_backends.numpy.namespace import NAMESPACE


class NumpyBackend(HostBackend):
    namespace = NAMESPACE

    def owns(self, x: Array) -> bool:
        return isinstance(x, np.ndarray | np.generic)

    def devices(self) -> list[str]:
        return ["cpu"]

    def prepare(self, x: np.ndarray) -> np.ndarray:
        if type(x) is not np.ndarray:
            if hasattr(x, "mask"):
                raise DTypeError("a masked array's mask would be ignored; pass x.filled(0)")
            x = np.asarray(x)
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))

    def dtype(self, name: str, like: Array = None) -> np.dtype:
        if hasattr(np, name):
            return np.dtype(name)
        import ml_dtypes  # It is imported late, because that can take most of a second.

        return np.dtype(getattr(ml_dtypes, name, name))

    def adopt(self, x: Array, device: Any = None) -> Array:
        if device is not None and str(device) != "cpu":
            raise BackendError(
                f"the numpy backend has only the device 'cpu', not {device!r}; "
                "name a backend that has it as well"
            )
        if self.owns(x):
            return x
        try:
            return np.asarray(backend_of(x).to_host(x))
        except (TypeError, ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise BackendError(f"cannot move a {type(x).__name__} to NumPy: {error}") from error

    def new_buffer(self, size: int) -> memoryview:
        return np.empty(size, np.uint8).data  # This is not cleared, and may get huge pages.

    def from_buffer(self, buffer: bytearray | memoryview, dtype: str, shape: Shape) -> np.ndarray:
        array = np.frombuffer(buffer, self.dtype(dtype)).reshape(shape)
        return array if sys.byteorder == "little" else array.byteswap()

    def to_buffer(self, x: np.ndarray) -> memoryview:
        flat = np.ascontiguousarray(self.prepare(x)).reshape(-1)
        return (flat if sys.byteorder == "little" else flat.byteswap()).view(np.uint8).data


BACKEND = NumpyBackend()
