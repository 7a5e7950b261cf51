"""Registers the NumPy backend and its kernels. NumPy and Numba are imported when first used."""

from anyquant import hookimpl
from anyquant.extend import Register
from anyquant_backends.kernels.loading import has_numba


@hookimpl
def anyquant_backends(register: Register) -> None:
    register("numpy", "anyquant_backends.numpy.backend:BACKEND", library="numpy")


@hookimpl
def anyquant_kernels(register: Register) -> None:
    if has_numba():
        register("numba", "anyquant_backends.kernels.cpu.deferred:KERNELS", library="numpy")
