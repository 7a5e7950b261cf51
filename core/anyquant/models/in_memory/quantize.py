"""Quantizing a model in place."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

from anyquant.common.arrays import Array, namespace, size_of
from anyquant.common.options import check_number
from anyquant.dispatch.selection import place
from anyquant.errors import BackendError, CalibrationError, DTypeError, OptionError, SchemeError
from anyquant.models.calibration.budget import allocate
from anyquant.models.calibration.driver import Calibrated, calibrate, check_method
from anyquant.models.in_memory.adapter import (
    Activation,
    ModelAdapter,
    Phase,
    Quantization,
    Site,
    Tied,
    adapter_for,
)
from anyquant.models.in_memory.data_free import round_weights
from anyquant.models.in_memory.selection import (
    Selection,
    check_method_applies,
    check_plain,
    is_static,
    listing,
    select,
    stored_as,
    warn,
)
from anyquant.models.recipe import Recipe, as_recipe
from anyquant.observers.observer import Observer
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.tensor import QuantizedTensor

Model = TypeVar("Model")


def quantize_model(
    model: Model,
    scheme: str | Scheme | Recipe | os.PathLike[str],
    *,
    method: str | None = None,
    activations: str | Scheme | None = None,
    calibration: Iterable[Any] | None = None,
    observer: str | None = None,
    kv_cache: str | Scheme | None = None,
    bits: float | None = None,
    **options: Any,
) -> Model:
    """Replace a model's weights with packed ones, in place, and return the model.

    Args:
        model: any ``torch.nn.Module``.
        scheme: for its linear and convolution layers; or a ``Recipe`` or its TOML file, whose
            rules can also reach embeddings and heads.
        method: by default the best that the data allows. ``options`` go to it.
        activations: for each layer's input: dynamic if per row or group, static if per tensor.
        calibration: batches to run the model on: tensors, tuples of arguments or dicts of them.
        observer: chooses the static scales; ``"minmax"`` by default.
        kv_cache: a per-tensor scheme for attention's keys and values, such as ``"fp8_e4m3"``.
        bits: a budget per quantized weight, within which each layer's precision is chosen.
    """
    adapter = adapter_for(model, "quantize", Phase.FLOAT)
    fitted = check_method(method, options, calibration is not None)
    selection = select(adapter, as_recipe(scheme), activations)
    check_method_applies(selection, method, options)
    cached = _cache_sites(adapter, selection, kv_cache)
    static = {site: own for site, own in (selection.inputs | cached).items() if is_static(own)}
    if observer is not None and not static:
        raise OptionError("an observer needs per-tensor activations or a kv_cache to observe")
    observer = observer or "minmax"
    observers = {site: Observer(observer, own) for site, own in static.items()}
    if bits is not None:
        check_number("bits", bits, lambda value: 0 < value <= 16, "between 0 and 16")
    if calibration is None and (static or bits is not None):
        needy = "bits=" if bits is not None else "kv_cache=" if cached else "a static activation"
        raise CalibrationError(f"{needy} needs data; pass calibration=batches")
    batches = [] if calibration is None else _batches(calibration)
    if batches and not (fitted or static or bits is not None):
        raise OptionError(f"nothing here uses the calibration data: {method} needs none")
    weight = adapter.matrix(next(iter(selection.weights))[0])
    if batches and namespace(place(weight[:1])) is not namespace(weight):
        raise BackendError("calibration runs in the model's own library; choose no other backend")
    _check_reached(adapter, static, batches)

    schemes, layers, notices = selection.weights, selection.layers, selection.notices
    if bits is not None:
        found = allocate(adapter.runner(batches), {t[0]: s for t, s in schemes.items()}, bits)
        schemes = {layers[n].tied: stored_as(own, layers[n].dtype) for n, own in found.items()}
    # Fitted to one of its layers' inputs, a shared weight would be spoilt for the others.
    driven = {
        name: own
        for (name, *others), own in schemes.items()
        if fitted and not (others or layers[name].bypassed or layers[name].kind == "embedding")
    }
    plain = {tied: own for tied, own in schemes.items() if tied[0] not in driven}
    if fitted and plain:
        notices.append(f"Rounded without the data, by mse: {listing(t[0] for t in plain)}.")
    inputs = selection.activations
    weights: dict[Tied, QuantizedTensor] = {}
    params: dict[Site, Params] = {}
    with _changing_weights() if driven else nullcontext():
        if driven:
            runner = adapter.runner(batches)
            for result in calibrate(runner, driven, method, options, inputs, observer, notices):
                if isinstance(result, Calibrated):
                    weights[(result.name,)] = result.weight
                    if result.inputs is not None:
                        params[result.name, "input"] = result.inputs
        simple = ("mse", {}) if fitted else (method or "mse", options)
        weights |= round_weights(adapter, plain, *simple, inputs)
        if waiting := {site: each for site, each in observers.items() if site not in params}:
            adapter.watch({site: each.update for site, each in waiting.items()}, batches)
            params |= {site: each.params() for site, each in waiting.items()}
    sites = selection.inputs | cached
    rounded = {site: Activation(own, params.get(site)) for site, own in sites.items()}
    adapter.install(Quantization(weights, rounded))
    warn(notices)
    return model


@contextmanager
def _changing_weights() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        error.add_note("Some of the model's weights may have changed; load it again.")
        raise


def _batches(calibration: Iterable[Any]) -> list[Any]:
    single = isinstance(calibration, str | bytes | Mapping) or hasattr(calibration, "shape")
    if single or not isinstance(calibration, Iterable):
        raise DTypeError(
            f"calibration is an iterable of batches, not a {type(calibration).__name__}"
        )
    if not (batches := list(calibration)):
        raise CalibrationError("calibration holds no batches")
    return batches


def _cache_sites(
    adapter: ModelAdapter, selection: Selection, kv_cache: str | Scheme | None
) -> dict[Site, Scheme]:
    if kv_cache is None:
        return {}
    scheme = get_scheme(kv_cache)
    if not is_static(scheme):
        raise SchemeError(f"a KV cache has one scale per tensor, as in fp8_e4m3; not {scheme}")
    check_plain(scheme, "a KV cache")
    if not (names := adapter.attention()):
        raise OptionError("kv_cache needs a decoder-only model whose attention takes a cache")
    scheme = stored_as(scheme, selection.layers[next(iter(selection.weights))[0]].dtype)
    return {(name, part): scheme for name in names for part in "kv"}


def _check_reached(adapter: ModelAdapter, sites: Collection[Site], batches: Sequence[Any]) -> None:
    """Mostly the first batch shows that every static scale will have data."""
    idle = dict.fromkeys(sites)

    def reached(site: Site, values: Array) -> None:
        if size_of(values):
            idle.pop(site, None)

    for batch in batches:
        if idle:
            adapter.watch({site: partial(reached, site) for site in sites}, [batch])
    if uncached := [name for name, slot in idle if slot == "k"]:
        raise OptionError(f"kv_cache cannot be used: {listing(uncached)} wrote nothing to a cache")
    if idle:
        raise CalibrationError(
            f"no calibration batch calls {listing(name for name, _ in idle)}, so a static scale "
            "has no data; give more varied data, or keep those layers with a rule"
        )
