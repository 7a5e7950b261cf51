"""Reads the array files of NumPy (.npy, .npz) and PyTorch (.bin, .pt, .pth)."""

from anyquant import hookimpl
from anyquant.registry.hookspecs import Register


@hookimpl
def anyquant_readers(register: Register) -> None:
    register("array-files", f"{__name__}.reader:read_checkpoint")
