"""Training with rounding in the loop: quantization-aware training, and FP8."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from anyquant.errors import OptionError, naming, warn_of
from anyquant.models.in_memory.adapter import Phase, Simulation, adapter_for
from anyquant.models.in_memory.selection import select
from anyquant.models.policy import check_plain, is_static, quantize_arguments
from anyquant.models.recipe import Recipe
from anyquant.models.settings import Settings
from anyquant.observers.observer import Observer
from anyquant.ops.quantization import quantize
from anyquant.quantizers.engine import check_config
from anyquant.quantizers.fp8 import FP8Config, select_fp8_format
from anyquant.scheme import Scheme

Model = TypeVar("Model")


def prepare_qat(
    model: Model,
    scheme: str | Scheme | Recipe | os.PathLike[str],
    *,
    method: str | None = None,
    activations: str | Scheme | None = None,
    observer: str | None = None,
    learn_scales: bool = False,
    **options: Any,
) -> Model:
    """Make a model round as it will once quantized, in place. Train it, then ``convert_model``.

    Args:
        model: any ``torch.nn.Module``.
        scheme: a scheme or a recipe, as for ``quantize_model``.
        method: chooses weight scales at every step (``"minmax"`` by default), or the first ones
            if they are learned (``"mse"``). ``options`` go to it.
        activations: for each layer's input: dynamic if per row or group, static if per tensor.
        observer: follows static activations in training mode; ``"moving_average"`` by default.
        learn_scales: make scales parameters, so build the optimizer afterwards. Static
            activations then take from the observer only their first scale.
    """
    adapter = adapter_for(model, "prepare", Phase.FLOAT)
    if not isinstance(learn_scales, bool):
        raise OptionError(f"learn_scales is True or False, not {learn_scales!r}")
    settings = Settings.parse(scheme, method, options, activations, observer=observer)
    settings = settings.with_method(runs_model=False, default="mse" if learn_scales else "minmax")
    selection, weights = select(adapter, settings), {}
    for tied, own in selection.weights.items():
        if learn_scales:
            check_plain(own, "learn_scales")
        chosen = quantize_arguments(own, settings.method, options, selection.activations)
        with naming(tied[0]):  # also where the result is not needed, to fail before any change
            params = quantize(adapter.matrix(tied[0]), own, **chosen).params
        weights[tied] = (
            Simulation(own, {}, params, learned=True) if learn_scales else Simulation(own, chosen)
        )
    inputs = {
        site: Simulation(own, {}, None, Observer(observer or "moving_average", own), learn_scales)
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
    forward: FP8Config | None = None,
    backward: FP8Config | None = None,
    ignore: str | Sequence[str] = (),
) -> Model:
    """Make a model's linear and convolution layers train in FP8, in place.

    Args:
        model: any ``torch.nn.Module``. Its weights stay in floating point, as the master copy.
        forward: for inputs and weights; by default E4M3 with delayed scaling.
        backward: for the gradients of outputs; by default E5M2 with delayed scaling.
        ignore: patterns of layers to leave alone.
    """
    adapter = adapter_for(model, "prepare", Phase.FLOAT)
    # A loss scaler has to see infinities to back off.
    forward, backward = (
        FP8Config(select_fp8_format(use), nonfinite="propagate") if config is None else config
        for use, config in (("activations", forward), ("gradients", backward))
    )
    for config in (forward, backward):
        check_config(config, FP8Config)
    selection = select(adapter, Settings.parse("fp8_e4m3", activations="fp8_e4m3", ignore=ignore))
    if not selection.inputs:
        raise OptionError("the model calls no layer that could train in FP8")
    adapter.cast_to_fp8([name for name, _ in selection.inputs], forward, backward)
    warn_of(selection.notices)
    return model


def convert_model(model: Model) -> Model:
    """End training, in place.

    After ``prepare_qat`` the weights are packed, and the model computes what it did in evaluation
    mode. After ``prepare_fp8`` it is an ordinary float model again.
    """
    adapter = adapter_for(model, "convert", Phase.QAT, Phase.FP8)
    learned = adapter.quantization() if adapter.phase is Phase.QAT else None
    adapter.stop_simulating()
    if learned is not None:
        adapter.install(learned)
    return model
