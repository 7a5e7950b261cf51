"""Estimates the memory that calibrating on the CPU takes, from the plan's shapes alone."""

import re
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from anyquant.errors import CalibrationError
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, Role

_LIBRARIES = 700 * 10**6
# At its peak, a layer's method holds about this many Hessians, and copies of its weight.
_HESSIANS, _WEIGHTS = 2, 10
# Six sets of activations last through a block. Each goes to the disk above this many values.
_KEPT, _MOST_KEPT = 6, 50 * 10**6
_DOUBT = 1.25  # A run is refused only if the estimate is this far above the memory.


def memory_need(plan: Plan, job: Job) -> int | None:
    """Return the bytes at the peak, or None if the job is not one that can be estimated."""
    if job.request is None or not job.settings.fits_weights or str(job.device or "cpu") != "cpu":
        return None
    blocks, peaks, widths = Counter[str](), list[int](), list[int]()
    for info in plan.tensors:
        blocks[_block_of(info.name)] += info.size
    for info in (own for own in plan.quantized if own.size):
        role, shape = plan.roles[info.name], plan.checkpoint.tensors[info.name].shape
        if len(shape) == 2 or role is Role.CONVOLUTION:
            widths.append(shape[0] if role in INPUTS_FIRST else info.size // shape[0])
            own = _HESSIANS * widths[-1] ** 2 + _WEIGHTS * info.size
            peaks.append(blocks[_block_of(info.name)] + own)
    if not peaks:
        return None
    tokens = job.request.samples * job.request.seq_len
    return _LIBRARIES + 4 * (max(peaks) + _KEPT * min(tokens * min(widths), _MOST_KEPT))


def _block_of(name: str) -> str:
    """Return a name up to its first number, which is that of its block."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


def check_memory(need: int | None) -> None:
    if need is None or not find_spec("psutil"):  # Loading the model then names the missing extra.
        return
    import psutil

    limit = psutil.virtual_memory().total + psutil.swap_memory().total
    with suppress(OSError, ValueError):  # A container on Linux may have less.
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    if need > _DOUBT * limit:
        raise CalibrationError(
            f"calibrating needs about {need / 1e9:.1f} GB of memory, and this machine has "
            f"{limit / 1e9:.1f} GB; use --device, --ignore the widest layers, or drop --calibration"
        )
