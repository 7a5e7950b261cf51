"""Runs a Flax model on calibration batches, block by block. The methods get NumPy arrays."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from anyquant.common.arrays import Array, is_traced
from anyquant.errors import CalibrationError
from anyquant_plugins.models.calibration.gradient_statistics import (
    ENOUGH_ROWS,
    EmbeddingStage,
    OutputHessians,
    TokenImportances,
)
from anyquant_plugins.models.calibration.runner import Group, Runner, Sensitivity, Stage
from anyquant_plugins.models.frameworks.calls import Call, EndOfPass
from anyquant_plugins.models.frameworks.flax import kinds, runs
from anyquant_plugins.models.frameworks.flax.gradients import backpropagate
from anyquant_plugins.models.frameworks.flax.runs import Part
from anyquant_plugins.models.frameworks.flax.stages import FlaxStage, groups_in
from anyquant_plugins.models.frameworks.flax.wiring import FlaxWiring


class FlaxRunner(Runner):
    def __init__(self, model: Any, batches: Sequence[Any]) -> None:
        self._modules, self._calls = kinds.modules_of(model), list(map(runs.call_of, batches))
        self._model = Part(model, self._modules)
        owned = {n: kinds.parameters_of(module).values() for n, module in self._modules.items()}
        uses = Counter(id(x) for own in owned.values() for x in own)
        self._tied = {name for name, own in owned.items() if any(uses[id(x)] > 1 for x in own)}

    def weight(self, name: str) -> Array:
        return np.array(kinds.matrix_of(self._modules[name]), np.float32, order="C")

    def dtype(self, name: str) -> str:
        return str(kinds.weight_of(self._modules[name]).dtype)

    def set_weight(self, name: str, matrix: Array) -> None:
        variable = kinds.weight_of(layer := self._modules[name])
        kinds.store(variable, kinds.as_weight(matrix, layer, variable.shape))

    def wiring(self) -> FlaxWiring:
        return FlaxWiring(self._model, self._calls[0], self._tied)

    def groups(self, names: Collection[str]) -> list[Group]:
        return groups_in(self._model.trace(self._calls[0]), {n: self._modules[n] for n in names})

    def stages(self, names: Collection[str]) -> Iterator[Stage]:
        products, repeated, blocks, linked = self._survey(names)
        parts = {block: Part(self._modules[block], self._modules) for block in blocks}
        inside = {
            block: [name for name in part.modules if name in products and name not in repeated]
            for block, part in parts.items()
        }
        fixed = self._tied | repeated
        given = [self._arguments(call, blocks, linked) for call in self._calls]
        if any(own.keys() != parts.keys() for own in given):  # The batches take different paths.
            parts, inside = {}, {}
        if tables := [
            n for n in names if n not in products and kinds.kind_of(self._modules[n]) == "embedding"
        ]:
            yield EmbeddingStage({n: [n] for n in tables}, partial(self._at_outputs, tables))
        if outside := products.difference(*inside.values()):
            yield FlaxStage(
                self._model, outside, None if parts else self._calls, self._calls, fixed
            )
        before = now = list[Any]()
        for block, part in parts.items():
            originals = [own.pop(block) for own in given]
            if block in linked:
                calls = list(map(Call.with_first, originals, now))
                originals = list(map(Call.with_first, originals, before))
            else:
                calls = [self._arguments(call, [block], ())[block] for call in self._calls]
            feeds = block in linked.values()
            before = [runs.prediction(part.run(call)) for call in originals if feeds]
            yield FlaxStage(part, inside[block], originals, calls, fixed)
            now = [runs.prediction(part.run(call)) for call in calls if feeds]

    def _survey(
        self, names: Collection[str]
    ) -> tuple[set[str], set[str], list[str], dict[str, str]]:
        """Return the layers that multiply, the modules that run twice, the blocks and their links.

        A block is an outermost module that holds layers, runs once, and has a sibling of its class.
        It is linked to the block before it if that one's output is its input.
        """
        trace, modules = self._model.trace(self._calls[0]), self._modules
        products = {n for group in groups_in(trace, {n: modules[n] for n in names}) for n in group}
        counts = Counter(name for name, _, _ in trace)
        families = {name: (name.rpartition(".")[0], type(modules[name])) for name in counts if name}
        sizes = Counter(families.values())
        holders = {n.rsplit(".", up)[0] for n in products for up in range(1, n.count(".") + 1)}
        blocks, linked, covered, latest = list[str](), {}, set[int](), list[Array]()
        for name, call, output in trace:
            is_block = name in holders and counts[name] == 1 and sizes[families[name]] > 1
            is_eager = isinstance(call.first, jax.Array) and not is_traced(call.first)
            if (
                is_block
                and is_eager
                and runs.floats_in(output)
                and id(modules[name]) not in covered
            ):
                if latest and call.first is latest[0]:
                    linked[name] = blocks[-1]
                blocks.append(name)
                covered.update(map(id, kinds.modules_of(modules[name]).values()))
                latest = [runs.prediction(output)]
        return products, {name for name in counts if counts[name] > 1}, blocks, linked

    def _arguments(self, call: Call, blocks: list[str], linked: Collection[str]) -> dict[str, Call]:
        """Return the blocks' calls, without the inputs that running an earlier block will give."""
        calls = {}

        def note(name: str, forward: Callable[..., Any], given: Call) -> Any:
            calls[name] = given.with_first(None) if name in linked else given
            if len(calls) == len(blocks):
                raise EndOfPass
            return given.on(forward)

        if blocks:
            self._model.run(call, blocks, note)
        return calls

    def inputs(self, names: Collection[str]) -> Iterator[tuple[str, Array]]:
        """Yield each input that the named layers get."""
        seen: list[tuple[str, Array]] = []

        def note(name: str, forward: Callable[..., Any], given: Call) -> Any:
            runs.send(lambda x: seen.append((name, np.asarray(x))), given.first)
            return given.on(forward)

        for call in self._calls:
            self._model.run(call, names, note)
            yield from seen
            seen.clear()

    def outputs(self) -> Iterator[dict[str, Array]]:
        for result in map(self._model.run, self._calls):
            if not isinstance(result, Mapping):
                name = "output" if runs.logits_of(result) is None else "logits"
                result = {name: runs.prediction(result)}
            yield {
                str(name): np.asarray(x, np.float32)
                for name, x in result.items()
                if isinstance(x, jax.Array) and runs.floats_in(x) and name != "loss"
            }

    def sensitivities(self, names: Collection[str]) -> Mapping[str, Sensitivity]:
        """A tied weight's sensitivity is the sum of those of the layers that share it."""
        owners = {id(kinds.weight_of(self._modules[name])): name for name in names}
        weights = {n: id(kinds.weight_of(m)) for n, m in self._modules.items() if kinds.kind_of(m)}
        users = {name: owners[weight] for name, weight in weights.items() if weight in owners}
        rows, columns, scale = defaultdict[str, Array](int), defaultdict[str, Array](int), 0.0
        for seen, divisor in backpropagate(self._model, self._calls, users, ENOUGH_ROWS):
            scale += divisor
            for user, x, gradient in seen:
                name, layer, outputs = users[user], self._modules[user], gradient**2
                if runs.is_lookup(layer, x):  # Any row may be looked up in other data.
                    count = kinds.weight_of(layer).shape[0]
                    rows[name] += np.full(count, outputs.sum() / count)
                    columns[name] += outputs.sum(0)
                elif (inputs := kinds.input_rows(x, layer)) is not None:
                    rows[name] += (inputs**2).sum(1) @ outputs
                    columns[name] += outputs.sum(1) @ inputs**2
        scale = scale if 0 < scale < math.inf else 1.0
        return {
            name: Sensitivity(own / own.sum(), columns[name] / scale)
            for name, own in rows.items()
            if 0 < own.sum() < math.inf
        }

    def _gradients(self, names: Collection[str], enough: float) -> Iterator[tuple[str, Array]]:
        for seen, _ in backpropagate(self._model, self._calls, names, enough):
            yield from ((n, rows) for n, x, rows in seen if not runs.is_lookup(self._modules[n], x))

    def _at_outputs(self, tables: list[str]) -> dict[str, list[Array]]:
        gradients = defaultdict(list)
        with suppress(CalibrationError):  # The driver says which embeddings got no data.
            for seen, _ in backpropagate(self._model, self._calls, tables, ENOUGH_ROWS):
                for name, _, rows in seen:
                    gradients[name].append(rows)
        return gradients

    def output_hessians(self, names: Collection[str]) -> Mapping[str, list[Array]]:
        sums = OutputHessians()
        for name, rows in self._gradients(names, 2 * ENOUGH_ROWS):
            sums.add(name, rows)
        return sums.finite()

    def token_importances(self, names: Collection[str]) -> Mapping[str, list[Array]]:
        norms = TokenImportances()
        for name, rows in self._gradients(names, math.inf):
            norms.add(name, rows)
        return norms.of_every_batch(len(self._calls))
