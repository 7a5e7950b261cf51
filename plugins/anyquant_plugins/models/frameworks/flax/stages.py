"""Runs one part of a Flax model on its own, to capture its layers' inputs and to fold scales."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from anyquant.common.arrays import Array, is_traced
from anyquant.errors import CalibrationError
from anyquant_plugins.models.calibration.bases import Route, scaling
from anyquant_plugins.models.calibration.block_method import Backward, BlockGradients
from anyquant_plugins.models.calibration.routes import RouteFinder
from anyquant_plugins.models.calibration.runner import Capture, Group, Stage
from anyquant_plugins.models.frameworks.calls import Call, EndOfPass
from anyquant_plugins.models.frameworks.flax import kinds, runs
from anyquant_plugins.models.frameworks.flax.runs import Part, Trace
from anyquant_plugins.models.frameworks.flax.wiring import FlaxWiring

_pull_back = jax.jit(lambda backward, gradient: backward(gradient))


def groups_in(trace: Trace, layers: Mapping[str, Any]) -> list[Group]:
    """Group the layers that run once, and read the same rows of one array."""
    inputs = defaultdict(list)
    for name, call, _ in trace:
        if name in layers and not runs.is_lookup(layers[name], call.first):
            inputs[name].append(id(call.first))
    groups = defaultdict[Any, list[str]](list)
    for name, seen in inputs.items():
        is_alone = len(seen) > 1 or kinds.kind_of(layers[name]) != "linear"
        groups[name if is_alone else (*seen, kinds.axes_of(layers[name]).inputs)].append(name)
    return list(map(tuple, groups.values()))


def _residuals(trace: Trace, layers: Collection[str]) -> dict[str, str]:
    """Find each layer whose output is added to an earlier module's input, and name that module."""
    counts, residuals = Counter(name for name, _, _ in trace), {}

    def sample(x: Any) -> Array:
        is_known = isinstance(x, jax.Array) and not is_traced(x) and runs.floats_in(x)
        return np.asarray(x).flat[:: max(x.size // 256, 1) | 1] if is_known else None

    inputs = [sample(call.first) for _, call, _ in trace]
    sums = {
        x.tobytes() for x in (*inputs, *map(sample, runs.floats_in(trace[0][2]))) if x is not None
    }
    for place, (name, _, y) in enumerate(trace):
        if name in layers and counts[name] == 1 and (added := sample(y)) is not None:
            for (owner, call, _), x in zip(trace[:place], inputs, strict=False):
                fits = x is not None and counts[owner] == 1 and call.first.shape == y.shape
                if fits and x.any() and added.any() and (x + added).tobytes() in sums:
                    residuals[name] = owner
    return residuals


class FlaxStage(Stage):
    """A block with its inputs in the original model (``originals``) and the quantized (``calls``).

    ``originals`` is None for the layers outside every block, where ``part`` is the whole model.
    The modules that ``fixed`` names are shared, so only their quantization may change them.
    """

    def __init__(
        self,
        part: Part,
        names: Collection[str],
        originals: list[Call] | None,
        calls: list[Call],
        fixed: Collection[str],
    ) -> None:
        self._part, self._originals, self._calls = part, originals or calls, calls
        self._layers, self._fixed = {name: part.modules[name] for name in names}, fixed
        trace = part.trace(calls[0])
        self.groups = groups_in(trace, self._layers)
        self.chained = self.foldable = originals is not None
        counts = Counter(name for name, _, _ in trace)
        self._repeated = {name for name in names if counts[name] > 1}
        alone = [group[0] for group in self.groups if len(group) == 1 and self.chained]
        self._residuals = _residuals(trace, alone)
        self._differentiated = part.compiled(self._with_gradients)

    def record(self) -> dict[Group, list[Capture]]:
        batches = [self._run(call, self.groups) for call in self._originals]
        return {group: [batch[group] for batch in batches] for group in self.groups}

    def capture(self, group: Group) -> Iterator[Capture]:
        return (self._run(call, [group], group[0])[group] for call in self._calls)

    def _run(
        self, call: Call, groups: list[Group], last: str | None = None
    ) -> dict[Group, Capture]:
        """Capture the groups on one batch. The run may end at the input of ``last``."""
        leaders = [group[0] for group in groups]
        owners = {name: self._residuals[name] for name in leaders if name in self._residuals}
        inputs, outputs = defaultdict[str, list[Array]](list), {}

        def note(name: str, forward: Callable[..., Any], given: Call) -> Any:
            if not runs.is_lookup(self._part.modules[name], given.first):
                runs.send(inputs[name].append, given.first)
                if name == last and name not in self._repeated and not is_traced(given.first):
                    raise EndOfPass
            output = given.on(forward)
            if name in owners:
                outputs[name] = output
            return output

        def captured(name: str) -> Capture:
            seen, layer = inputs[name], self._layers[name]
            parts = [x for x in (kinds.input_rows(x, layer) for x in seen) if x is not None]
            rows = np.concatenate(parts) if parts else None
            if len(seen) != 1:  # The calls of a mapped layer arrive in no fixed order.
                values = np.concatenate([np.empty(0), *map(np.ravel, seen)], dtype=np.float32)
                return Capture(values, rows, aligned=False)
            residual = energy = None
            if name in owners:
                axes = kinds.axes_of(layer).outputs
                residual = kinds.as_rows(inputs[owners[name]][0], axes)
                if name in outputs:
                    energy = np.mean((residual + kinds.as_rows(outputs[name], axes)) ** 2, axis=1)
            return Capture(np.asarray(seen[0], np.float32), rows, residual, True, energy)

        self._part.run(call, {*leaders, *owners.values()}, note)
        return {group: captured(group[0]) for group in groups}

    @cached_property
    def _wiring(self) -> FlaxWiring | None:
        try:
            return FlaxWiring(self._part, self._calls[0], self._fixed)
        except CalibrationError:  # A block that cannot be traced is quantized without factors.
            return None

    def fold(self, group: Group, factors: Array) -> tuple[Array, dict[str, Array]] | None:
        if (wiring := self._wiring) is None or not wiring.nodes.keys() >= set(group):
            return None
        reader, finder = wiring.nodes[group[0]], RouteFinder(wiring)
        # A convolution has a column for each position of its kernel, and those share a channel.
        positions = len(factors) // reader.inputs
        if positions > 1:
            factors = np.exp(np.log(factors).reshape(-1, positions).mean(1))
        producers = [name for name in wiring.nodes if name in reader.sources]
        for name in reversed(producers[-4:]):
            node, route = wiring.nodes[name], Route((name,), group, reader.inputs, 1)
            if node.outputs != reader.inputs or not (node.kind == "norm" or name in self._layers):
                continue
            # Scaling by powers of two is exact, so a changed output shows a wrong producer.
            trial = np.exp2(np.arange(len(factors), dtype=np.float32) % 3 - 1)
            if finder.changed_output(scaling(route, trial), [name]):
                continue
            if node.kind == "norm":  # The factors follow the gain's rounding to its own dtype.
                dtype = next(iter(kinds.parameters_of(self._part.modules[name]).values())).dtype
                gain = wiring.read(name).weight.ravel()
                with np.errstate(all="ignore"):
                    factors = gain / (gain / factors).astype(dtype).astype(np.float32)
                factors = np.where(np.isfinite(factors) & (factors > 0), factors, np.float32(1))
            wiring.apply(scaling(route, factors))
            changed = wiring.parameters(name, wiring.read(name))
            if node.kind != "norm":
                changed = {key: x for key, x in changed.items() if key.endswith(".bias")}
            return np.repeat(factors, positions), changed
        return None

    def bias(self, name: str) -> Array | None:
        bias = None if name in self._fixed else kinds.parameters_of(self._layers[name]).get("bias")
        return None if bias is None else np.array(bias[...], np.float32).ravel()

    def set_bias(self, name: str, bias: Array) -> dict[str, Array]:
        kinds.store(variable := self._layers[name].bias, bias)
        return {f"{name}.bias": variable[...]}

    def examples(self) -> tuple[list[Array], list[Array]]:
        if not self.chained:
            return [], []
        outputs = (runs.prediction(self._part.run(call)) for call in self._originals)
        return (
            [np.asarray(call.first) for call in self._calls],
            [np.asarray(x, np.float32) for x in outputs],
        )

    def differentiate(
        self, batch: int, weights: Mapping[str, Array], biases: Mapping[str, Array], rough: bool
    ) -> tuple[Array, Backward]:
        output, pull = self._differentiated(self._calls[batch], dict(weights), dict(biases))

        def backward(gradient: Array) -> BlockGradients:
            gradients = _pull_back(pull, np.asarray(gradient, np.float32))
            return BlockGradients(*jax.tree.map(np.asarray, gradients))

        return np.asarray(output), backward

    def _with_gradients(self, part: Part, call: Call, *arrays: Any) -> Any:
        return jax.vjp(partial(self._output, part, call), *arrays)

    def _output(self, part: Part, call: Call, weights: Any, biases: Any) -> Array:
        values = {(name, "bias"): bias for name, bias in biases.items()}
        for name, matrix in weights.items():
            layer = self._layers[name]
            weight = kinds.as_weight(matrix, layer, kinds.weight_of(layer).shape)
            values[name, kinds.weight_key(layer)] = weight
        return runs.prediction(part.run(call, values=values)).astype(np.float32)
