"""The backend for MLX arrays: their namespace, and moving data to and from them."""

from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

import anyquant as aq
from anyquant.extend import Array, Backend, backend_of
from anyquant_mlx import array_api


class MlxBackend(Backend):
    namespace = array_api

    def owns(self, x: Array) -> bool:
        return isinstance(x, mx.array)

    def devices(self) -> list[str]:
        return ["cpu", "gpu"] if mx.is_available(mx.gpu) else ["cpu"]

    def adopt(self, x: Array, device: Any = None) -> mx.array:
        # MLX's devices share their memory, so no array ever has to move between them.
        if device is not None and device not in self.devices():
            raise aq.BackendError(f"MLX has {', '.join(self.devices())}, and no {device!r}")
        if self.owns(x):
            return x
        host = np.array(backend_of(x).to_host(x), order="C")  # MLX refuses negative strides.
        if host.dtype == ml_dtypes.bfloat16:
            return mx.array(host.view(np.uint16)).view(mx.bfloat16)
        name = "bool_" if host.dtype == bool else host.dtype.name
        return mx.array(host, self.dtype(name, mx.array(0)))

    def to_host(self, x: mx.array) -> np.ndarray:
        if x.dtype == mx.bfloat16:  # Python's buffer protocol has no code for it.
            return np.array(x.view(mx.uint16)).view(ml_dtypes.bfloat16)
        return np.array(x)


BACKEND = MlxBackend()
