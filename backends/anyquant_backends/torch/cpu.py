"""Runs the kernels for NumPy arrays on Torch's CPU tensors, without copying them."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import distributed
from torch.utils import dlpack

from anyquant import Params, Scheme
from anyquant.dispatch.lookup import kernels_for
from anyquant.dispatch.threads import use_threads
from anyquant.extend import Kernels, accelerated
from anyquant_backends.kernels.products.teams import OpenMPTeam, Team
from anyquant_backends.torch.views import from_numpy, numpy_dtype, to_numpy

ANY_ARRAY = np.empty(0, np.float32)


class TorchCpuKernels(Kernels):
    def accepts(self, x: torch.Tensor, scheme: Scheme) -> bool:
        return _has_memory(x) and type(kernels_for(ANY_ARRAY, scheme)) is not Kernels

    def serving(self, x: torch.Tensor, scheme: Scheme) -> Any:
        return _through_numpy(kernels_for(ANY_ARRAY, scheme))

    def custom(self, operation: str, x: torch.Tensor, *arguments: Any) -> Any:
        if operation == "multiply":
            arguments = (*arguments, team())
        return _call(accelerated, operation, x, *arguments) if _has_memory(x) else None


@cache
def team() -> Team:
    """Return Torch's own threads or, in a build whose OpenMP cannot be reached, as many of ours."""
    library = ctypes.CDLL(torch._C.__file__)
    if torch.backends.openmp.is_available() and hasattr(library, "GOMP_parallel"):  # type: ignore[no-untyped-call]
        return OpenMPTeam(torch.get_num_threads, library)
    return Team(torch.get_num_threads)


def _has_memory(x: torch.Tensor) -> bool:
    """Return whether NumPy can view ``x``. A subclass, like a fake tensor, may have no memory."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    with use_threads(torch.get_num_threads()):
        return _convert(function(*_convert(arguments, _as_numpy)), _as_torch)


class _ThroughNumpy:
    """Wraps kernels for NumPy arrays, so that their methods take and return tensors."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(_call, getattr(self._kernels, name))


_through_numpy = cache(_ThroughNumpy)


def _convert(value: Any, leaf: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        items = (_convert(item, leaf) for item in value)
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, Params):
        return Params(**{name: _convert(part, leaf) for name, part in vars(value).items()})
    return leaf(value)


def as_array(x: torch.Tensor) -> np.ndarray:
    if distributed.is_available() and distributed.is_initialized():
        # FSDP2 cannot free a storage that NumPy has viewed, so the memory gets a new storage.
        x = dlpack.from_dlpack(dlpack.to_dlpack(x))  # type: ignore[attr-defined]
    return to_numpy(x)


def _as_numpy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return as_array(value)
    return numpy_dtype(value) if isinstance(value, torch.dtype) else value


def _as_torch(value: Any) -> Any:
    return from_numpy(value) if isinstance(value, np.ndarray | np.generic) else value


KERNELS = TorchCpuKernels()
