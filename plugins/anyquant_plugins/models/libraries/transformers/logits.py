"""Computes a window's logits a few rows at a time, with one pass through the decoder."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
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
    decode, decoded = decoder.forward, list[object]()

    def decode_once(*args: Any, **named: Any) -> object:
        if not decoded:
            decoded.append(decode(*args, **named))
        return decoded[0]

    def sliced(head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return inputs[0][..., start : start + rows, :], *inputs[1:]

    for start in range(0, length, rows):  # noqa: B007
        with ExitStack() as undo:
            if head is not None:
                undo.enter_context(head.register_forward_pre_hook(sliced))
            # The output of a decoder that contains the head differs for each slice.
            if all(module is not head for module in decoder.modules()):
                vars(decoder)["forward"] = decode_once
                undo.callback(vars(decoder).pop, "forward")
            logits = [forward()]
        if len(logits[0]) == length:  # There is one slice, or the model does not call its head.
            yield from torch.split(logits.pop(), rows)
            return
        yield logits.pop()  # Popping lets the caller free the logits.
