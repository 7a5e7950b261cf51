"""Runs one part of a model on its own, to capture its layers' inputs and to fold scales."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from anyquant_backends.torch.internals import pytree
from anyquant_plugins.models.calibration.block_method import Backward
from anyquant_plugins.models.calibration.runner import Capture, Group, Stage
from anyquant_plugins.models.frameworks.calls import EndOfPass
from anyquant_plugins.models.frameworks.torch import folding
from anyquant_plugins.models.frameworks.torch.block_gradients import differentiate, prediction
from anyquant_plugins.models.frameworks.torch.kinds import channel_axis, kind_of, rows_of, weight_of
from anyquant_plugins.models.frameworks.torch.shelf import release_freed, shelved
from anyquant_plugins.models.frameworks.torch.structure import (
    Call,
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
    ``dtypes`` has the stored dtype of each parameter that may change. ``is_whole`` says that a
    model has no blocks, so that this stage can be tuned as one.
    """

    is_whole = False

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
                rows, residual = self.shelved((capture.rows, capture.residual))
                captures[group].append(capture._replace(values=rows, rows=rows, residual=residual))
            if self.chained:  # A whole model's logits would take gigabytes.
                self.original_outputs.append(self.shelved(output))
        return captures

    def shelved(self, x: Any) -> Any:
        return pytree.tree_map_only(Tensor, partial(shelved, batches=len(self._calls)), x)

    def capture(self, group: Group) -> Iterator[Capture]:
        whole = group[0] in self._structure.routed  # Such a layer may run twice, or never.
        if group in self._experts:
            yield from self._capture_experts(group)
            return
        for number, call in enumerate(self._calls):
            with self._reusing(self.groups[: self.groups.index(group)], number):
                captured = self._run(call, [group], whole)[0][group]
            yield captured
        release_freed(self._module)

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
                outputs.append(self.shelved(self._run(call, [], whole=True)[1]))
            del self._finished[number]
        return outputs

    def input_mean(self, group: Group, capture: Capture) -> Tensor | None:
        module, x = self._named[group[0]], capture.values
        if capture.rows is not None or x.ndim < 2:
            return super().input_mean(group, capture)
        # Each group of a convolution's filters reads its own channels.
        (outputs, inputs, *kernel) = weight_of(module).shape
        means = x.movedim(channel_axis(module), 0).flatten(1).mean(1).reshape(-1, inputs)
        means = means.repeat_interleave(outputs // len(means), 0)
        return torch.repeat_interleave(means, math.prod(kernel), 1)

    def _bias_holder(self, name: str) -> tuple[str, Tensor, int] | None:
        """Return the name of the tensor that shifts a layer's outputs, the tensor, and its sign."""
        places = [(name, "bias", 1), (self._structure.batch_norms.get(name), "running_mean", -1)]
        for owner, key, sign in places:
            if owner is not None and (full := f"{owner}.{key}".lstrip(".")) in self._dtypes:
                return full, getattr(self._named[owner], key), sign
        return None

    def bias(self, name: str) -> Tensor | None:
        holder = self._bias_holder(name)
        return None if holder is None else holder[1].detach().float() * holder[2]

    def set_bias(self, name: str, bias: Tensor) -> dict[str, Tensor]:
        holder = self._bias_holder(name)
        assert holder is not None
        full, tensor, sign = holder
        folding.exchange({tensor: (stored := (bias * sign).to(self._dtypes[full]))})
        return {full: stored}

    def examples(self) -> tuple[list[Tensor], list[Tensor]]:
        if not (self.chained or self.is_whole):
            return [], []
        outputs = self.original_outputs or [
            self._run(call, [], True)[1] for call in self._originals
        ]
        self.original_outputs = outputs
        return [call.first for call in self._calls], [prediction(x).float() for x in outputs]

    def differentiate(
        self, batch: int, weights: Mapping[str, Tensor], biases: Mapping[str, Tensor], rough: bool
    ) -> tuple[Tensor, Backward]:
        call, now = _with_copied_input(self._calls[batch]), {n: self.bias(n) for n in biases}
        return differentiate(self._module, call, self._layers, weights, biases, now, rough)

    def forget(self) -> None:
        self._finished.clear()

    def _reusing(self, done: list[Group], batch: int) -> AbstractContextManager[None]:
        """Cache the outputs of modules that are already quantized, as later runs repeat them."""
        kept, routed = self._finished[batch], self._structure.routed

        def remembering(name: str, forward: Forward) -> Forward:
            def once(*arguments: Any, **keywords: Any) -> Any:
                if name in kept:
                    return copied(kept[name])
                kept[name] = self.shelved(result := forward(*arguments, **keywords))
                for inner in [key for key in kept if key != name and within(key, name)]:
                    del kept[inner]
                return copied(result)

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
        if group[0] not in order:
            return None
        # A convolution has a column for each position of its kernel, and those share a channel.
        positions = math.prod(getattr(consumers[0], "kernel_size", ()))
        if positions > 1:
            factors = factors.reshape(-1, positions).log().mean(1).exp()
        earlier = {name: self._named[name] for name in order[: order.index(group[0])][-4:]}
        # Scaling by powers of two is exact, so a changed output means that the producer is wrong.
        trial = torch.exp2(torch.arange(len(factors), device=factors.device) % 3 - 1.0)
        for name, shift in folding.candidates(earlier, len(factors), self._layers):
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
                return factors.repeat_interleave(positions), stored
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
