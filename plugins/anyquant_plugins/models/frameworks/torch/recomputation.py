"""Keeps a quantizer's state from advancing again when gradient checkpointing repeats a call.

A call during the backward pass is a recomputation. Torch does not say which call it repeats, but
it has the same input, so each call's decision is kept beside a small fingerprint of its input.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.utils.module_tracker import ModuleTracker

import anyquant as aq
from anyquant.common.arrays import is_on_device
from anyquant_backends.torch.internals import next_node_number, running_node, saved_tensor_hooks

Decision = TypeVar("Decision")

# Nothing tells us when a reentrant checkpoint's graph is freed, so the oldest calls are forgotten.
_MOST_WAITING = 1024
_MOST_REPEATED = 64  # Nested checkpoints and retained graphs repeat a call more than once.
_SAMPLES = 32
_STRIDE = 2654435761  # This prime spreads the samples over every axis.
_TRACKER = ModuleTracker()


@dataclass(eq=False)
class _RecordedCall:
    fingerprint: Tensor
    decision: Any
    node: int = 0  # The sequence number of the first autograd node after the call.
    region: object = None  # The calls in one non-reentrant checkpoint share this.


def in_backward() -> bool:
    return bool(_TRACKER.is_bw)


class Decisions:
    """What one quantizer decided at its recent calls."""

    def __init__(self) -> None:
        self._waiting = deque[_RecordedCall](maxlen=_MOST_WAITING)
        self._repeated = deque[_RecordedCall](maxlen=_MOST_REPEATED)
        self._is_only_call = False  # Whether no other call waited when the last one was made.

    def once_per_call(self, x: Tensor, decide: Callable[[], Decision]) -> Decision:
        """Return ``decide()`` or, in a recomputation, what the call with this input decided."""
        if in_backward():
            decision: Decision = self._recall(x)
            return decision
        decision = decide()
        if _may_be_checkpointed():
            hooks = saved_tensor_hooks(False)
            region = hooks and weakref.ref(hooks[0])
            self._is_only_call = not self._waiting
            self._waiting.appendleft(
                _RecordedCall(fingerprint_of(x), decision, next_node_number(), region)
            )
        return decision

    def _recall(self, x: Tensor) -> Any:
        calls = [*self._waiting, *self._repeated]
        if not (calls := [call for call in calls if call.fingerprint.device == x.device]):
            raise aq.CalibrationError(
                "a layer with running scales was called during the backward pass, and no call of "
                "the forward pass matches; keep the model in one mode until the backward pass ends"
            )
        if is_on_device(x) and self._is_only_call and self._waiting:
            nearest = calls[:1]  # Comparing would make the host wait, in the usual case too.
        else:
            # The nearest is taken, because some kernels do not repeat their results bit for bit.
            differences = torch.stack([call.fingerprint for call in calls]) - fingerprint_of(x)
            distances = differences.abs().sum(dim=1).cpu()
            nearest = list(compress(calls, (distances == distances.min()).tolist()))
        call = _being_repeated([call for call in nearest if call in self._waiting] or nearest)
        if call in self._waiting:
            self._waiting.remove(call)
            self._repeated.appendleft(call)
        return call.decision


def _being_repeated(calls: list[_RecordedCall]) -> _RecordedCall:
    """Choose among calls with one input, given newest first. A checkpoint repeats them in order."""
    name, node = running_node()
    if "Checkpoint" in name:  # A reentrant checkpoint's own node is made before its calls.
        own = [call for call in calls if call.node > node]
    else:  # A non-reentrant checkpoint is recomputed when one of its last nodes runs.
        earlier = [call for call in calls if call.region and call.node <= node]
        own = [call for call in earlier if call.region is earlier[0].region]
    return min(reversed(own), key=lambda call: call.node, default=calls[0])


def _may_be_checkpointed() -> bool:
    """A reentrant checkpoint runs without gradients, and the other kind with saved-tensor hooks."""
    try:
        with disable_saved_tensors_hooks("a checkpoint is in progress"):
            return not torch.is_grad_enabled()
    except RuntimeError:
        return True


def fingerprint_of(x: Tensor) -> Tensor:
    """Return the sum of ``x``, and a few of its values."""
    if not x.numel():
        return x.new_zeros(_SAMPLES + 1, dtype=torch.float32)
    x, steps = x.detach(), torch.arange(1, _SAMPLES + 1, device=x.device)
    samples = x.take(steps * _STRIDE % x.numel()).float()
    return torch.cat([x.sum(dtype=torch.float32)[None], samples]).nan_to_num(0, 0, 0)
