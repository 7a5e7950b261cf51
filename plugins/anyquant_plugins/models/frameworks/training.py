"""Preparing a model for quantization-aware or FP8 training, and converting it afterwards."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from anyquant.errors import OptionError, naming, warn_of
from anyquant.observers.observer import Observer
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.frameworks.adapter import Phase, Simulation, adapter_for
from anyquant_plugins.models.frameworks.fp8_recipes import Casts, operands_of
from anyquant_plugins.models.frameworks.layer_choice import select
from anyquant_plugins.models.policy.scale_rules import check_plain, is_static
from anyquant_plugins.models.policy.settings import Settings

Model = TypeVar("Model")


def prepare_qat(
    model: Model,
    scheme: str | Scheme | Recipe | os.PathLike[str],
    *,
    method: str | None = None,
    activations: str | Scheme | None = None,
    observer: str | Observer | None = None,
    learn_scales: bool = False,
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    **options: Any,
) -> Model:
    """Prepare a model for quantization-aware training, in place.

    The forward pass then rounds as the quantized model will, while the weights stay in floating
    point. Train the model, and then call ``convert_model``.

    Args:
        model: any ``torch.nn.Module`` or ``flax.nnx.Module``.
        scheme: a scheme, a ``Recipe`` or its TOML file, as for ``quantize_model``.
        method: the method that chooses the weights' scales at every step, ``"minmax"`` by default.
            With ``learn_scales`` it chooses only the initial scales, and the default is ``"mse"``.
        activations: the scheme of each layer's input. Scales per row or group are dynamic, and a
            scale per tensor is static.
        observer: the observer that tracks static activations in training mode, ``"moving_average"``
            by default. It is a name, or a new ``Observer`` with options.
        learn_scales: whether the scales become trainable parameters. If so, build the optimizer
            after this call. The observer then supplies only the initial scales of static
            activations.
        ignore: patterns of layers to leave unchanged. These take precedence over ``include``.
        include: patterns of further layers to quantize, such as embeddings or the head.
        **options: the options of the method, and of an observer that is named.

    Returns:
        The same model.

    Raises:
        DTypeError: ``model`` is not a model.
        SchemeError: a scheme is unknown, cannot be used for activations, or has scales that cannot
            be learned.
        OptionError: an option is invalid, the method needs calibration data, a pattern matches
            nothing, or no layer can be quantized.
        CalibrationError: the model is already quantized or prepared for training.
        NonFiniteError: a weight holds a NaN or an infinity.

    Examples:
        >>> import anyquant as aq
        >>> import torch
        >>> model = aq.prepare_qat(torch.nn.Linear(64, 8), "int4-g32", learn_scales=True)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        >>> model(torch.randn(16, 64)).square().mean().backward()
        >>> optimizer.step()
        >>> model = aq.convert_model(model)
    """
    adapter = adapter_for(model, "prepare", Phase.FLOAT)
    if not isinstance(learn_scales, bool):
        raise OptionError(f"learn_scales is True or False, not {learn_scales!r}")
    settings = Settings.parse(
        scheme, method, options, activations, observer=observer, ignore=ignore, include=include
    )
    if settings.chain.steps:
        raise OptionError("training takes one method that chooses scales, not a chain")
    name, chosen_options = settings.observer or ("moving_average", {})
    settings = settings.with_method(runs_model=False, default="mse" if learn_scales else "minmax")
    selection, weights = select(adapter, settings), {}
    for tied, own in selection.weights.items():
        if learn_scales:
            check_plain(own, "learn_scales")
        chosen = settings.quantize_arguments(own)
        # Quantize even if the scales are not needed, so that errors come before the model changes.
        with naming(tied[0]):
            params = quantize(adapter.matrix(tied[0]), own, **chosen).params
        weights[tied] = (
            Simulation(own, {}, params, learned=True) if learn_scales else Simulation(own, chosen)
        )
    inputs = {
        site: Simulation(own, {}, None, Observer(name, own, **chosen_options), learn_scales)
        if is_static(own)
        else Simulation(own, {})
        for site, own in selection.inputs.items()
    }
    adapter.simulate(weights, inputs)
    warn_of(selection.notices)
    return model


def prepare_fp8(
    model: Model,
    *,
    recipe: str = "delayed",
    forward: Casts | None = None,
    weights: Casts | None = None,
    backward: Casts | None = None,
    ignore: str | Sequence[str] = (),
) -> Model:
    """Prepare a model's linear and convolution layers for FP8 or FP4 training, in place.

    Args:
        model: any ``torch.nn.Module``. Its weights keep their dtype, as the master copy.
        recipe: ``"delayed"``, ``"current"``, ``"rowwise"``, ``"blockwise"``, ``"mxfp8"`` or
            ``"nvfp4"``.
        forward: an ``FP8Config`` that replaces the recipe's cast of inputs and weights. In a pair
            of them, the second casts the transpose, for the product that sums over the other axis.
        weights: the same for the weights alone.
        backward: the same for the gradients of outputs.
        ignore: patterns of layers to leave unchanged.

    Returns:
        The same model.

    Raises:
        DTypeError: ``model`` is not a model.
        OptionError: the recipe is unknown, a cast is not an ``FP8Config``, a pattern matches
            nothing, or no layer can train in FP8.
        BackendError: the model is a Flax model.
        CalibrationError: the model is already quantized or prepared for training.
        NonFiniteError: a weight holds a NaN or an infinity.

    Examples:
        >>> import anyquant as aq
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
        >>> model = aq.prepare_fp8(model, recipe="rowwise", ignore="1")
        >>> model(torch.randn(16, 64)).square().mean().backward()
        >>> {parameter.grad.dtype for parameter in model.parameters()}
        {torch.float32}
    """
    adapter = adapter_for(model, "prepare", Phase.FLOAT)
    operands = operands_of(recipe, forward, forward if weights is None else weights, backward)
    selection = select(adapter, Settings.parse("fp8_e4m3", activations="fp8_e4m3", ignore=ignore))
    if not selection.inputs:
        raise OptionError("the model calls no layer that could train in FP8")
    adapter.cast_to_fp8([name for name, _ in selection.inputs], operands)
    warn_of(selection.notices)
    return model


def convert_model(model: Model) -> Model:
    """Finish quantization-aware or FP8 training, in place.

    After ``prepare_qat``, the weights are packed, and the model computes what it computed in
    evaluation mode. After ``prepare_fp8``, it becomes an ordinary float model again.

    Args:
        model: a model from ``prepare_qat`` or ``prepare_fp8``.

    Returns:
        The same model.

    Raises:
        DTypeError: ``model`` is not a model.
        CalibrationError: the model is not prepared for training, or a static activation has not
            seen any data.
        NonFiniteError: quantization-aware training has left a NaN or an infinity in a weight.

    Examples:
        >>> import anyquant as aq
        >>> import torch
        >>> model = aq.prepare_qat(torch.nn.Linear(64, 8), "int4-g32").eval()
        >>> x = torch.randn(16, 64)
        >>> simulated = model(x)
        >>> torch.allclose(aq.convert_model(model)(x), simulated, atol=1e-5)
        True
    """
    adapter = adapter_for(model, "convert", Phase.QAT, Phase.FP8)
    learned = adapter.quantization() if adapter.phase is Phase.QAT else None
    adapter.stop_simulating()
    if learned is not None:
        adapter.install(learned)
    return model
