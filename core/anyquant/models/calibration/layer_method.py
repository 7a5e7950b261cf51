"""The interface of a calibrated method, such as GPTQ or AWQ, and the data that it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_keywords
from anyquant.ops.quantization import quantize
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor


@dataclass(frozen=True)
class Inputs:
    """Statistics of the input that a group of layers shares.

    Attributes:
        amax: the largest magnitude of each input channel.
        mean_abs: the mean magnitude of each input channel.
        hessian: the mean of x x^T over the input rows x.
    """

    amax: Array
    mean_abs: Array
    hessian: Array


@dataclass(frozen=True)
class Problem:
    """One layer for a calibrated method to quantize.

    Attributes:
        weight: the float32 weight, of shape (outputs, inputs).
        scheme: the scheme to quantize it to.
        hessian: the mean of x x^T over the layer's inputs x, with the earlier layers quantized.
        drift: the mean of (original output - current output) x^T, which is the error that earlier
            layers leave for this one to correct. It is None unless the method ``compensates`` and
            the original outputs are known.
        options: the options of the scale search, such as ``negative_scales``.
        notices: a list to append to, to tell the user of a fallback.
    """

    weight: Array
    scheme: Scheme
    hessian: Array
    drift: Array | None
    options: dict[str, Any]
    notices: list[str]


class LayerMethod:
    """A method that needs calibration data. Its constructor takes the user's options.

    Attributes:
        equalizes: whether ``factors`` is called to rescale input channels before quantizing.
        compensates: whether the method fits the original model's outputs, using ``Problem.drift``.
        weighs_tokens: whether each token is weighted by its squared gradient, which costs a
            backward pass.
    """

    equalizes = False
    compensates = False
    weighs_tokens = False

    def factors(self, weights: list[Array], schemes: list[Scheme], inputs: Inputs) -> Array | None:
        """Return a positive factor for each input channel of layers that share an input, or None.

        The weights' columns are multiplied by the factors, and the input is divided by them.
        """
        return None

    def solve(self, problem: Problem) -> QuantizedTensor:
        """Quantize one layer. The default is ``mse``, weighted by the Hessian's diagonal."""
        importance = namespace(problem.hessian).linalg.diagonal(problem.hessian)
        options: dict[str, Any] = {**problem.options, "importance": importance}
        return quantize(problem.weight, problem.scheme, method="mse", **options)


def solve_as_one(method: LayerMethod, problems: Sequence[Problem]) -> list[QuantizedTensor]:
    """Quantize one layer, or several with the same input as one matrix with a per-tensor scale."""
    if len(problems) == 1:
        return [method.solve(problems[0])]
    first, xp = problems[0], namespace(problems[0].weight)
    drift = None if first.drift is None else xp.concat([each.drift for each in problems])
    weight = xp.concat([each.weight for each in problems])
    q = method.solve(replace(first, weight=weight, drift=drift))
    codes, ends = q.codes, accumulate((each.weight.shape[0] for each in problems), initial=0)
    return [
        QuantizedTensor.from_codes(codes[start:stop, :], q.scheme, q.params, q.dtype)
        for start, stop in pairwise(ends)
    ]


def search_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that go to a calibrated method's scale search, not to its class."""
    return {key: value for key, value in options.items() if key == "negative_scales"}


def get_layer_method(name: str | None, options: Mapping[str, Any]) -> LayerMethod | None:
    """Return the calibrated method of this name, or None if there is no such calibrated method."""
    if (entry := registry().find("layer_methods", name)) is None:
        return None
    own = {key: value for key, value in options.items() if key not in search_options(options)}
    check_keywords(f"method {name!r}", entry.value, own)
    method: LayerMethod = entry.value(**own)
    return method
