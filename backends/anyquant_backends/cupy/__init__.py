"""Registers the CuPy backend and its kernels. CuPy is imported when they are first used."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_backends(register: Register) -> None:
    register("cupy", "anyquant_backends.cupy.backend:BACKEND", library="cupy")


@hookimpl
def anyquant_kernels(register: Register) -> None:
    register("cuda", "anyquant_backends.cupy.launcher:KERNELS", library="cupy")
