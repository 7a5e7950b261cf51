"""Computes a window's logits a few rows at a time, with one pass through the decoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


def in_runs(
    model: PreTrainedModel, forward: Callable[[], Tensor], length: int, rows: int
) -> Iterator[Tensor]:
    """Yield the ``length`` rows of logits that ``forward`` returns, ``rows`` at a time.

    Many models scale or cap their logits after the output head, so each slice goes through the
    model's own forward. The decoder's output is cached, and the head receives only the slice.
    """
    head: nn.Module | None = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    decoder: nn.Module = model.get_decoder()  # type: ignore[no-untyped-call]
    outputs: list[object] = []
    for start in range(0, length, rows):
        run = slice(start, start + rows)
        with _cached_decoder(decoder, head, outputs), _sliced_head(head, run):
            found = [forward()]
        if len(found[0]) == length:  # There is one slice, or the model does not call its head.
            yield from torch.split(found.pop(), rows)
            return
        yield found.pop()  # Popping lets the caller free the logits.


@contextmanager
def _cached_decoder(
    decoder: nn.Module, head: nn.Module | None, outputs: list[object]
) -> Iterator[None]:
    """Make the decoder run once and then return its output from ``outputs``.

    A decoder that contains the head is left alone, because its output differs for each slice.
    """
    if any(module is head for module in decoder.modules()):
        yield
        return
    forward = decoder.forward

    def once(*args: Any, **named: Any) -> object:
        if not outputs:
            outputs.append(forward(*args, **named))
        return outputs[0]

    vars(decoder)["forward"] = once
    try:
        yield
    finally:
        del vars(decoder)["forward"]


@contextmanager
def _sliced_head(head: nn.Module | None, run: slice) -> Iterator[None]:
    if head is None:
        yield
        return
    with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][..., run, :], *inputs[1:])):
        yield
