"""The rules about a quantized layer's scales, which every way of quantizing a model follows."""

from collections.abc import Iterable, Sequence

from anyquant.errors import OptionError, SchemeError, some_of
from anyquant.formats.floating import FP32
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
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


def group_size(scheme: Scheme) -> int:
    """Return how many values of a row form a group, or 1 if the scheme fits any width."""
    return (scheme.block or (1,))[-1] or 1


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
