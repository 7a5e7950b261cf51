"""Keeps a quantizer's state from advancing again when gradient checkpointing repeats a call.

A call during the backward pass is a recomputation. Torch does not say which call it repeats, but
it has the same input, so each call's decision is kept beside a small fingerprint of its input.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.utils.module_tracker import ModuleTracker

import anyquant as aq

Decision = TypeVar("Decision")

# Nothing tells us when a reentrant checkpoint's graph is freed, so the oldest calls are forgotten.
_MOST_WAITING = 1024
_MOST_REPEATED = 64  # Nested checkpoints and retained graphs repeat a call more than once.
_SAMPLES = 32
_STRIDE = 2654435761  # This prime spreads the samples over every axis.
_TRACKER = ModuleTracker()


class _Call(NamedTuple):
    fingerprint: Tensor
    decision: Any


def in_backward() -> bool:
    return bool(_TRACKER.is_bw)


class Decisions:
    """What one quantizer decided at its recent calls."""

    def __init__(self) -> None:
        self._waiting = deque[_Call](maxlen=_MOST_WAITING)
        self._repeated = deque[_Call](maxlen=_MOST_REPEATED)

    def once_per_call(self, x: Tensor, decide: Callable[[], Decision]) -> Decision:
        """Return ``decide()`` or, in a recomputation, what the call with this input decided."""
        if in_backward():
            decision: Decision = self._recall(x)
            return decision
        decision = decide()
        if _may_be_checkpointed():
            self._waiting.appendleft(_Call(_fingerprint(x), decision))
        return decision

    def once_per_value(self, weight: Tensor, decide: Callable[[], Decision]) -> Decision:
        """Return ``decide()`` if the weight has changed, and else the last decision again.

        A fingerprint cannot tell the calls with one weight apart, so they all share a decision.
        """
        fingerprint = _fingerprint(weight)
        if not self._is_last(fingerprint):
            self._waiting = deque([_Call(fingerprint, decide())])
        decision: Decision = self._waiting[0].decision
        return decision

    def has_seen(self, weight: Tensor) -> bool:
        """Return whether ``once_per_value`` would repeat its last decision."""
        return self._is_last(_fingerprint(weight))

    def _is_last(self, fingerprint: Tensor) -> bool:
        if not self._waiting:
            return False
        last = self._waiting[0].fingerprint
        return in_backward() or torch.equal(last.to(fingerprint.device), fingerprint)

    def _recall(self, x: Tensor) -> Any:
        calls = [*self._waiting, *self._repeated]
        if not (calls := [call for call in calls if call.fingerprint.device == x.device]):
            raise aq.CalibrationError(
                "a layer with running scales was called during the backward pass, and no call of "
                "the forward pass matches; keep the model in one mode until the backward pass ends"
            )
        # The nearest is taken, because some kernels do not repeat their results bit for bit.
        differences = torch.stack([call.fingerprint for call in calls]) - _fingerprint(x)
        call = calls[int(differences.abs().sum(dim=1).argmin())]
        for position, waiting in enumerate(self._waiting):
            if waiting is call:
                del self._waiting[position]
                self._repeated.appendleft(call)
                break
        return call.decision


def _may_be_checkpointed() -> bool:
    """A reentrant checkpoint runs without gradients, and the other kind with saved-tensor hooks."""
    try:
        with disable_saved_tensors_hooks("a checkpoint is in progress"):
            return not torch.is_grad_enabled()
    except RuntimeError:
        return True


def _fingerprint(x: Tensor) -> Tensor:
    """Return the sum of ``x``, and a few of its values."""
    if not x.numel():
        return x.new_zeros(_SAMPLES + 1, dtype=torch.float32)
    x, steps = x.detach(), torch.arange(1, _SAMPLES + 1, device=x.device)
    samples = x.take(steps * _STRIDE % x.numel()).float()
    return torch.cat([x.sum(dtype=torch.float32)[None], samples]).nan_to_num(0, 0, 0)
