"""What the author of a calibrated method writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_keywords
from anyquant.ops.quantization import quantize
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor


@dataclass(frozen=True)
class Inputs:
    """Of a group's input, per column: the largest magnitude, the mean one, and the mean x x^T."""

    amax: Array
    mean_abs: Array
    hessian: Array


@dataclass(frozen=True)
class Problem:
    """One layer to quantize, as float32 of shape (outputs, inputs).

    Attributes:
        hessian: the mean x x^T of its inputs in the model as quantized so far.
        drift: for a method that ``compensates``, the mean (wanted output - output) x^T: what the
            errors of earlier layers leave for this one to make up. Else None.
        options: for the scale search, such as ``negative_scales``.
        notices: append to it to tell the user of a fallback.
    """

    weight: Array
    scheme: Scheme
    hessian: Array
    drift: Array | None
    options: dict[str, Any]
    notices: list[str]


class LayerMethod:
    """A method that needs calibration data. Its constructor takes the options.

    Attributes:
        equalizes: whether to ask for ``factors``.
        compensates: whether to aim at the original model's outputs, by ``Problem.drift``.
        weighs_tokens: whether tokens count by their gradients, at the cost of a backward pass.
    """

    equalizes = False
    compensates = False
    weighs_tokens = False

    def factors(self, weights: list[Array], schemes: list[Scheme], inputs: Inputs) -> Array | None:
        """Positive factors for the columns of layers that share an input, which is divided."""
        return None

    def solve(self, problem: Problem) -> QuantizedTensor:
        """By default the ``mse`` search, with each column weighed by its input's energy."""
        importance = namespace(problem.hessian).linalg.diagonal(problem.hessian)
        options: dict[str, Any] = {**problem.options, "importance": importance}
        return quantize(problem.weight, problem.scheme, method="mse", **options)


def search_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a calibrated method that go to its scale search, and not to its class."""
    return {key: value for key, value in options.items() if key == "negative_scales"}


def get_layer_method(name: str | None, options: Mapping[str, Any]) -> LayerMethod | None:
    """The calibrated method of this name, or None if the name is that of a method without data."""
    if (entry := registry().find("layer_methods", name)) is None:
        return None
    own = {key: value for key, value in options.items() if key not in search_options(options)}
    check_keywords(f"method {name!r}", entry.value, own)
    method: LayerMethod = entry.value(**own)
    return method
