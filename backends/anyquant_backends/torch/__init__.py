"""Registers the Torch backend and its kernels. Torch is imported when they are first used."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_backends(register: Register) -> None:
    register("torch", f"{__name__}.backend:BACKEND", library="torch")


@hookimpl
def anyquant_kernels(register: Register) -> None:
    register("torch-cpu", f"{__name__}.cpu:KERNELS", library="torch")
    register("torch-cuda", f"{__name__}.cuda:KERNELS", library="torch")
