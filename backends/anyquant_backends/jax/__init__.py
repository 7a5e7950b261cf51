"""Registers the JAX backend and its kernels. JAX is imported when they are first used."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_backends(register: Register) -> None:
    register("jax", f"{__name__}.backend:BACKEND", library="jax")


@hookimpl
def anyquant_kernels(register: Register) -> None:
    register("xla", f"{__name__}.kernels:KERNELS", library="jax")
