"""MLX's modes as schemes, and the arrays that it stores for a layer, by their suffixes."""

from contextlib import suppress
from typing import Any

import anyquant as aq
from anyquant.formats.lookup import get_storage_format
from anyquant_plugins.models.formats.packed.fields import (
    CODES,
    OFFSET,
    SCALE,
    Field,
    Layout,
    float_scale_dtype,
)

WIDTHS, GROUPS = (2, 3, 4, 5, 6, 8), (128, 64, 32)
# Each mode besides "affine" has these elements, groups and scales. Its NVFP4 has no tensor scale.
_FLOAT_MODES = {
    "mxfp4": ("fp4_e2m1", 32, "e8m0"),
    "mxfp8": ("fp8_e4m3", 32, "e8m0"),
    "nvfp4": ("fp4_e2m1", 16, "fp8_e4m3"),
}
_WEIGHT = Field(".weight", CODES, "uint32")


def layout_of(scheme: aq.Scheme) -> Layout:
    if scheme.has_offset:
        return _WEIGHT, Field(".scales", SCALE), Field(".biases", OFFSET)
    return _WEIGHT, Field(".scales", SCALE, "uint8")


def scheme_from(settings: dict[str, Any], scale_dtype: str) -> aq.Scheme:
    """Return the scheme that a config's ``bits``, ``group_size`` and ``mode`` describe."""
    mode, bits, size = settings.get("mode") or "affine", *map(settings.get, ("bits", "group_size"))
    if mode == "affine" and type(bits) is type(size) is int and bits in WIDTHS and size in GROUPS:
        element, storage = aq.Int(bits, signed=False), get_storage_format(scale_dtype)
        return aq.Scheme(element, (size,), scale_dtype=storage, offset_dtype=storage)
    if isinstance(mode, str) and mode in _FLOAT_MODES:
        scheme = _float_scheme(mode)
        if (bits, (size,)) == (scheme.element.bits, scheme.block):
            return scheme
    raise aq.FileFormatError(
        f"anyquant cannot read the mode {mode!r} with {bits!r} bits in groups of {size!r}"
    )


def settings_of(scheme: aq.Scheme) -> dict[str, Any]:
    """Return the config's entry for layers in a scheme. Raise if MLX has no mode for it."""
    sizes = {"group_size": (scheme.block or (None,))[-1], "bits": scheme.element.bits}
    for mode in _FLOAT_MODES:
        if scheme.as_preset("") == _float_scheme(mode).as_preset("") or scheme.preset == mode:
            return sizes | {"mode": mode}
    is_plain = float_scale_dtype(scheme) is not None and not scheme.preset
    is_grouped = len(scheme.block or ()) == 1 and sizes["group_size"] in GROUPS
    if is_plain and is_grouped and isinstance(scheme.element, aq.Int) and sizes["bits"] in WIDTHS:
        return sizes | {"mode": "affine"}
    raise aq.SchemeError(
        "MLX holds integers of 2 to 6 or 8 bits in groups of 32, 64 or 128, such as int4-g64, and "
        f"{', '.join(_FLOAT_MODES)}, not {scheme}"
    )


def stored_scheme(scheme: aq.Scheme) -> aq.Scheme:
    """Integers always get an offset, since MLX stores one anyway."""
    return scheme_from(settings_of(scheme), float_scale_dtype(scheme) or "")


def _float_scheme(mode: str) -> aq.Scheme:
    element, size, scales = _FLOAT_MODES[mode]
    scheme = aq.get_scheme(f"{element}-g{size}", scale_dtype=scales)
    with suppress(aq.SchemeError):  # The preset's plugin may be disabled.
        return scheme.as_preset(mode) if aq.get_scheme(mode).as_preset("") == scheme else scheme
    return scheme
