"""Quantizing a model in place."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from anyquant.common.arrays import Array, namespace, size_of
from anyquant.dispatch.lookup import place
from anyquant.errors import (
    BackendError,
    CalibrationError,
    DTypeError,
    MissingDataError,
    OptionError,
    some_of,
    warn_of,
)
from anyquant.observers.observer import Observer
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.calibration.chain import Methods
from anyquant_plugins.models.calibration.driver import Calibrated
from anyquant_plugins.models.calibration.rewrite import checked_rewriting
from anyquant_plugins.models.calibration.sites import observe_sites
from anyquant_plugins.models.calibration.turns import calibrate
from anyquant_plugins.models.frameworks.adapter import (
    Activation,
    ModelAdapter,
    Phase,
    Quantization,
    Tied,
    adapter_for,
)
from anyquant_plugins.models.frameworks.layer_choice import ModelSelection, fitted_layer, select
from anyquant_plugins.models.policy.budget import Budget, within_bits
from anyquant_plugins.models.policy.layers import Site
from anyquant_plugins.models.policy.problems import merged
from anyquant_plugins.models.policy.scale_rules import (
    cache_sites,
    check_cache_used,
    is_calibrated,
    site_scheme,
)
from anyquant_plugins.models.policy.settings import Settings
from anyquant_plugins.models.policy.shared_scales import DataFreeLayers

Model = TypeVar("Model")


def quantize_model(
    model: Model,
    scheme: str | Scheme | Recipe | os.PathLike[str] | None = None,
    *,
    method: Methods = None,
    activations: str | Scheme | None = None,
    calibration: Iterable[Any] | None = None,
    observer: str | Observer | None = None,
    kv_cache: str | Scheme | None = None,
    bits: float | None = None,
    max_loss: float | None = None,
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    **options: Any,
) -> Model:
    """Replace a model's float weights with packed, quantized ones, in place.

    Args:
        model: any ``torch.nn.Module`` or ``flax.nnx.Module``.
        scheme: the scheme of the linear and convolution layers, or a ``Recipe`` or its TOML file,
            whose rules can also select embeddings and heads. The default is ``"int8-row"``, for
            large embeddings too. It keeps every prediction head that is not also an embedding.
        method: a method's name, class or object, or a list of them that forms a chain: rewrites,
            a method for each layer, and then block methods. The default for each layer is
            ``"mse"``, or ``"compensated"`` with calibration data.
        activations: the scheme of each layer's input. Scales per row or group are dynamic. A scale
            per tensor is static, and needs calibration data. Given data, the per-tensor scale of
            ``"nvfp4"`` is calibrated too.
        calibration: the batches to run the model on. Each is a tensor, a tuple of arguments or a
            dict of keyword arguments.
        observer: the name of the observer that chooses static scales, ``"minmax"`` by default, or
            a new ``Observer`` with options.
        kv_cache: a per-tensor scheme for attention's keys and values, such as ``"fp8_e4m3"``. It
            needs calibration data.
        bits: the most bits per quantized weight, on average and including scales. Each layer's bit
            width is chosen to fit. It needs calibration data.
        max_loss: the most loss on the last fifth of the batches, which calibration does not see.
            Each layer's integer scheme is chosen for the smallest model that meets it, with the
            embedding and the head, and is tried on a copy of the model. It is 0.03 if there are
            several batches and no scheme, ``bits``, method, ``activations`` or ``kv_cache``.
        ignore: patterns of layers to leave unquantized. These take precedence over ``include``.
        include: patterns of further layers to quantize, such as embeddings or the head.
        **options: the options of the methods, and of an observer that is named.

    Returns:
        The same model.

    Raises:
        DTypeError: ``model`` is not a model, or ``calibration`` is not an iterable of batches.
        SchemeError: a scheme is unknown, or cannot be used for activations or a KV cache.
        OptionError: an option is invalid or would have no effect, a pattern matches nothing, or no
            layer can be quantized.
        CalibrationError: the model is already quantized or prepared for training, an option needs
            calibration data that was not given, no batch reaches a static scale, or no choice of
            schemes meets ``max_loss``.
        NonFiniteError: a weight holds a NaN or an infinity.
        BackendError: calibration was asked to run in a backend other than the model's own, which
            is NumPy for Flax.

    Examples:
        >>> import anyquant as aq
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 8))
        >>> batches = [torch.randn(128, 64) for _ in range(4)]
        >>> model = aq.quantize_model(model, "int4-g32", method="gptq", calibration=batches)
        >>> model(batches[0]).shape
        torch.Size([128, 8])
    """
    adapter = adapter_for(model, "quantize", Phase.FLOAT)
    settings = Settings.parse(
        scheme,
        method,
        options,
        activations,
        kv_cache,
        observer,
        Budget.parse(bits, max_loss=max_loss),
        ignore,
        include,
    )
    batches = [] if calibration is None else _batches(calibration)
    if len(batches) > 1:
        settings = replace(settings, budget=settings.default_budget)
    if batches:
        kinds = Counter(layer.kind for layer in adapter.layers().values())
        config = adapter.config() if adapter.has_config else {}
        settings = settings.with_default_chain(config, 2 * kinds["conv"] > kinds.total())
    settings = settings.with_method(runs_model=calibration is not None)
    selection = select(adapter, settings)
    # Everything that can be refused is checked before a rewrite changes the model.
    sites = _sites(adapter, selection, settings)
    if batches:
        _check_calibration(adapter, selection, settings)
        _check_reached(adapter, [site for site in sites if is_calibrated(sites[site])], batches)
    else:
        settings.check_without_data()
    if settings.chain.before:
        notices = _rewrite(adapter, settings, batches)
        selection = select(adapter, settings)  # The head may no longer be tied.
        selection.notices.extend(notices)
    if not batches or settings.budget.max_loss is None:
        notices = _quantize(settings, adapter, selection, batches, in_place=True)
    else:
        from anyquant_plugins.models.frameworks.loss_goal import meet_loss

        attempt = partial(_quantize, settings, in_place=False)
        notices = meet_loss(model, selection, settings, batches, attempt)
    warn_of(merged(notices))
    return model


def _rewrite(adapter: ModelAdapter, settings: Settings, batches: list[Any]) -> list[str]:
    if not (batches := batches[:1] or adapter.made_up_batches()):
        raise MissingDataError("a rewrite runs the model, so it needs a batch; pass calibration=")
    wiring, notices = adapter.runner(batches).wiring(), list[str]()
    wiring.apply(checked_rewriting(settings.chain, wiring, notices).edits)
    return notices


def _quantize(
    settings: Settings,
    adapter: ModelAdapter,
    selection: ModelSelection,
    batches: list[Any],
    in_place: bool,
) -> list[str]:
    """Quantize the selected layers, and return notices. ``in_place`` is false for a copy."""
    sites = _sites(adapter, selection, settings)
    static = {site: own for site, own in sites.items() if batches and is_calibrated(own)}
    if not in_place:  # A trial has fewer batches than were checked.
        _check_reached(adapter, static, batches)

    schemes, layers, notices = selection.weights, selection.layers, list(selection.notices)
    if (bits := settings.budget.bits) is not None:
        widths = within_bits(adapter.runner(batches), {t[0]: s for t, s in schemes.items()}, bits)
        schemes = {layers[name].tied: own for name, own in widths.items()}
    fitted = {}
    if settings.fits_weights:
        fitted = {
            name: own
            for tied, own in schemes.items()
            if (name := fitted_layer(tied, layers)) is not None
        }
        if schemes := {tied: own for tied, own in schemes.items() if not fitted.keys() & tied}:
            names = some_of((tied[0] for tied in schemes), 3)
            notices.append(f"These layers were quantized by mse, without the data: {names}.")

    weights: dict[Tied, QuantizedTensor] = {}
    params: dict[Site, Params] = {}
    results = calibrate(adapter.runner(batches), fitted, settings, notices) if fitted else ()
    try:
        for result in results:
            if isinstance(result, Calibrated):
                weights[layers[result.name].tied] = result.weight
                if result.inputs is not None:
                    params[result.name, "input"] = result.inputs
        unfitted = {tied[0]: own for tied, own in schemes.items()}
        data_free = DataFreeLayers(adapter.matrix, unfitted, settings)
        weights |= {tied: data_free.quantize(tied[0]) for tied in schemes}
        waiting = {site: own for site, own in static.items() if site not in params}
        params |= observe_sites(waiting, settings.observer, partial(adapter.watch, batches=batches))
    except BaseException as error:
        if fitted and in_place:
            error.add_note("Some of the model's weights may have changed; load it again.")
        raise
    rounded = {site: Activation(own, params.get(site)) for site, own in sites.items()}
    adapter.install(Quantization(weights, rounded))
    return notices


def _check_calibration(
    adapter: ModelAdapter, selection: ModelSelection, settings: Settings
) -> None:
    if not settings.uses_data:
        raise OptionError(f"no option uses the calibration data, and {settings.method} needs none")
    weight = adapter.matrix(next(iter(selection.weights))[0])
    if namespace(place(weight[:1])) is not namespace(weight):
        raise BackendError("calibration runs in the model's own library; choose no other backend")


def _batches(calibration: Iterable[Any]) -> list[Any]:
    single = isinstance(calibration, str | bytes | Mapping) or hasattr(calibration, "shape")
    if single or not isinstance(calibration, Iterable):
        raise DTypeError(
            f"calibration is an iterable of batches, not a {type(calibration).__name__}"
        )
    if not (batches := list(calibration)):
        raise CalibrationError("calibration holds no batches")
    return batches


def _sites(
    adapter: ModelAdapter, selection: ModelSelection, settings: Settings
) -> dict[Site, Scheme]:
    """Return the scheme of each input and each KV cache that is rounded."""
    if settings.kv_cache is None:
        return dict(selection.inputs)
    dtype = selection.layers[next(iter(selection.weights))[0]].dtype
    caches = dict.fromkeys(cache_sites(adapter.attention()), site_scheme(settings.kv_cache, dtype))
    return selection.inputs | caches


def _check_reached(adapter: ModelAdapter, sites: Collection[Site], batches: Sequence[Any]) -> None:
    """Raise if no batch reaches a statically quantized input."""
    idle = dict.fromkeys(sites)

    def reached(site: Site, values: Array) -> None:
        if size_of(values):
            idle.pop(site, None)

    for batch in batches:
        if idle:
            adapter.watch({site: partial(reached, site) for site in sites}, [batch])
    check_cache_used(idle)
    if idle:
        names = some_of((name for name, _ in idle), 3)
        raise CalibrationError(
            f"no calibration batch calls {names}, so a static scale has no data; "
            "give more varied data, or leave those layers unquantized"
        )
