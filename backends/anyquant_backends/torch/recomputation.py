"""Keeps a quantizer's state from advancing again when gradient checkpointing repeats a call.

Torch has no public way to tell which call is being repeated, so the checkpoints in progress are
found on Python's stack. What a call decided is stored on the object that stands for its checkpoint,
and is freed with the autograd graph.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType, GeneratorType
from typing import Any, TypeVar

import torch
from torch.autograd.function import FunctionCtx
from torch.utils import checkpoint

import anyquant as aq

Decision = TypeVar("Decision")

_CHECKPOINT_GLOBALS = vars(checkpoint)


@dataclass
class _Tape:
    """What one quantizer decided at each of its calls within one checkpoint."""

    decisions: list[Any] = field(default_factory=list)
    backward_pass: int = -1
    position: int = 0


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def decide_once(owner: object, site: int, decide: Callable[[], Decision]) -> Decision:
    """Return ``decide()`` or, in a recomputation, what the original call decided.

    ``site`` identifies the call within a compiled graph, whose backward pass may repeat the calls
    in any order.
    """
    recording, repeated = [], None
    for region, is_repeating in _checkpoints():
        compiled = type(region).__name__ == "CompiledFunctionBackward"
        tapes = vars(region).setdefault("_anyquant_tapes", {})
        tape = tapes.setdefault((owner, site if compiled else None), _Tape())
        if is_repeating:
            repeated = tape
            break
        recording.append(tape)
    is_repeat = repeated is not None or in_backward()
    decision: Decision = _next_decision(repeated or _Tape()) if is_repeat else decide()
    for tape in recording:
        tape.decisions.append(decision)
    return decision


def _next_decision(tape: _Tape) -> Any:
    if tape.backward_pass != (current := torch._C._current_graph_task_id()):
        tape.backward_pass, tape.position = current, 0  # A retained graph is recomputed again.
    if tape.position == len(tape.decisions):
        raise aq.CalibrationError(
            "a layer with running scales was called during the backward pass, and no call of the "
            "forward pass matches; use torch.utils.checkpoint.checkpoint for gradient "
            "checkpointing, and keep the model in training mode until the backward pass ends"
        )
    tape.position += 1
    return tape.decisions[tape.position - 1]


def _checkpoints() -> Iterator[tuple[object, bool]]:
    """Yield each checkpoint in progress, innermost first, and whether it is being recomputed."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in ("forward", "backward"):
            # A reentrant checkpoint, from any library, is an autograd function.
            first = code.co_varnames[0] if code.co_argcount else "self"
            if first != "self" and isinstance(context := frame.f_locals.get(first), FunctionCtx):
                yield context, code.co_name == "backward"
        elif frame.f_globals is _CHECKPOINT_GLOBALS:
            if code.co_name == "unpack_hook":
                yield from ((region, True) for region in _regions_in(frame))
            elif code.co_name == "checkpoint":
                for value in list(frame.f_locals.values()):
                    if isinstance(value, GeneratorType) and value.gi_frame is not None:
                        yield from ((region, False) for region in _regions_in(value.gi_frame))
        frame = frame.f_back


def _regions_in(frame: FrameType) -> list[object]:
    """Return the state of a non-reentrant checkpoint, if a frame holds it."""
    return [each for each in frame.f_locals.values() if type(each) is checkpoint._CheckpointFrame]
