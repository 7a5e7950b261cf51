"""Looks up formats by name."""

from typing import cast

from anyquant.common.arrays import DType, dtype_name
from anyquant.errors import SchemeError
from anyquant.formats.codebook import Codebook
from anyquant.formats.floating import FP32, Float
from anyquant.formats.integer import Int
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format
from anyquant.registry.entries import registry


def is_format(value: object) -> bool:
    # The concrete classes come first, because checking a protocol is slow.
    return isinstance(value, (Int, Float, Codebook, PowerOfTwo, Format))


def get_format(format: str | Format) -> Format:
    """Return the format with this name or alias, in any letter case, such as ``"fp8_e4m3"``.

    A ``Format`` is returned as it is. An unknown name raises ``SchemeError``.
    """
    if not isinstance(format, str) and is_format(format):
        return format
    return cast(Format, registry().get("formats", format, SchemeError))


def get_storage_format(format: str | Format | DType) -> Format:
    """Look up the format of a scale or an offset, which may also be float32 or a dtype."""
    if not isinstance(format, str) and is_format(format):
        return cast(Format, format)
    name = format if isinstance(format, str) else dtype_name(format)
    if name.lower() in ("fp32", "f32", "float32"):
        return FP32
    return get_format(name)


def holds_nan(element: Format) -> bool:
    return isinstance(element, Float | PowerOfTwo) and element.nan_code is not None
