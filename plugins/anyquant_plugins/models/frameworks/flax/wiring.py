"""Reads from a Flax model's jaxpr how its modules are joined, and edits them."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax import ad_checkpoint

from anyquant.common.arrays import Array
from anyquant.errors import CalibrationError
from anyquant_plugins.models.calibration.wiring import Edits, Node, Weights, Wiring
from anyquant_plugins.models.frameworks.calls import Call
from anyquant_plugins.models.frameworks.flax import kinds
from anyquant_plugins.models.frameworks.flax.runs import Part, floats_in, is_lookup

_PROBED_VALUES = 4096
_READS, _WRITES = "anyquant reads ", "anyquant writes "
Sources = frozenset[str]
_labelled: Any = ad_checkpoint.checkpoint_name


class FlaxWiring(Wiring):
    """The modules that ``fixed`` names cannot be changed."""

    def __init__(self, part: Part, call: Call, fixed: Collection[str]) -> None:
        self._part, self._call, self._keys = part, call, dict[str, str]()
        owners = {name: own for name, own in part.modules.items() if kinds.parameters_of(own)}
        for name, module in owners.items():
            if name not in fixed and (key := _weight_key(module)):
                self._keys[name] = key
        self._sources, self._head_sizes = dict[str, Sources](), dict[str, int]()
        self._shapes, ran = dict[str, tuple[int, ...]](), Counter[str]()

        def mark(name: str, forward: Callable[..., Any], given: Call) -> Any:
            ran[name] += 1
            attends = kinds.kind_of(owners[name]) == "embedding"
            if name not in self._keys or (attends and not is_lookup(owners[name], given.first)):
                return given.on(forward)
            given = given.with_first(_labelled(given.first, _READS + name))
            return _labelled(given.on(forward), _WRITES + name)

        try:
            graph = jax.make_jaxpr(lambda: floats_in(part.run(call, owners, mark)))()
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise CalibrationError(
                f"a rewrite needs a model that runs under jit: {error}"
            ) from error
        self._follow(graph.jaxpr, [])
        self.nodes, self.unreached = {}, owners.keys() - ran.keys()
        for name, sources in self._sources.items():
            module = owners[name]
            groups, outputs, inputs, _ = self.read(name).weight.shape
            kind: Any = {None: "norm", "embedding": "embedding"}.get(kinds.kind_of(module), "layer")
            head_size = self._head_sizes.get(name) if kinds.kind_of(module) != "conv" else None
            if kind == "layer" and len(rows := kinds.axes_of(module).rows) > 1:
                head_size = module.kernel.shape[rows[-1]]
            self.nodes[name] = Node(kind, groups * inputs, groups * outputs, sources, head_size)

    def _follow(self, graph: Any, inputs: list[Sources]) -> list[Sources]:
        """Return the nearest nodes that each of the graph's outputs is computed from."""
        marks = dict(zip(map(id, graph.invars), inputs, strict=True))
        for step in graph.eqns:
            given = [marks.get(id(x), Sources()) for x in step.invars]
            sources, label = Sources().union(*given), str(step.params.get("name"))
            results, inner = [sources] * len(step.outvars), step.params.get("jaxpr")
            inner = getattr(inner, "jaxpr", inner)
            if label.startswith(_READS):
                name = label.removeprefix(_READS)
                self._sources[name] = self._sources.get(name, sources) | sources
            elif label.startswith(_WRITES):
                results = [Sources([name := label.removeprefix(_WRITES)])]
                self._shapes[name] = step.outvars[0].aval.shape
            elif inner and (len(inner.invars), len(inner.outvars)) == (len(given), len(results)):
                results = self._follow(inner, given)
            elif step.primitive.name == "reshape" and len(sources) == 1:
                shape = step.outvars[0].aval.shape
                if shape and shape[:-2] == self._shapes[min(sources)][:-1]:
                    self._head_sizes.setdefault(min(sources), shape[-1])
            marks.update(zip(map(id, step.outvars), results, strict=True))
        return [marks.get(id(x), Sources()) for x in graph.outvars]

    def read(self, name: str) -> Weights:
        module = self._part.modules[name]
        own = {
            key: np.asarray(x[...], np.float32) for key, x in kinds.parameters_of(module).items()
        }
        weight, kind = own[self._keys[name]], kinds.kind_of(module)
        groups = module.feature_group_count if kind == "conv" else 1
        matrix = weight[:, None] if kind is None else kinds.as_matrix(weight, module)
        matrix = matrix.T if kind == "embedding" else matrix
        inputs = weight.shape[-2] if kind == "conv" else matrix.shape[1]
        bias = own["bias"].ravel() if "bias" in own else None
        return Weights(matrix.reshape(groups, len(matrix) // groups, inputs, -1), bias)

    def _arrays(self, name: str, values: Weights) -> dict[str, Array]:
        module, key = self._part.modules[name], self._keys[name]
        weight, kind = values.weight, kinds.kind_of(module)
        if kind is not None:
            matrix = weight[0, :, :, 0].T if kind == "embedding" else weight
            weight = kinds.as_weight(matrix, module, vars(module)[key].shape)
        own = {key: weight, "bias": values.bias}
        return {k: x.reshape(vars(module)[k].shape) for k, x in own.items() if x is not None}

    def parameters(self, name: str, values: Weights) -> dict[str, Array]:
        return {f"{name}.{key}": x for key, x in self._arrays(name, values).items()}

    def _new_values(self, edits: Edits) -> dict[tuple[str, str], Array]:
        arrays = {name: self._arrays(name, self.edited(name, edits)) for name in edits}
        return {(name, key): x for name, own in arrays.items() for key, x in own.items()}

    def probe(self, edits: Edits) -> dict[str | int, Array]:
        seen: dict[str | int, Array] = {}
        values = self._new_values(edits)
        for (name, key), x in values.items():  # A value that float16 cannot store must show.
            if vars(self._part.modules[name])[key].dtype == np.float16:
                values[name, key] = np.where(abs(x) <= np.finfo(np.float16).max, x, np.nan)

        def note(key: str | int, x: Array) -> None:
            if not isinstance(x, jax.core.Tracer):
                seen[key] = np.asarray(x, np.float32).flat[:: max(x.size // _PROBED_VALUES, 1) | 1]

        def watch(name: str, forward: Callable[..., Any], given: Call) -> Any:
            for x in floats_in(output := given.on(forward))[:1]:
                note(name, x)
            return output

        output = self._part.run(self._call, self.nodes, watch, values, widens=True)
        for number, x in enumerate(floats_in(output)):
            note(number, x)
        return seen

    def apply(self, edits: Edits) -> None:
        for name, own in edits.items():
            for (_, key), x in self._new_values({name: own}).items():
                kinds.store(vars(self._part.modules[name])[key], x)


def _weight_key(module: Any) -> str | None:
    """Return the name of the weight, if the module is a layer or may be a norm."""
    own = kinds.parameters_of(module)
    if len(keys := own.keys() - {"bias"}) != 1:
        return None
    weight, key = own[min(keys)], min(keys)
    if kinds.kind_of(module):
        return None if kinds.obstacle_of(module) else key
    return key if weight.ndim == 1 and own.get("bias", weight).shape == weight.shape else None
