"""What the author of a calibrated method writes."""

from dataclasses import dataclass
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.ops.quantization import quantize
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
