"""The backend for Torch tensors, on any device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from anyquant import BackendError, DTypeError
from anyquant.errors import is_out_of_memory
from anyquant.extend import Array, Backend, backend_of, namespace
from anyquant_backends.numpy.backend import BACKEND as NUMPY
from anyquant_backends.torch import autograd, cpu
from anyquant_backends.torch.internals import is_transformed
from anyquant_backends.torch.views import from_numpy, to_numpy


def _from_gpu(x: Array) -> Tensor:
    """Return a view of another library's GPU array, or a copy if it has a negative stride.

    Torch aborts the process when it imports an array with a negative stride.
    """
    if any(stride < 0 for stride in getattr(x, "strides", ())):
        with backend_of(x).working_on(x):
            x = namespace(x).asarray(x, copy=True)
    return from_dlpack(x)


class TorchBackend(Backend):
    fake_quantize = staticmethod(autograd.fake_quantize)
    on_host_views = staticmethod(cpu.on_host_views)

    def owns(self, x: Array) -> bool:
        return isinstance(x, Tensor)

    def has_host_views(self, x: Tensor, *arguments: Any) -> bool:
        return cpu.has_memory(x) and not is_transformed()

    def devices(self) -> list[str]:
        kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        count = 0 if kind is None else torch.accelerator.device_count()
        return ["cpu", *(f"{kind}:{index}" for index in range(count)), "meta"]

    def prepare(self, x: Tensor) -> Tensor:
        if type(x).dequantize is not Tensor.dequantize:  # Such a subclass computes its values.
            x = x.dequantize()
        if x.layout != torch.strided or x.is_nested:
            raise DTypeError("only dense tensors can be quantized; call to_dense() first")
        if torch.jit.is_tracing() and x.is_floating_point():  # type: ignore[attr-defined, no-untyped-call]
            raise BackendError(
                "torch.jit.trace would record this call's result as a constant; only "
                "aq.fake_quantize and quantized layers can be traced"
            )
        return x.detach().resolve_neg() if x.requires_grad or x.is_neg() else x

    def adopt(self, x: Array, device: Any = None) -> Tensor:
        if isinstance(x, Tensor):
            tensor = x
        else:
            on_gpu = hasattr(x, "__cuda_array_interface__") and backend_of(x).devices()
            tensor = _from_gpu(x) if on_gpu else from_numpy(NUMPY.adopt(x))
        if device is None:
            return tensor
        try:
            return tensor.to(device)
        except (RuntimeError, AssertionError, ImportError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            raise BackendError(
                f"cannot move to device {device!r}: {reason}. "
                f"This build of Torch has {', '.join(self.devices())}"
            ) from error

    def to_host(self, x: Tensor) -> np.ndarray:
        return to_numpy(self.prepare(x).cpu())


BACKEND = TorchBackend()
