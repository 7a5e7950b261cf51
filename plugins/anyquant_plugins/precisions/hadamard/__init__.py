"""Hadamard rotations: ``-hN`` with random signs, and ``-wN`` without."""

from functools import partial

from anyquant import hookimpl
from anyquant.extend import Register
from anyquant_backends.lazy_kernels import LazyKernels
from anyquant_plugins.precisions.hadamard.rotation import Hadamard


@hookimpl
def anyquant_transforms(register: Register) -> None:
    register("h", lambda: Hadamard)
    register("w", lambda: partial(Hadamard, signed=False))


@hookimpl
def anyquant_kernels(register: Register) -> None:
    kernels = partial(LazyKernels, f"{__name__}.cpu", "transform", cost=4)
    register("hadamard", kernels, library="numpy")
