"""Runs the CUDA kernels on Torch's allocator and current stream, launching them through CuPy."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from anyquant import AnyquantWarning
from anyquant.extend import Shape
from anyquant_backends.kernels.cuda.checked import CheckedKernels
from anyquant_backends.kernels.cuda.launcher import Argument, Launcher, launch_on
from anyquant_backends.kernels.cuda.variants import Variant
from anyquant_backends.torch.internals import cuda_stream


@cache
def capability(device: torch.device) -> int:
    """Return the compute capability of an NVIDIA GPU, such as 90, or 0 for any other device."""
    if device.type != "cuda" or torch.version.hip is not None:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def _has_cupy() -> bool:
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        problem = f"cannot be used ({error})" if find_spec("cupy") else "is not installed"
        message = (
            f"CuPy {problem}, so CUDA tensors use the reference, which gives the same results "
            'much more slowly. The extra "anyquant[cupy]" brings the fast kernels.'
        )
        warnings.warn(message, AnyquantWarning, stacklevel=2)
        return False
    return True


class TorchLauncher(Launcher):
    def serves(self, x: Tensor) -> bool:
        # A subclass, such as a tracer's fake tensor, may have no memory to point at.
        is_plain = type(x) in (Tensor, torch.nn.Parameter)
        return is_plain and not x.is_cpu and capability(x.device) > 0 and _has_cupy()

    def device(self, x: Tensor) -> torch.device:
        return x.device

    def is_capturing(self, x: Tensor) -> bool:
        return x.is_cuda and torch.cuda.is_current_stream_capturing()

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


KERNELS = CheckedKernels(TorchLauncher())
