"""Finds a model's sequences of blocks, and each block's arguments without running the others."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from anyquant import CalibrationError
from anyquant.errors import is_out_of_memory
from anyquant_backends.torch.internals import pytree
from anyquant_plugins.models.frameworks.calls import EndOfPass
from anyquant_plugins.models.frameworks.torch.structure import (
    Call,
    by_parent,
    copied,
    replacing,
    tensors_in,
    watching,
    within,
)

Segment = list[str]
"""Consecutive blocks, each of which takes nothing from the one before it but its first output."""


@dataclass
class Chain:
    """Sibling blocks in which each takes the previous one's output, as an encoder's or a decoder's.

    Attributes:
        segments: the blocks, in the order they run.
        layouts: the pytree structure of each block's output.
        is_tapped: whether the rest of the model uses the outputs of blocks other than the last.
    """

    segments: list[Segment]
    layouts: dict[str, pytree.TreeSpec]
    is_tapped: bool = False


@torch.no_grad()
def find_chains(model: nn.Module, call: Call, layers: Collection[str]) -> list[Chain]:
    """Return the outermost chains that hold any of the layers, in the order they run."""
    named, inside = dict(model.named_modules()), by_parent(layers)
    rows = [
        [f"{prefix}.{key}".lstrip(".") for key, _ in parent.named_children()]
        for prefix, parent in named.items()
        if isinstance(parent, nn.ModuleList | nn.Sequential) and prefix in inside
    ]
    calls: dict[str, list[Call]] = {}
    results: dict[str, Any] = {}
    with watching(
        {name: named[name] for row in rows for name in row if name in named},
        lambda name, given: calls.setdefault(name, []).append(given),
        results.__setitem__,
    ):
        expected = tensors_in(call.on(model))
    outputs = {name: tensors_in(result) for name, result in results.items()}
    order, chosen = {name: position for position, name in enumerate(calls)}, list[Segment]()
    for row in rows:  # A parent comes before its children.
        if not row or not all(len(calls.get(name, ())) == 1 and outputs[name] for name in row):
            continue
        linked = isinstance(calls[row[0]][0].first, Tensor) and all(
            calls[name][0].first is outputs[earlier][0] for earlier, name in pairwise(row)
        )
        if linked and not any(_overlaps(row, other, order) for other in chosen):
            chosen.append(row)
    chains = [
        Chain(_segments(row, calls, outputs), {n: pytree.tree_structure(results[n]) for n in row})
        for row in sorted(chosen, key=lambda row: order[row[0]])
    ]
    if sum(len(chain.segments) for chain in chains) > 1:
        recorded = {name: results[name] for row in chosen for name in row}
        for chain in chains:
            last = dict.fromkeys(chain.layouts, results[chain.segments[-1][-1]])
            chain.is_tapped = not _gives(model, call, recorded | last, expected)
    return chains


def _overlaps(row: Segment, other: Segment, order: Mapping[str, int]) -> bool:
    """Return whether a row lies in one of the other's blocks, or runs in between them."""
    apart = order[row[-1]] < order[other[0]] or order[other[-1]] < order[row[0]]
    return not apart or within(row[0], other[-1])


def _segments(
    row: Segment, calls: Mapping[str, list[Call]], outputs: Mapping[str, list[Tensor]]
) -> list[Segment]:
    """Start a segment at each block that also takes another block's extra output, as in T5."""
    made, segments = {id(tensor) for name in row for tensor in outputs[name]}, [row[:1]]
    for name in row[1:]:
        if any(id(tensor) in made for tensor in tensors_in(tuple(calls[name][0]))[1:]):
            segments.append([])
        segments[-1].append(name)
    return segments


def _gives(
    model: nn.Module, call: Call, results: Mapping[str, Any], expected: list[Tensor]
) -> bool:
    """Return whether the model's output is as expected if its blocks return these results."""
    blocks = {name: model.get_submodule(name) for name in results}
    try:
        with replacing(blocks, lambda name, _: lambda *_, **__: copied(results[name])):
            outputs = tensors_in(call.on(model))
    except Exception as error:  # A result of another shape can fail in any way.
        if is_out_of_memory(error):
            raise
        return False
    return len(outputs) == len(expected) and all(map(torch.equal, outputs, expected))


class Replay:
    """Runs a model whose finished blocks only return their stored outputs."""

    def __init__(self, model: nn.Module, calls: list[Call]) -> None:
        self._model, self._calls = model, calls
        self._outputs: dict[str, Mapping[int, Any]] = {}  # The keys are a block and a batch.

    def keep(self, chain: Chain, block: str, outputs: Mapping[int, Any]) -> None:
        """Store a block's outputs. In an untapped chain, the earlier blocks return them too."""
        earlier = [] if chain.is_tapped else [*chain.layouts][: [*chain.layouts].index(block)]
        self._outputs |= dict.fromkeys([*earlier, block], outputs)

    @torch.no_grad()
    def arguments(self, chain: Chain, segment: Segment) -> dict[str, dict[int, Call]]:
        """Return each block's arguments, for each batch that reaches it. No block is run."""
        given: dict[str, dict[int, Call]] = defaultdict(dict)

        def stand_in(name: str, batch: int, /, *arguments: Any, **keywords: Any) -> Any:
            if name not in segment:
                return copied(self._outputs[name][batch])
            given[name][batch] = call = Call(arguments, keywords)
            if name == segment[-1]:
                raise EndOfPass
            layout = chain.layouts[name]
            return layout.unflatten([call.first, *[None] * (layout.num_leaves - 1)])

        blocks = {name: self._model.get_submodule(name) for name in (*self._outputs, *segment)}
        for batch, call in enumerate(self._calls):
            with (
                replacing(blocks, lambda name, _, batch=batch: partial(stand_in, name, batch)),  # type: ignore[misc]
                suppress(EndOfPass),
            ):
                call.on(self._model)
        if any(given[name].keys() != given[segment[0]].keys() for name in segment):
            raise CalibrationError("the model runs different blocks for different batches")
        return given
