"""Keeps memory from growing with the samples, or with the depth of a model."""

import ctypes
import os
from contextlib import suppress
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor, nn

_LEAST_TOTAL = 200 * 10**6  # Activations stay in memory if all their batches take fewer bytes.
_LEAST_FILE = 2**20  # A process can map only so many files.
_LEAST_TRIMMED = 2**23  # A block with fewer weights would spend too long getting its memory back.


def shelved(x: Tensor, batches: int) -> Tensor:
    """Move a large tensor into a mapped file. ``batches`` says how many of its size are kept.

    The file has no name once it is mapped, so nothing is left behind. Windows does not allow that.
    """
    is_large = x.nbytes >= max(_LEAST_FILE, _LEAST_TOTAL / batches)
    if is_large and x.is_cpu and type(x) is Tensor and x.is_contiguous() and os.name == "posix":
        with suppress(OSError), NamedTemporaryFile() as file:  # On a full disk it stays in memory.
            file.write(x.detach().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, False, x.numel(), dtype=x.dtype).view(x.shape)
    return x


def release_freed(block: nn.Module) -> None:
    """Make glibc return the holes that a large block's tensors leave, and that it seldom reuses."""
    if os.name == "posix" and sum(own.numel() for own in block.parameters()) >= _LEAST_TRIMMED:
        with suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
