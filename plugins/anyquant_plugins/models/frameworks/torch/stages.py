"""Runs one part of a model on its own, to capture its layers' inputs and to fold scales."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from anyquant.errors import CalibrationError, is_out_of_memory
from anyquant_plugins.models.calibration.runner import Capture, Group, Stage
from anyquant_plugins.models.frameworks.torch import folding
from anyquant_plugins.models.frameworks.torch.kinds import kind_of, matrix_of, rows_of
from anyquant_plugins.models.frameworks.torch.sensitivity import Gradients
from anyquant_plugins.models.frameworks.torch.structure import (
    Call,
    EndOfPass,
    Forward,
    Residuals,
    copied,
    find_reusable,
    replacing,
    tensors_in,
    trace,
    watching,
    within,
)

# A block's class, the positions of the consumer and the producer in it, and the producer's shift.
FoldSite = tuple[type[nn.Module], int, int, float]

_FEW_EXPERT_GROUPS = 16


def _with_copied_input(call: Call) -> Call:
    """Return the call with a copy of its input, because a block may add to that in place."""
    return call.with_first(call.first.clone()) if isinstance(call.first, Tensor) else call


class TorchStage(Stage):
    """A block with its inputs in the original model (``originals``) and the quantized (``calls``).

    ``originals`` is None for the layers outside every block, where ``module`` is the whole model.
    ``dtypes`` has the stored dtype of each parameter that a fold may change.
    """

    def __init__(
        self,
        module: nn.Module,
        named: Mapping[str, nn.Module],
        layers: Collection[str],
        originals: list[Call] | None,
        calls: list[Call],
        dtypes: Mapping[str, torch.dtype],
        refused: set[FoldSite] | None = None,
    ) -> None:
        # A fold that failed at the same site in an earlier block is not tried again.
        self._refused = set() if refused is None else refused
        self._module, self._named, self._dtypes = module, named, dtypes
        self._layers = {name: named[name] for name in layers}
        self._originals, self._calls = originals or calls, calls
        with torch.no_grad():
            self._structure = trace(module, _with_copied_input(calls[0]), named, layers)
            self._reusable: dict[str, set[str]] = {}
            if originals:
                self._reusable = find_reusable(module, _with_copied_input(calls[0]), named, layers)
        self.groups, self.chained = list(self._structure.groups), originals is not None
        self.foldable = bool(dtypes)
        # An expert may get no token of the first batch, and many of the next.
        grouped = {name for group in self.groups for name in group}
        later = [name for name in layers if name not in grouped]
        self.groups += [(name,) for name in later if self.chained]
        self._structure.routed.update(later)
        self._finished: dict[int, dict[str, Any]] = defaultdict(dict)
        self._routed: dict[Group, list[Capture]] | None = None
        self.original_outputs: list[Any] | None = None

    def record(self) -> dict[Group, list[Capture]]:
        captures, self.original_outputs = {group: list[Capture]() for group in self.groups}, []
        for call in self._originals:
            captured, output = self._run(call, self.groups, whole=True)
            for group, capture in captured.items():
                captures[group].append(capture)
            if self.chained:  # A whole model's logits would take gigabytes.
                self.original_outputs.append(output)
        return captures

    def capture(self, group: Group) -> Iterator[Capture]:
        whole = group[0] in self._structure.routed  # Such a layer may run twice, or never.
        if group in self._experts:
            yield from self._capture_experts(group)
            return
        for number, call in enumerate(self._calls):
            with self._reusing(self.groups[: self.groups.index(group)], number):
                captured = self._run(call, [group], whole)[0][group]
            yield captured

    @cached_property
    def _experts(self) -> dict[Group, None]:
        """The routed groups, if there are so many that a run for each would be too slow."""
        routed = [
            group
            for group in self.groups
            if group[0] in self._structure.routed and kind_of(self._named[group[0]]) != "conv"
        ]
        return dict.fromkeys(routed if len(routed) > _FEW_EXPERT_GROUPS else ())

    def _capture_experts(self, group: Group) -> list[Capture]:
        if self._routed is None or group not in self._routed:
            self._routed = {expert: [] for expert in self._experts}
            for number, call in enumerate(self._calls):
                with self._reusing(self.groups[: self.groups.index(group)], number):
                    for expert, capture in self._run(call, list(self._experts), True)[0].items():
                        self._routed[expert].append(capture)
        return self._routed.pop(group)

    def outputs(self) -> list[Any]:
        outputs = []
        for number, call in enumerate(self._calls):
            with self._reusing(self.groups, number):
                outputs.append(self._run(call, [], whole=True)[1])
            del self._finished[number]
        return outputs

    def _reusing(self, done: list[Group], batch: int) -> AbstractContextManager[None]:
        """Cache the outputs of modules that are already quantized, as later runs repeat them."""
        kept, routed = self._finished[batch], self._structure.routed

        def remembering(name: str, forward: Forward) -> Forward:
            def once(*arguments: Any, **keywords: Any) -> Any:
                if name not in kept:
                    kept[name] = forward(*arguments, **keywords)
                    for inner in [key for key in kept if key != name and within(key, name)]:
                        del kept[inner]
                return copied(kept[name])

            return once

        layers = {name for group in done for name in group if self.chained and name not in routed}
        parents = [name for name, needs in self._reusable.items() if needs <= layers]
        return replacing({name: self._named[name] for name in (*layers, *parents)}, remembering)

    @torch.no_grad()
    def _run(
        self, call: Call, groups: list[Group], whole: bool
    ) -> tuple[dict[Group, Capture], Any]:
        """Run one batch, and return the groups' captures and the block's output.

        Unless ``whole`` is set, the run stops at the first capture and the output is None.
        """
        leaders = {group[0]: self._named[group[0]] for group in groups}
        joined = self._structure.residual.keys() & leaders.keys() if self.chained else set()
        inputs = {name: list[Tensor]() for name in leaders}
        added, output = dict[str, Any](), None

        def before(name: str, given: Call) -> None:
            inputs[name].append(given.first.to(torch.float32, copy=whole))
            if not whole and name not in joined:
                raise EndOfPass

        def on_addition(name: str, output: Tensor, residual: Tensor) -> None:
            stream = residual.to(torch.float32, copy=True).flatten(0, -2)
            if not whole:
                added[name] = stream, None
                raise EndOfPass
            added[name] = stream, (stream + output.flatten(0, -2)).square().mean(1)

        skipped = {name: leaders[name] for name in joined if not whole}
        residuals = Residuals(on_addition)
        expecting = watching({name: leaders[name] for name in joined}, after=residuals.expect)
        with (
            suppress(EndOfPass),
            watching(leaders, before),
            replacing(skipped, lambda name, _: partial(self._zeros, name)),
            expecting,
            residuals if joined else nullcontext(),
        ):
            output = _with_copied_input(call).on(self._module)
        return {
            g: self._capture(g[0], call, inputs[g[0]], *added.get(g[0], (None, None)))
            for g in groups
        }, output

    def _zeros(self, name: str, /, *arguments: Any, **keywords: Any) -> Tensor:
        """Return zeros in place of a layer's output, when only the residual is needed."""
        x: Tensor = Call(arguments, keywords).first
        return x.new_zeros((*x.shape[:-1], self._structure.residual[name]))

    def _capture(
        self,
        name: str,
        call: Call,
        inputs: list[Tensor],
        residual: Tensor | None,
        energy: Tensor | None,
    ) -> Capture:
        module, aligned = self._named[name], name not in self._structure.routed
        if len(inputs) == 1:
            # An expert may get every token of the first batch, and only some of the next.
            aligned = aligned and call.has_rows_of(inputs[0])
            return Capture(inputs[0], rows_of(inputs[0], module), residual, aligned, energy)
        rows = [part for x in inputs if (part := rows_of(x, module)) is not None]
        values = torch.cat([x.flatten() for x in inputs] or [torch.empty(0)])
        return Capture(values, torch.cat(rows) if rows else None, None, False)

    @torch.no_grad()
    def fold(self, group: Group, factors: Tensor) -> tuple[Tensor, dict[str, Tensor]] | None:
        consumers, order = [self._named[name] for name in group], self._structure.order
        if group[0] not in order or any(kind_of(layer) == "conv" for layer in consumers):
            return None
        earlier = {name: self._named[name] for name in order[: order.index(group[0])][-4:]}
        # Scaling by powers of two is exact, so a changed output means that the producer is wrong.
        trial = torch.exp2(torch.arange(len(factors), device=factors.device) % 3 - 1.0)
        width = matrix_of(consumers[0]).shape[1]
        for name, shift in folding.candidates(earlier, width, self._layers):
            module = self._named[name]
            own = {key: f"{name}.{key}" for key, _ in module.named_parameters(recurse=False)}
            if not all(full in self._dtypes for full in own.values()):
                continue  # A parameter is shared with another module.
            place = (type(self._module), order.index(group[0]), order.index(name), shift)
            if place in self._refused:
                continue
            dtypes = {key: self._dtypes[full] for key, full in own.items()}
            _, tried = folding.folded(module, shift, consumers, trial, dtypes)
            if folding.leaves_unchanged(tried, self._probe, self._probed):
                factors, values = folding.folded(module, shift, consumers, factors, dtypes)
                folding.exchange(values)
                if "bias" in own or shift:  # Rounding to the stored dtype has changed the outputs.
                    del self._probed
                changed = own.keys() & ({"bias"} if name in self._layers else {"weight", "bias"})
                stored = {own[k]: getattr(module, k).to(dtypes[k], copy=True) for k in changed}
                return factors, stored
            self._refused.add(place)
        return None

    @cached_property
    def _probed(self) -> list[Tensor]:
        return self._probe()

    def _probe(self) -> list[Tensor]:
        """Return the block's outputs, and those of layers that add to the residual stream.

        A change in such a layer's output could be too small to see in the sum.
        """
        seen: list[Tensor] = []
        joining = {name: self._named[name] for name in self._structure.residual}
        with watching(joining, after=lambda _, output: seen.append(output.clone())):
            output = self._run(self._calls[0], [], whole=True)[1]
        return [*seen, *tensors_in(output)]


class EmbeddingStage(Stage):
    """Calibrates embeddings. ``tied`` gives, for each name, the modules that share its weight.

    An error in a row reaches the loss through the embedding's output. The gradients there take the
    place of the inputs, since their mean outer product is the Hessian across the row's columns.
    """

    chained = foldable = has_inputs = False

    def __init__(self, tied: Mapping[str, list[str]], gradients: Gradients) -> None:
        self._tied, self._gradients = tied, gradients
        self.groups = [(name,) for name in tied]

    def record(self) -> dict[Group, list[Capture]]:
        return {group: list(self.capture(group)) for group in self.groups}

    def capture(self, group: Group) -> Iterator[Capture]:
        for name in self._tied[group[0]]:
            for rows in self._rows.get(name, ()):
                yield Capture(rows, rows.float(), aligned=False)

    def fold(self, group: Group, factors: Tensor) -> None:
        return None

    @cached_property
    def _rows(self) -> dict[str, list[Tensor]]:
        """This is empty for a model that cannot be differentiated. The driver then says so."""
        try:
            return self._gradients.at_outputs()
        except (CalibrationError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return {}
