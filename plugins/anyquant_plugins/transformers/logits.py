"""A window's logits a few rows at a time, from one pass through the model's decoder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def in_runs(model: Any, forward: Callable[[], Tensor], length: int, rows: int) -> Iterator[Tensor]:
    """The ``length`` rows of logits that ``forward`` returns, ``rows`` at a time.

    Many models scale or cap their logits after the output head, so each run goes through the
    model's own forward. The decoder repeats its first output, and the head sees only the run.
    """
    head, outputs = model.get_output_embeddings(), list[Any]()
    decoder = model.get_decoder()
    for start in range(0, length, rows):
        run = slice(start, start + rows)
        with _replayed(decoder, head, outputs), _given_only(head, run):
            found = [forward()]
        if len(found[0]) == length:  # there is one run, or the model does not call its head
            yield from found.pop().split(rows)
            return
        yield found.pop()  # no reference stays here while the caller works


@contextmanager
def _replayed(decoder: nn.Module, head: nn.Module | None, outputs: list[Any]) -> Iterator[None]:
    """The decoder runs only if ``outputs`` is empty, and otherwise returns what it holds."""
    if any(module is head for module in decoder.modules()):
        yield
        return
    forward = decoder.forward

    def once(*args: Any, **named: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **named))
        return outputs[0]

    vars(decoder)["forward"] = once
    try:
        yield
    finally:
        del vars(decoder)["forward"]


@contextmanager
def _given_only(head: nn.Module | None, run: slice) -> Iterator[None]:
    if head is None:
        yield
        return
    with head.register_forward_pre_hook(lambda _, inputs: (inputs[0][..., run, :], *inputs[1:])):
        yield
