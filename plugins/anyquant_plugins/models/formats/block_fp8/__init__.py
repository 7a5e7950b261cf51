"""Reads block-FP8 checkpoints, whose scales are named ``weight_scale_inv``."""

from anyquant import hookimpl
from anyquant.registry.hookspecs import Register


@hookimpl
def anyquant_readers(register: Register) -> None:
    register("block-fp8", f"{__name__}.reader:read_checkpoint")
