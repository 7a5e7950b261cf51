"""The conformance check for a rewrite, on a small language model with a wiring of its own."""

from collections.abc import Mapping
from typing import Any

from anyquant.common.arrays import Array, clamp, namespace
from anyquant.dispatch.lookup import host
from anyquant.methods.lookup import method_name
from anyquant.ops.quantization import fake_quantize
from anyquant.scheme import Scheme
from anyquant.testing import rules, samples
from anyquant.testing.libraries import on_any_library
from anyquant.testing.rules import require, rule, squared_error
from anyquant_plugins.models.calibration.chain import Chain
from anyquant_plugins.models.calibration.conformance.common import Loans, step_of
from anyquant_plugins.models.calibration.rewrite import Rewrite, checked_rewriting
from anyquant_plugins.models.calibration.wiring import Edits, Node, Weights, Wiring

_USUAL, _DEAD, _BARE = "a usual model", "channels that are all zero", "a model without streams"
# A rewrite may trade the weights' precision for the activations', but not ruin it.
_WORST = 4

# The width is no power of two, and two query heads share each head of keys and values.
_TOKENS, _WIDTH, _HEAD, _SHARED, _HIDDEN = 20, 48, 12, 24, 80
_NODES = {
    "embedding": Node("embedding", _TOKENS, _WIDTH, frozenset(), tied=("head",)),
    "first_norm": Node("norm", _WIDTH, _WIDTH, frozenset({"embedding"})),
    "query": Node("layer", _WIDTH, _WIDTH, frozenset({"first_norm"}), _HEAD),
    "key": Node("layer", _WIDTH, _SHARED, frozenset({"first_norm"}), _HEAD),
    "value": Node("layer", _WIDTH, _SHARED, frozenset({"first_norm"}), _HEAD),
    "output": Node("layer", _WIDTH, _WIDTH, frozenset({"query", "key", "value"})),
    "second_norm": Node("norm", _WIDTH, _WIDTH, frozenset({"embedding", "output"})),
    "up": Node("layer", _WIDTH, _HIDDEN, frozenset({"second_norm"})),
    "down": Node("layer", _HIDDEN, _WIDTH, frozenset({"up"})),
    "last_norm": Node("norm", _WIDTH, _WIDTH, frozenset({"embedding", "output", "down"})),
    "head": Node("layer", _WIDTH, _TOKENS, frozenset({"last_norm"}), tied=("embedding",)),
}


@on_any_library
def check_rewrite(
    method: str | Rewrite | type[Rewrite],
    schemes: samples.Schemes = ("int8-row", "int4-g16"),
    *,
    backend: str = "numpy",
    **options: Any,
) -> None:
    """Check that a rewrite keeps a model's function, and leaves weights that can be rounded.

    Args:
        method: a ``Rewrite`` class or object, or its registered name.
        schemes: the schemes that the rewritten layers are rounded to.
        backend: the backend, or any Array API library, whose arrays are used.
        **options: the method's options.

    Raises:
        ConformanceError: the rewrite breaks a rule, which the message names.
    """
    chain = Chain((step_of(method, "rewrites", "rewrite", options),))
    listed = samples.schemes_from(schemes)
    for case in (_USUAL, _DEAD, _BARE):
        model, subject = SmallModel(case, backend), f"method {method_name(method)!r} on {case}"
        with rule("keeps the function", subject):
            edits = checked_rewriting(chain, model, []).edits
        with rule("input unmodified", subject):
            model.loans.require_unmodified()
        if case != _USUAL:
            continue
        with rule("changes a stream", subject):
            require(edits, "it neither scales nor rotates any, so nothing was checked")
        with rule("deterministic", subject):
            values = model.values(edits)
            again = model.values(checked_rewriting(chain, model, []).edits)
            for name in values:
                rules.require_same(again[name].weight, values[name].weight, f"the weight of {name}")
        for scheme in listed:
            with rule("can be rounded", f"{subject} under {scheme}"):
                ours, usual = (_rounding_error(own, scheme) for own in (values, model.values({})))
                require(ours <= _WORST * usual, f"the error grows {ours / (usual or 1):.3g} times")


