"""Looks up formats by name."""

from typing import Any, cast

from anyquant.common.array_type import DTypeLike
from anyquant.common.arrays import DType, dtype_name, is_dtype
from anyquant.errors import SchemeError
from anyquant.formats.codebook import Codebook
from anyquant.formats.codec import Codec, Coded
from anyquant.formats.floating import FP32, Float
from anyquant.formats.integer import Int
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format
from anyquant.registry.entries import registry

BUILT_IN = (Int, Float, Codebook, PowerOfTwo)
_NATIVE_PREFIXES = ("float8_", "float16", "bfloat16")


def is_format(value: object) -> bool:
    # The concrete classes come first, because checking a protocol is slow.
    return isinstance(value, (*BUILT_IN, Coded, Format))


def is_codec(value: object) -> bool:
    return not isinstance(value, (str, *BUILT_IN, Coded)) and isinstance(value, Codec)


def name_if_dtype(value: Any) -> Any:
    """Return the name of a library's dtype, which also names a format, or else ``value`` itself."""
    return dtype_name(value) if is_dtype(value) and not is_format(value) else value


def get_format(format: str | Format | DTypeLike) -> Format:
    """Return the format with this name or alias, in any letter case, such as ``"fp8_e4m3"``.

    A library's dtype, such as ``torch.float8_e4m3fn``, stands for its name, and a ``Format`` is
    returned as it is. An unknown name raises ``SchemeError``.
    """
    if not isinstance(format, str) and is_format(format):
        return cast(Format, format)
    if registry().find("codecs", format):
        raise SchemeError(f"{format} is a codec for blocks of values; use it with aq.quantize")
    return cast(Format, registry().get("formats", name_if_dtype(format), SchemeError))


def get_storage_format(format: str | Format | DType) -> Format:
    """Look up the format of a scale or an offset, which may also be float32 or a dtype."""
    if not isinstance(format, str) and is_format(format):
        return cast(Format, format)
    name = format if isinstance(format, str) else dtype_name(format)
    if name.lower() in ("fp32", "f32", "float32"):
        return FP32
    return get_format(name)


def native_dtype_name(element: Format) -> str | None:
    """Return the name that array libraries give an 8- or 16-bit float format, if they have one."""
    names = (name for name in registry().names("formats") if name.startswith(_NATIVE_PREFIXES))
    return next((name for name in names if get_format(name) == element), None)


def holds_nan(element: Format) -> bool:
    return isinstance(element, Float | PowerOfTwo) and element.nan_code is not None
