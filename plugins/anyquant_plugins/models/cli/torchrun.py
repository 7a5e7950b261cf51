"""Runs the ``quantize`` command as one of the processes that torchrun has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def leading() -> Iterator[None]:
    """Run the block on the first rank. The others help with its calibration, and then exit."""
    # A worker's own children inherit its variables, but only the worker leads a session.
    is_worker = "TORCHELASTIC_RUN_ID" in os.environ and (
        os.name != "posix" or os.getsid(0) == os.getpid()
    )
    if not is_worker or os.environ.get("WORLD_SIZE") == "1":
        yield
        return
    from anyquant_plugins.models.calibration.ranks import RANKS
    from anyquant_plugins.models.checkpoint.compute.followers import follow
    from anyquant_plugins.models.frameworks.torch.ranks import TorchRanks

    RANKS.set(ranks := TorchRanks())
    try:
        if ranks.rank:
            follow(ranks)
            raise typer.Exit
        yield
        ranks.gather(None)
    finally:
        ranks.close()
