"""The rules about a quantized layer's scales, which every way of quantizing a model follows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anyquant.common.arrays import flatten, namespace, replace
from anyquant.definition.ranges import Range
from anyquant.definition.scales import tensor_params
from anyquant.errors import OptionError, SchemeError, some_of
from anyquant.formats.floating import FP32, Float
from anyquant.methods.blocks import Blocks
from anyquant.methods.lookup import method_options
from anyquant.methods.minmax import convention_of
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant_plugins.models.policy.conventions import fused_layer
from anyquant_plugins.models.policy.layers import Site

DEFAULT_METHOD = "mse"
DEFAULT_OBSERVER = "minmax"


def is_static(scheme: Scheme) -> bool:
    """Return whether activations in this scheme have one fixed scale, set by calibration."""
    return scheme.scaled and scheme.per_tensor


def is_calibrated(scheme: Scheme) -> bool:
    """Return whether calibration data fixes a scale of activations in this scheme.

    That is their only scale if they are static. In NVFP4 it is the scale of the block scales, which
    themselves come from each input.
    """
    return is_static(scheme) or (scheme.tensor_scale is not None and not scheme.two_sided)


def site_scheme(scheme: Scheme, dtype: str) -> Scheme:
    """Return the scheme of the activations or the KV cache of a layer that is held in ``dtype``."""
    return with_scale_dtype(scheme, dtype) if is_static(scheme) else scheme


def check_plain(scheme: Scheme, user: str) -> None:
    """Raise unless the scheme has plain scales. ``user`` names the feature that needs them."""
    nested = isinstance(scheme.scale_dtype, Scheme)
    if not scheme.scaled or scheme.preset or scheme.codec or scheme.has_offset or nested:
        raise SchemeError(f"{user} needs a plain scale, as in int8 or fp8_e4m3; {scheme} has none")


def cache_sites(attention: Sequence[str]) -> list[Site]:
    """Return the sites of each attention module's keys and values, which get a scale each."""
    if not attention:
        raise OptionError("kv_cache needs a decoder-only model whose attention takes a cache")
    return [(name, part) for name in attention for part in "kv"]


def check_cache_used(idle: Iterable[Site]) -> None:
    """Raise if a KV cache site is among the ``idle`` sites, which saw no calibration data."""
    if names := [name for name, slot in idle if slot == "k"]:
        raise OptionError(f"kv_cache cannot be used: {some_of(names, 3)} wrote nothing to a cache")


def with_scale_dtype(scheme: Scheme, dtype: str) -> Scheme:
    """Give the scheme a 16-bit model's dtype for its scales, since runtimes hold them in it."""
    if scheme.scale_dtype == FP32 and not scheme.preset and dtype in ("float16", "bfloat16"):
        return get_scheme(scheme, scale_dtype=dtype)
    return scheme


def method_options_for(
    scheme: Scheme, method: str, options: Mapping[str, Any], activations: Scheme | None
) -> dict[str, Any]:
    """Return the method's options for one layer. Quantized activations need positive scales."""
    if activations is None or "negative_scales" not in method_options(method, scheme):
        return dict(options)
    if options.get("negative_scales"):
        raise OptionError("kernels for quantized activations misread negative scales")
    return {**options, "negative_scales": False}


def quantize_arguments(
    scheme: Scheme, method: str | None, options: Mapping[str, Any], activations: Scheme | None
) -> dict[str, Any]:
    """Return the keyword arguments of ``aq.quantize`` for one layer."""
    if not scheme.scaled:
        return {}
    method = method or DEFAULT_METHOD
    return {"method": method, **method_options_for(scheme, method, options, activations)}


def scale_sharing_groups(
    schemes: Mapping[str, Scheme], activations: Scheme | None
) -> list[list[str]]:
    """Return the groups of weights that must share a tensor scale, because runtimes fuse them."""
    groups = defaultdict(list)
    for name, scheme in schemes.items():
        if _has_one_scale_when_fused(scheme, activations) and (layer := fused_layer(name)):
            groups[layer, scheme].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _has_one_scale_when_fused(scheme: Scheme, activations: Scheme | None) -> bool:
    """A product of two FP8 matrices takes one scale, so runtimes round the parts again to fit it.

    Integer and weight-only kernels take a scale per row, which lets each part keep its own.
    """
    if scheme.tensor_scale is not None:
        return True
    is_float = isinstance(scheme.element, Float) and not scheme.two_sided
    return is_float and is_static(scheme) and activations is not None


def largest_scale(candidates: Iterable[Params | None]) -> Params:
    """Return the per-tensor params that cover all the layers, given each layer's own."""
    return max(filter(None, candidates), key=lambda params: abs(float(params.scale)))


def shared_scale(
    extremes: Iterable[Range], scheme: Scheme, method: str | None, options: Mapping[str, Any]
) -> Params:
    """Return one tensor scale for several layers or pieces, given each one's ``extreme_blocks``."""
    extent = Range(*(namespace(end[0]).concat(end) for end in zip(*extremes, strict=True)))
    convention = convention_of(**options) if method == "minmax" else "amax"
    return tensor_params(extent, scheme, convention, headroom=method == "mse")


def extreme_blocks(blocks: Blocks) -> Range:
    """Return the ranges of the widest and narrowest nonzero blocks, which set a tensor scale."""
    low, high = map(flatten, blocks.range)
    xp = namespace(low)
    widths = high / 2 - low / 2 if blocks.scheme.two_sided else xp.maximum(-low, high)
    places = xp.stack([xp.argmax(widths), xp.argmin(replace(widths, widths == 0, math.inf))])
    return Range(xp.take(low, places), xp.take(high, places))
