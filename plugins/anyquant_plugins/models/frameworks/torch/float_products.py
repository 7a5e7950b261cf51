"""Has oneDNN multiply float32 on AMD's processors, where MKL leaves AVX-512 unused.

Torch calls oneDNN only if products may be rounded to bfloat16. Without AMX, oneDNN never rounds.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

_SETTINGS = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul  # type: ignore[attr-defined]


class _Users:
    """The setting belongs to the process, so the last of the threads that use it restores it."""

    lock, count, undo = threading.Lock(), 0, ExitStack()


@contextmanager
def fastest_float_products() -> Iterator[None]:
    with _Users.lock:
        is_default = all(own.fp32_precision in ("none", "ieee") for own in _SETTINGS)
        if not _Users.count and is_default and _onednn_is_better():
            _Users.undo.enter_context(_through_onednn())
        _Users.count += 1
    try:
        yield
    finally:
        with _Users.lock:
            _Users.count -= 1
            if not _Users.count:
                _Users.undo.close()


@contextmanager
def _through_onednn() -> Iterator[None]:
    # Setting oneDNN's precision alone would make Torch raise in a model that asks for it.
    before = [own.fp32_precision for own in _SETTINGS]
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for own, precision in zip(_SETTINGS, before, strict=True):
            own.fp32_precision = "none"  # This makes it follow the general setting again.
            if own.fp32_precision != precision:
                own.fp32_precision = precision


@cache
def _onednn_is_better() -> bool:
    has: Mapping[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    is_suitable = has.get("sse4a") and has.get("avx512_f") and not has.get("amx_tile")
    # Only AMD has SSE4a. An accelerator would follow the setting too, and would round.
    if not is_suitable or torch.accelerator.is_available():
        return False
    values = torch.full((512, 512), 1 + 2**-23, dtype=torch.float32, device="cpu")
    with _through_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(values @ torch.eye(512, dtype=torch.float32, device="cpu"), values)
