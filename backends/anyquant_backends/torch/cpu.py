"""Runs the kernels for NumPy arrays on Torch's CPU tensors, without copying them."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils import dlpack

from anyquant import Params, Scheme
from anyquant.common.arrays import Shape
from anyquant.dispatch.lookup import kernels_for
from anyquant.dispatch.nested import each_leaf
from anyquant.dispatch.threads import thread_count
from anyquant.extend import Kernels, accelerated
from anyquant_backends.kernels.cpu.parallel import borrowed
from anyquant_backends.kernels.cpu.products.teams import OpenMPTeam, Team
from anyquant_backends.kernels.loading import load_numba
from anyquant_backends.torch.internals import EXTENSION_FILE
from anyquant_backends.torch.views import from_numpy, numpy_dtype, to_numpy

_ANY_ARRAY = np.empty(0, np.float32)
_FORKED_WITHOUT_EXEC = 0x40  # One of the flags of a process on Linux.
_SOFT_PAUSE = 1  # With this, OpenMP ends its idle threads and keeps its settings.
_IMPORTER = os.getpid()
_IS_DISTRIBUTABLE = distributed.is_available()


class TorchCpuKernels(Kernels):
    def accepts(self, x: Tensor, scheme: Scheme) -> bool:
        return has_memory(x) and type(kernels_for(_ANY_ARRAY, scheme)) is not Kernels

    def serving(self, x: Tensor, scheme: Scheme) -> Any:
        return _through_numpy(kernels_for(_ANY_ARRAY, scheme))

    def custom(self, operation: str, x: Tensor, *arguments: Any) -> Any:
        return on_host_views(accelerated, operation, x, *arguments) if has_memory(x) else None

    def multiply_any(
        self, x: Tensor, data: Tensor, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Any:
        product = super().multiply_any(x, data, shape, scheme, params)
        if product is not None or not has_memory(x) or not load_numba():
            return product
        from anyquant_backends.kernels.cpu.products.product import multiply

        return on_host_views(multiply, x, data, shape, scheme, params, team())


@cache
def team() -> Team:
    """Return Torch's own threads or, where its OpenMP cannot be used, as many of ours."""
    library = ctypes.CDLL(EXTENSION_FILE)
    has_openmp = torch.backends.openmp.is_available() and hasattr(library, "GOMP_parallel")  # type: ignore[no-untyped-call]
    # After a fork, GNU OpenMP would wait forever for threads that only the parent has.
    if has_openmp and not _is_forked():
        # Torch's own operations would wait in a child too, so idle threads end before a fork.
        if hasattr(library, "omp_pause_resource_all"):
            os.register_at_fork(before=partial(library.omp_pause_resource_all, _SOFT_PAUSE))
        return OpenMPTeam(torch.get_num_threads, library)
    return Team(torch.get_num_threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=team.cache_clear)


def _is_forked() -> bool:
    """Return whether this process is a fork. Linux also knows of one made before this import."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        flags = 0
    return os.getpid() != _IMPORTER or bool(flags & _FORKED_WITHOUT_EXEC)


def has_memory(x: Tensor) -> bool:
    """Return whether NumPy can view ``x``. A subclass, like a fake tensor, may have no memory."""
    return type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu


def on_host_views(function: Callable[..., Any], *arguments: Any) -> Any:
    tokens = thread_count.set(torch.get_num_threads()), borrowed.set(getattr(team(), "call", None))
    try:
        return each_leaf(function(*each_leaf(arguments, _as_numpy)), _as_torch)
    finally:
        thread_count.reset(tokens[0])
        borrowed.reset(tokens[1])


class _ThroughNumpy:
    """Wraps kernels for NumPy arrays, so that their methods take and return tensors."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(on_host_views, getattr(self._kernels, name))


_through_numpy = cache(_ThroughNumpy)


def _as_numpy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return numpy_dtype(value) if isinstance(value, torch.dtype) else value
    if not value.is_cpu:  # This is state from a time when the data was on a GPU.
        return value
    if _IS_DISTRIBUTABLE and distributed.is_initialized():
        # FSDP2 cannot free a storage that NumPy has viewed, so the memory gets a new storage.
        value = dlpack.from_dlpack(dlpack.to_dlpack(value))  # type: ignore[attr-defined]
    return to_numpy(value)


def _as_torch(value: Any) -> Any:
    return from_numpy(value) if isinstance(value, (np.ndarray, np.generic)) else value


KERNELS = TorchCpuKernels()