class SmallModel(Wiring):
    """A decoder layer between an embedding and its tied head, or else the embedding alone.

    The edits work on arrays of the library. The model itself runs on the host.
    """

    def __init__(self, case: str, backend: str) -> None:
        alone = {"embedding": _NODES["embedding"]._replace(tied=())}
        self.nodes, self.loans = alone if case == _BARE else _NODES, Loans(backend)
        self._host = {name: _initial(name, case == _DEAD) for name in self.nodes}
        self._lent = {
            name: Weights(*(self.loans.lend(x, f"a parameter of {name}") for x in values))
            for name, values in self._host.items()
        }

    def read(self, name: str) -> Weights:
        return self._lent[name]

    def values(self, edits: Edits) -> dict[str, Weights]:
        """Return every node's edited values, on the host."""
        return self._host | {
            name: Weights(*(x if x is None else host().adopt(x) for x in self.edited(name, edits)))
            for name in edits
        }

    def probe(self, edits: Edits) -> Mapping[str | int, Array]:
        return _forward(self.values(edits))

    def parameters(self, name: str, values: Weights) -> Mapping[str, Array]:
        return {f"{name}.{part}": x for part, x in values._asdict().items() if x is not None}

    def apply(self, edits: Edits) -> None:
        self._host = self.values(edits)
        self._lent = {name: self.edited(name, edits) for name in self.nodes}


def _initial(name: str, has_dead_channels: bool) -> Weights:
    if name == "head":
        table = _initial("embedding", has_dead_channels).weight
        return Weights(namespace(table).permute_dims(table, (0, 2, 1, 3)), None)
    node, seed = _NODES[name], list(_NODES).index(name)
    if node.kind == "norm":
        weight = samples.noise((1, node.outputs, 1, 1), seed, spread=0.2, centre=1)
    else:
        weight = samples.noise((1, node.outputs, node.inputs, 1), seed, spread=node.inputs**-0.5)
        weight[:, :, ::7, :] *= 3
    if has_dead_channels:
        weight[:, 1, :, :], weight[:, :, 2:3, :] = 0, 0
    has_bias = name in ("value", "up", "down")
    return Weights(weight, samples.noise((node.outputs,), 99, spread=0.1) if has_bias else None)


def _forward(values: Mapping[str, Weights]) -> dict[str | int, Array]:
    x = values["embedding"].weight[0, :, :, 0].T
    xp = namespace(x)
    outputs: dict[str | int, Array] = {"embedding": x}
    if len(values) == 1:
        return {**outputs, 0: x}

    def run(name: str, x: Array) -> Array:
        weight, bias = values[name].weight[0, :, :, 0], values[name].bias
        if _NODES[name].kind == "norm":
            y = x / xp.sqrt(xp.mean(x * x, axis=1, keepdims=True) + 1e-6) * weight[:, 0]
        else:
            y = x @ weight.T
        outputs[name] = y if bias is None else y + bias
        return outputs[name]

    def heads(name: str, x: Array) -> Array:
        split = xp.permute_dims(xp.reshape(run(name, x), (_TOKENS, -1, _HEAD)), (1, 0, 2))
        return xp.repeat(split, _WIDTH // _NODES[name].outputs, axis=0)

    normed = run("first_norm", x)
    query, key, value = (heads(name, normed) for name in ("query", "key", "value"))
    scores = query @ xp.matrix_transpose(key) / _HEAD
    shares = xp.exp(scores - xp.max(scores, axis=2, keepdims=True))
    mixed = (shares / xp.sum(shares, axis=2, keepdims=True)) @ value
    x = x + run("output", xp.reshape(xp.permute_dims(mixed, (1, 0, 2)), x.shape))
    x = x + run("down", clamp(run("up", run("second_norm", x)), low=0))
    outputs[0] = run("head", run("last_norm", x))
    return outputs


def _rounding_error(values: Mapping[str, Weights], scheme: Scheme) -> float:
    rounded = dict(values)
    for name in (name for name, node in _NODES.items() if node.kind == "layer"):
        matrix = fake_quantize(values[name].weight[0, :, :, 0], scheme, backend="numpy")
        rounded[name] = values[name]._replace(weight=matrix[None, :, :, None])
    return squared_error(_forward(values)[0], _forward(rounded)[0])
