"""Keeps activations in temporary files, so that memory does not grow with the samples."""

import os
from contextlib import suppress
from tempfile import NamedTemporaryFile

import torch
from torch import Tensor

_LEAST_TOTAL = 200 * 10**6  # Activations stay in memory if all their batches take fewer bytes.
_LEAST_FILE = 2**20  # A process can map only so many files.


def shelved(x: Tensor, batches: int) -> Tensor:
    """Return one of ``batches`` like tensors as a mapped file, which is read when it is used.

    The file has no name once it is mapped, so nothing is left behind. Windows does not allow that.
    """
    is_large = x.nbytes >= max(_LEAST_FILE, _LEAST_TOTAL / batches)
    if is_large and x.is_cpu and type(x) is Tensor and x.is_contiguous() and os.name == "posix":
        with suppress(OSError), NamedTemporaryFile() as file:  # On a full disk it stays in memory.
            file.write(x.detach().view(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, False, x.numel(), dtype=x.dtype).view(x.shape)
    return x
