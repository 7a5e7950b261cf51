"""Quantizing each tensor from its own values alone."""

from collections.abc import Callable, Iterable
from typing import Any

from anyquant.arrays import Array
from anyquant.checkpoint.exporter import Plan
from anyquant.checkpoint.sharing import SharedScales
from anyquant.choosing import get_method, method_options
from anyquant.dispatch.selection import place
from anyquant.errors import OptionError, naming
from anyquant.metrics import error
from anyquant.ops import quantize
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor

# A planned tensor's value, and its SQNR where that was measured.
Values = Callable[[TensorInfo], tuple[Array | QuantizedTensor, float | None]]


def data_free_method(
    schemes: Iterable[Scheme],
    activations: Scheme | None,
    method: str | None,
    options: dict[str, Any],
) -> str | None:
    """The method's name, once it is known to take the options; None if nothing has scales."""
    schemes = list(schemes)
    if not any(scheme.scaled for scheme in schemes):
        if method or options:
            raise OptionError(
                f"{schemes[0]} has no scales, so a method and its options do not apply"
            )
        return None
    method = method or "mse"
    for scheme in schemes:
        if scheme.scaled:
            get_method(method, layer_options(scheme, activations, method, options), scheme)
    return method


def data_free_values(
    plan: Plan, method: str | None, options: dict[str, Any], device: Any
) -> Values:
    shared = SharedScales(plan, headroom=method == "mse")

    def value_of(info: TensorInfo) -> tuple[Array | QuantizedTensor, float | None]:
        value = plan.checkpoint.read(info.name)
        if info.scheme is None:
            return value, None
        own: dict[str, Any] = {}
        if method and info.scheme.scaled:
            given = layer_options(info.scheme, plan.activations, method, options)
            own = {"method": method, **shared.options_for(info.name), **given}
        with naming(info.name):
            weight = place(value, device)
            value = quantize(weight, info.scheme, **own)
            return value, error(weight, value).sqnr_db

    return value_of


def layer_options(
    scheme: Scheme, activations: Scheme | None, method: str, options: dict[str, Any]
) -> dict[str, Any]:
    if activations is None or "negative_scales" not in method_options(method, scheme):
        return options
    if options.get("negative_scales"):
        raise OptionError("kernels for quantized activations misread negative scales")
    return {**options, "negative_scales": False}
