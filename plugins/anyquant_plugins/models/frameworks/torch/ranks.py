"""The processes that torchrun started, which talk through torch.distributed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from anyquant import FileAccessError, QuantizedTensor
from anyquant.errors import is_out_of_memory
from anyquant_backends.torch.internals import pytree
from anyquant_plugins.models.calibration.ranks import Ranks

# The others wait while the first rank measures and writes. A rank that dies is noticed at once.
_PATIENCE = timedelta(days=30)


class TorchRanks(Ranks):
    def __init__(self) -> None:
        if torch.cuda.is_available():  # The device "cuda" is then this rank's own.
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        distributed.init_process_group("gloo", timeout=_PATIENCE)
        # Modules that are imported later keep the default group alive. A thread of gloo that frees
        # a tensor while Python exits aborts the process, so we use a group that can be ended.
        self._group = distributed.new_group(timeout=_PATIENCE)
        self.rank, self.count = distributed.get_rank(), distributed.get_world_size()

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.count
        with _together():
            distributed.all_gather_object(values, pytree.tree_map(_on_host, value), self._group)
        return values

    def add_up(self, array: Tensor) -> None:
        with _together():
            distributed.all_reduce(array, group=self._group)

    def close(self) -> None:
        distributed.destroy_process_group()
        del self._group


def _on_host(leaf: Any) -> Any:
    """A pickled tensor would come back on the sender's GPU."""
    if isinstance(leaf, QuantizedTensor):
        return leaf.to("torch", "cpu")
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


@contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        message = "another of torchrun's processes has stopped; repeat the command to resume"
        raise FileAccessError(message) from error
