"""The backend for CuPy arrays: their dtypes and devices, and moving data to and from them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np

from anyquant import BackendError, DTypeError
from anyquant.errors import is_out_of_memory
from anyquant.extend import Array, Backend, backend_of, dtype_name
from anyquant_backends.cupy.library import DEVICE_COUNT, cupy
from anyquant_backends.kernels.cuda.launcher import on_device

_DLPACK_CUDA = (2, 13)  # DLPack's device types for CUDA memory and CUDA managed memory.


class CupyBackend(Backend):
    def owns(self, x: Array) -> bool:
        return isinstance(x, cupy.ndarray)

    def devices(self) -> list[str]:
        return [f"cuda:{index}" for index in range(DEVICE_COUNT)]

    @contextmanager
    def working_on(self, x: Array) -> Iterator[Array]:
        """Make the device of ``x`` current, because CuPy allocates and computes on that one."""
        with on_device(x.device.id):
            yield x

    def dtype(self, name: str, like: Array = None) -> np.dtype:
        if name == "bfloat16" and int(cupy.__version__.partition(".")[0]) < 14:
            raise DTypeError(
                f"CuPy {cupy.__version__} has no bfloat16; upgrade to CuPy 14, or use float32"
            )
        return np.dtype(getattr(ml_dtypes, name, name))

    def adopt(self, x: Array, device: Any = None) -> Array:
        index = None if device is None else self._index(device)
        if self.owns(x) and index in (None, x.device.id):
            return x
        owner = backend_of(x)
        if dtype_name(x.dtype) == "bfloat16":
            self.dtype("bfloat16")  # This raises if this version of CuPy has no bfloat16.
        try:
            if not self.owns(x):
                x = self._imported(owner.prepare(x), owner)
            if index is None and self.owns(x):
                return x
            with on_device(self._index("cuda") if index is None else index):
                return cupy.asarray(x)
        except (BufferError, TypeError, ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise BackendError(f"cannot move a {type(x).__name__} to CuPy: {error}") from error

    def to_host(self, x: Array) -> np.ndarray:
        with on_device(x.device.id):
            host: np.ndarray = x.get()
        return host

    def _imported(self, x: Array, owner: Backend) -> Array:
        """Return a CuPy view of another library's GPU array, or a NumPy array for host data."""
        if getattr(x, "requires_grad", False):
            x = x.detach()
        kind, index = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (None, 0)
        if kind not in _DLPACK_CUDA:
            return np.asarray(owner.to_host(x))
        with on_device(index):  # DLPack makes this device's current stream wait for ``x``.
            return cupy.from_dlpack(x)

    def _index(self, device: Any) -> int:
        if isinstance(device, cupy.cuda.Device):
            device = device.id
        if str(device) == "cuda":
            return int(cupy.cuda.runtime.getDevice())
        match = re.fullmatch(r"(?:cuda:)?([0-9]+)", str(device))
        if match is None or int(match[1]) >= DEVICE_COUNT:
            known = ", ".join(self.devices())
            raise BackendError(f"the cupy backend has no device {device!r}; it has {known}")
        return int(match[1])


BACKEND = CupyBackend()
