"""Parses scheme names: ``FORMAT[-asym][-row|-chN|-gN|-NxM]`` or a preset, then any transform."""

import dataclasses
import re
from typing import Any, cast

from anyquant.common.array_type import DTypeLike
from anyquant.common.arrays import is_dtype
from anyquant.common.options import suggestion
from anyquant.errors import SchemeError
from anyquant.formats.codec import Codec
from anyquant.formats.lookup import is_codec, is_format, name_if_dtype
from anyquant.formats.protocol import Format
from anyquant.formats.transform import get_transform
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme

_GRAMMAR = "FORMAT[-asym][-row|-chN|-gN|-NxM][-hN]"
_TRANSFORMED = re.compile(r"(?P<plain>.+)-(?P<name>[a-z]+?)(?P<size>row|[0-9]{1,18})")
_SUFFIX = re.compile(
    r"(?P<asym>-asym)?(?:-(?:(?P<row>row)|ch(?P<axis>-?[0-9]{1,3})|g(?P<group>[0-9]{1,18})"
    r"|(?P<rows>[0-9]{1,18})x(?P<columns>[0-9]{1,18})))?"
)


def get_scheme(
    scheme: str | Scheme | Format | Codec | DTypeLike, *, scale_dtype: Any = None
) -> Scheme:
    """Return the ``Scheme`` that a name stands for.

    Args:
        scheme: a preset such as ``"nf4"``, or ``FORMAT[-asym][-row|-chN|-gN|-NxM]``, in any
            letter case. Either may end in a transform, such as ``-h128``. A ``Scheme`` is returned
            as it is, and a ``Format`` or a ``Codec`` gets one scale per tensor. A library's dtype,
            such as ``torch.float8_e4m3fn``, stands for its name.
        scale_dtype: a format, dtype or ``Scheme`` that replaces the format of the scales.

    Returns:
        The scheme.

    Raises:
        SchemeError: the name or ``scale_dtype`` is unknown, or ``scale_dtype`` is given for a
            scheme without scales.

    Examples:
        >>> import anyquant as aq
        >>> aq.get_scheme("INT4-asym-g128", scale_dtype="bf16")
        <Scheme int4-asym-g128 (bf16 scale)>
        >>> aq.get_scheme("fp8-128x128").block
        (128, 128)
    """
    if isinstance(scheme, str):
        memo, key = registry().memo, ("scheme", scheme)
        resolved = cast(Scheme, memo.get(key) or memo.setdefault(key, _parse(scheme)))
    elif isinstance(scheme, Scheme):
        resolved = scheme
    elif is_format(scheme) or is_codec(scheme):
        resolved = Scheme(cast(Format, scheme))
    elif is_dtype(scheme):
        resolved = get_scheme(name_if_dtype(scheme))
    else:
        raise SchemeError(f"expected a Scheme or a name such as 'int4-g64', got {scheme!r}")
    if scale_dtype is None:
        return resolved
    if not resolved.scaled:
        raise SchemeError(f"{resolved} is a cast without scales, so scale_dtype does not apply")
    return dataclasses.replace(resolved, scale_dtype=scale_dtype)


def _parse(text: str) -> Scheme:
    name = text.strip().lower()
    head = name.partition("-")[0]
    tail = name[len(head) :]
    entry = registry().find("formats", head) or registry().find("codecs", head)
    if preset := registry().find("schemes", name):
        scheme: Scheme = preset.value
        return scheme.as_preset(preset.name) if scheme.scaled else scheme
    if (parts := _TRANSFORMED.fullmatch(name)) and registry().find("transforms", parts["name"]):
        return _transformed(text, *parts.groups())
    if (preset := registry().find("schemes", head)) and not (entry and preset.value.scaled):
        raise SchemeError(
            f"unknown scheme {text!r}: {head} is a preset and takes no suffix but a transform's"
        )
    if entry is None:
        known = {known + tail for known in registry().names("formats", "codecs")}
        hint = suggestion(name, known | set(registry().names("schemes")))
        remedy = hint if hint.endswith("?") else "`anyquant list` shows the formats and presets"
        raise SchemeError(f"unknown scheme {text!r}; {remedy}")
    suffix = _SUFFIX.fullmatch(tail)
    if suffix is None:
        raise SchemeError(
            f"unknown scheme {text!r}; {_suffix_hint(head, tail)} Names are {_GRAMMAR}"
        )
    block: tuple[int | None, ...] | None = None
    if suffix["row"]:
        block = (None,)
    elif sizes := [suffix[key] for key in ("group", "rows", "columns") if suffix[key]]:
        block = tuple(map(int, sizes))
    axis = int(suffix["axis"]) if suffix["axis"] else None
    return Scheme(entry.value, block, axis=axis, asymmetric=bool(suffix["asym"]))


def _transformed(text: str, plain: str, name: str, size: str) -> Scheme:
    if _TRANSFORMED.fullmatch(plain) and (scheme := _parse(plain)).transform is not None:
        raise SchemeError(f"unknown scheme {text!r}: {scheme} has a transform already")
    if size != "row" and int(size) < 2:
        raise SchemeError(f"unknown scheme {text!r}: a transform's runs have at least 2 values")
    transform = get_transform(name, None if size == "row" else int(size))
    return _parse(plain).with_transform(transform)


def _suffix_hint(head: str, tail: str) -> str:
    number = next(iter(re.findall("[0-9]+", tail)), None)
    blocks = ["-row", f"-g{number}", f"-{number}x{number}"] if number else ["", "-row", "-g128"]
    if "-g" in tail and number:
        blocks = [f"-g{number}"]
    elif "ch" in tail:
        blocks = [f"-ch{number or 0}"]
    hint = suggestion(head + tail, [head + "-asym" * ("asym" in tail) + block for block in blocks])
    return hint if hint.endswith("?") else f"{hint}."
