"""The interface of a calibrated method, such as GPTQ or AWQ, and the data that it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_keywords
from anyquant.dispatch.transforms import transform_values, transformed
from anyquant.errors import OptionError, PluginError
from anyquant.methods.lookup import method_name, takes_option
from anyquant.methods.results import check_elementwise, checked_tensor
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

    If the layer's scheme has a transform, the arrays are already transformed, and ``scheme`` is the
    one without it.

    Attributes:
        weight: the float32 weight, of shape (outputs, inputs).
        scheme: the scheme to quantize it to.
        hessian: the mean of x x^T over the layer's inputs x, with the earlier layers quantized.
        drift: the mean of (original output - current output) x^T, which is the error that earlier
            layers leave for this one to correct. It is None unless the method ``compensates`` and
            the original outputs are known.
        options: the options of the scale search, such as ``negative_scales``.
        notices: a list to append to, to tell the user of a fallback.
        output_hessians: the diagonal blocks, in order, of the mean of g g^T over the loss's
            gradients g at the layer's output. It is empty unless the method ``weighs_outputs``,
            and for a layer outside the model's blocks.
        name: the layer's name in the model. Layers that are solved as one have the first's.
        bias: the layer's float32 bias, as ``BlockLayer.bias`` describes it, or None.
        input_mean: the mean of the layer's inputs x.
    """

    weight: Array
    scheme: Scheme
    hessian: Array
    drift: Array | None
    options: dict[str, Any]
    notices: list[str]
    output_hessians: Sequence[Array] = ()
    name: str = ""
    bias: Array | None = None
    input_mean: Array | None = None


class LayerMethod:
    """A method that needs calibration data. Its constructor takes the user's options.

    Attributes:
        equalizes: whether ``factors`` is called to rescale input channels before quantizing.
        needs_factors: whether the user is told of factors that the model cannot absorb.
        compensates: whether the method fits the original model's outputs, using ``Problem.drift``.
        weighs_tokens: whether each token is weighted by its squared gradient, which costs a
            backward pass.
        weighs_outputs: whether ``Problem.output_hessians`` is given, which costs one too.
    """

    equalizes = False
    needs_factors = True
    compensates = False
    weighs_tokens = False
    weighs_outputs = False

    def factors(self, weights: list[Array], schemes: list[Scheme], inputs: Inputs) -> Array | None:
        """Return a positive factor for each input channel of layers that share an input, or None.

        The weights' columns are multiplied by the factors, and the input is divided by them.
        """
        return None

    def solve(self, problem: Problem) -> QuantizedTensor:
        """Quantize one layer. The default is ``mse``, weighted by the Hessian's diagonal."""
        importance = namespace(problem.hessian).linalg.diagonal(problem.hessian)
        options = {**problem.options, **weighted_mse(problem.scheme, importance)}
        return quantize(problem.weight, problem.scheme, **options)


AnyMethod = str | LayerMethod | type[LayerMethod]
"""A method's name, or a calibrated method itself."""


def weighted_mse(scheme: Scheme, importance: Array) -> dict[str, Any]:
    """Return the keywords for ``aq.quantize`` that choose scales by importance-weighted ``mse``.

    A preset's own ``mse`` may take no importance, and a plain cast takes no method.
    """
    if not scheme.scaled:
        return {}
    return {"method": "mse", **({"importance": importance} if takes_importance(scheme) else {})}


def takes_importance(scheme: Scheme) -> bool:
    return takes_option("mse", scheme, "importance")


def solve_as_one(method: LayerMethod, problems: Sequence[Problem]) -> list[QuantizedTensor]:
    """Quantize one layer, or several with the same input as one matrix with a per-tensor scale."""
    if len(problems) == 1:
        return [_solve(method, problems[0])]
    first, xp = problems[0], namespace(problems[0].weight)
    drift = None if first.drift is None else xp.concat([part.drift for part in problems])
    weight = xp.concat([part.weight for part in problems])
    biases = [part.bias for part in problems]
    bias = None if any(own is None for own in biases) else xp.concat(biases)
    q = _solve(method, replace(first, weight=weight, drift=drift, output_hessians=(), bias=bias))
    codes, ends = q.codes, accumulate((part.weight.shape[0] for part in problems), initial=0)
    return [
        QuantizedTensor.from_codes(codes[start:stop, :], q.scheme, q.params, q.dtype)
        for start, stop in pairwise(ends)
    ]


def _solve(method: LayerMethod, problem: Problem) -> QuantizedTensor:
    scheme, shape = problem.scheme, tuple(problem.weight.shape)
    check_elementwise(scheme.element, problem.weight, encoding=True)
    if scheme.transform is not None:
        half, mean = transformed(problem.hessian, scheme, dual=True), problem.input_mean
        problem = replace(
            problem,
            weight=transform_values(problem.weight, scheme)[0],
            scheme=scheme.plain,
            hessian=transformed(half.T, scheme, dual=True),
            drift=None if problem.drift is None else transformed(problem.drift, scheme, dual=True),
            input_mean=None
            if mean is None
            else transformed(mean[None, :], scheme, dual=True)[0, :],
        )
    subject = f"the method {method_name(method)}"
    return replace(
        checked_tensor(method.solve(problem), scheme.plain, shape, subject), scheme=scheme
    )


def checked_factors(
    method: LayerMethod, weights: list[Array], schemes: list[Scheme], inputs: Inputs
) -> Array | None:
    if (factors := method.factors(weights, schemes, inputs)) is None:
        return None
    xp, subject = namespace(factors), f"the method {method_name(method)}"
    if tuple(factors.shape) != tuple(weights[0].shape[1:]):
        raise PluginError(
            f"{subject} gave factors of shape {tuple(factors.shape)}, not one per input"
        )
    if not bool(xp.all(xp.isfinite(factors) & (factors > 0))):
        raise PluginError(f"{subject} gave factors that are not all positive and finite")
    return factors


def search_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that go to a calibrated method's scale search, not to its class."""
    return {key: value for key, value in options.items() if key == "negative_scales"}


def get_layer_method(method: AnyMethod | None, options: Mapping[str, Any]) -> LayerMethod | None:
    """Return the calibrated method that ``method`` is or names, or None if it is another kind."""
    own = {key: value for key, value in options.items() if key not in search_options(options)}
    if isinstance(method, LayerMethod):
        if own:
            raise OptionError(
                f"give {next(iter(own))!r} to {method_name(method)} when you create it"
            )
        return method
    entry = registry().find("layer_methods", method)
    kind: Any = entry.value if entry else method
    if entry is None and not (isinstance(kind, type) and issubclass(kind, LayerMethod)):
        return None
    check_keywords(f"method {method_name(method)!r}", kind, own)
    made: LayerMethod = kind(**own)
    return made
