"""Runs the CUDA kernels on Torch's allocator and current stream, launching them through CuPy."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from anyquant import AnyquantWarning
from anyquant.extend import Shape
from anyquant_backends.kernels.cuda.launcher import Argument, Launcher, launch_on
from anyquant_backends.kernels.cuda.operations import CudaKernels
from anyquant_backends.kernels.cuda.variants import Variant
from anyquant_backends.torch.internals import cuda_stream


@cache
def _has_cupy() -> bool:
    if torch.version.hip is not None or find_spec("cupy") is None:
        return False
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        message = (
            f"CuPy is installed but cannot be used ({error}). CUDA tensors will use the reference "
            "implementation, which gives the same results much more slowly."
        )
        warnings.warn(message, AnyquantWarning, stacklevel=2)
        return False
    return True


class TorchLauncher(Launcher):
    def serves(self, x: Tensor) -> bool:
        # A subclass, such as a tracer's fake tensor, may have no memory to point at.
        return type(x) in (Tensor, torch.nn.Parameter) and x.is_cuda and _has_cupy()

    def allocate(self, shape: Shape, dtype: str, like: Tensor, fill: int | None = None) -> Tensor:
        array = torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
        return array if fill is None else array.fill_(fill)

    def contiguous(self, x: Tensor) -> Tensor:
        return x.resolve_neg().contiguous()

    def copy(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def pointer(self, x: Tensor) -> int:
        return x.data_ptr()

    def launch(
        self, variant: Variant, thread_blocks: int, arguments: Sequence[Argument], like: Tensor
    ) -> None:
        device = like.get_device()
        launch_on(device, cuda_stream(device), variant, thread_blocks, arguments)


KERNELS = CudaKernels(TorchLauncher())
