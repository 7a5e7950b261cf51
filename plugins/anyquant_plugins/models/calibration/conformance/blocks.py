"""The conformance check for a block method, on a small block with a handwritten backward pass."""

from collections.abc import Mapping
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.methods.lookup import method_name
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor
from anyquant.testing import rules, samples
from anyquant.testing.libraries import on_any_library
from anyquant.testing.rules import require, rule, squared_error
from anyquant_plugins.models.calibration.block_method import (
    Backward,
    Block,
    BlockGradients,
    BlockLayer,
    BlockMethod,
    checked_tuning,
)
from anyquant_plugins.models.calibration.chain import Step
from anyquant_plugins.models.calibration.conformance.common import SCHEMES, Loans, step_of

_USUAL, _DEAD, _HEAD = "a usual block", "zero inputs and a row of zeros", "a block without batches"
# A method starts from quantized layers, so it has no reason to return much worse ones.
_WORST = 1.1

Arrays = Mapping[str, Array]


@on_any_library
def check_block_method(
    method: str | BlockMethod | type[BlockMethod],
    schemes: samples.Schemes = SCHEMES,
    *,
    backend: str = "numpy",
    **options: Any,
) -> None:
    """Check that a block method does not harm a block's output, and copes with degenerate blocks.

    Args:
        method: a ``BlockMethod`` class or object, or its registered name.
        schemes: the schemes to check it under.
        backend: the backend, or any Array API library, whose arrays are used.
        **options: the method's options.

    Raises:
        ConformanceError: the method breaks a rule, which the message names.
    """
    step = step_of(method, "block_methods", "tune", options)
    for scheme in samples.schemes_from(schemes):
        for case in (_USUAL, _DEAD, _HEAD):
            subject = f"method {method_name(method)!r} under {scheme} on {case}"
            _check_case(step, SmallBlock(scheme, case, backend), subject, case == _USUAL)


def _check_case(step: Step, small: "SmallBlock", subject: str, is_usual: bool) -> None:
    with rule("valid layers", subject):
        weights, bias = small.tuned_by(step.made())
    with rule("input unmodified", subject):
        small.require_unmodified()
    if not is_usual:
        return
    with rule("deterministic", subject):
        again = small.tuned_by(step.made())
        rules.require_same_arrays({**again[0], "bias": again[1]}, {**weights, "bias": bias})
    with rule("keeps the outputs", subject):
        growth = small.error(weights, bias) / (small.error(small.rounded, small.bias) or 1)
        require(growth <= _WORST, f"the block's squared error grows {growth:.3g} times")


class SmallBlock:
    """Computes ``x + down(tanh(up(x)))``, where only ``up`` has a bias.

    The method gets arrays of the library. The block itself runs on the host, so that it neither
    compiles nor adds to a lazy graph.
    """

    def __init__(self, scheme: Scheme, case: str, backend: str) -> None:
        width, self._backend, self._loans = samples.width_for(scheme), backend, Loans(backend)
        self.bias = samples.noise((2 * width,), 3, spread=0.1)
        self._weights = {
            "up": samples.noise((2 * width, width), 1, spread=0.5 / width**0.5),
            "down": samples.noise((width, 2 * width), 2, spread=0.5 / width**0.5),
        }
        seeds = () if case == _HEAD else (4, 5)
        self._inputs = [samples.noise((2, 24, width), seed, centre=1) for seed in seeds]
        if case == _DEAD:
            self._inputs, self.bias = [x * 0 for x in self._inputs], self.bias * 0
            self._weights["down"][0, :] = 0
        self._outputs = [_forward(x, self._weights, self.bias)[0] for x in self._inputs]
        self.rounded: dict[str, Array] = {}
        self._layers = {name: self._layer(name, scheme) for name in self._weights}
        self._batches = [
            [self._loans.lend(x, what) for x in arrays]
            for what, arrays in (("an input", self._inputs), ("an output", self._outputs))
        ]

    def _layer(self, name: str, scheme: Scheme) -> BlockLayer:
        lend, weight, mean = self._loans.lend, self._weights[name], None
        if self._inputs:
            x = (xp := namespace(weight)).concat(self._inputs)
            seen = x if name == "up" else _forward(x, self._weights, self.bias)[1]
            mean = xp.mean(seen, axis=(0, 1))[None, :]
        q = quantize(weight, scheme, backend="numpy")
        self.rounded[name] = q.dequantize("float32")
        return BlockLayer(
            lend(weight, f"the weight of {name}"),
            quantize(weight, scheme, backend="numpy").to(self._backend),
            lend(self.bias if name == "up" else None, "the bias"),
            lend(mean, f"the input mean of {name}"),
        )

    def tuned_by(self, method: BlockMethod) -> tuple[dict[str, Array], Array]:
        """Return the weights and the bias that the method leaves, on the host."""
        inputs, outputs = map(list, self._batches)
        changed = checked_tuning(method, Block(dict(self._layers), inputs, outputs, [], self.run))
        weights = {name: self._values(layer.q) for name, layer in changed.items()}
        bias = self._loans.take((self._layers | changed)["up"].bias, "the bias")
        return self.rounded | weights, bias

    def _values(self, q: QuantizedTensor) -> Array:
        return self._loans.take(q.dequantize("float32"), "a quantized weight")

    def require_unmodified(self) -> None:
        self._loans.require_unmodified()
        for name, layer in self._layers.items():
            rules.require_same(self._values(layer.q), self.rounded[name], f"the q of {name}")

    def error(self, weights: Arrays, bias: Array) -> float:
        pairs = zip(self._inputs, self._outputs, strict=True)
        return sum(squared_error(y, _forward(x, weights, bias)[0]) for x, y in pairs)

    def _taken(self, x: Array, like: Array, what: str) -> Array:
        rules.require_kind(x, "float32", like.shape, what)
        return self._loans.take(x, what)

    def run(
        self, batch: int, weights: Arrays, biases: Arrays, rough: bool
    ) -> tuple[Array, Backward]:
        x, used, bias = self._inputs[batch], dict(self.rounded), self.bias
        for name, weight in weights.items():
            used[name] = self._taken(weight, used[name], f"the weight for {name}")
        if biases:
            bias = self._taken(biases["up"], bias, "the bias for up")
        (output, hidden), xp, is_spent = _forward(x, used, bias), namespace(x), False

        def backward(gradient: Array) -> BlockGradients:
            nonlocal is_spent
            require(not is_spent, "it calls the backward function of one run twice")
            is_spent, outer = True, self._taken(gradient, output, "the output's gradient")
            inner = (outer @ used["down"]) * (1 - hidden * hidden)
            pairs = {"up": (inner, x), "down": (outer, hidden)}
            return BlockGradients(
                {name: given(xp.tensordot(*pairs[name], axes=((0, 1),) * 2)) for name in weights},
                {name: given(xp.sum(inner, axis=(0, 1))) for name in biases},
            )

        def given(array: Array) -> Array:
            return samples.copy_on(self._backend, array)

        return given(output), backward


def _forward(x: Array, weights: Arrays, bias: Array) -> tuple[Array, Array]:
    hidden = namespace(x).tanh(x @ weights["up"].T + bias)
    return x + hidden @ weights["down"].T, hidden
