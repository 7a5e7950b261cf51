"""Converts formats and schemes to and from JSON."""

from dataclasses import replace
from typing import Any

from anyquant.common.options import is_integer
from anyquant.dispatch.permutation import Permutation
from anyquant.errors import FileFormatError, PluginError, SchemeError
from anyquant.formats.codebook import Codebook
from anyquant.formats.codec import Coded
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format
from anyquant.formats.transform import Transform, get_transform, suffix_of
from anyquant.registry.entries import Entry, registry
from anyquant.scheme import Scheme

_KINDS: dict[str, Any] = {
    "int": Int,
    "float": Float,
    "codebook": Codebook,
    "power": PowerOfTwo,
    "scheme": Scheme,
}
_FIELDS = {
    "int": ("bits", "signed", "narrow"),
    "float": ("exponent_bits", "mantissa_bits", "bias", "specials", "name"),
    "codebook": ("values", "name"),
    "power": ("bits", "bias"),
    "scheme": (
        "element",
        "block",
        "axis",
        "asymmetric",
        "zero_point",
        "scale_dtype",
        "offset_dtype",
    ),
}
_NESTED = ("element", "scale_dtype", "offset_dtype")
_TYPES = {"name": str, "values": list | tuple}
_FLAGS = ("signed", "narrow", "asymmetric")
# Each level of nested scales doubles the work of decoding.
_MOST_LEVELS = 6
NEWEST_VERSION = 3
_TOO_DEEP = f"a scheme that nests more than {_MOST_LEVELS} levels of scales cannot be stored"


def describe(subject: Scheme | Format, level: int = 0) -> dict[str, Any]:
    """Describe a scheme or format as JSON. A custom format is given by its name and plugin."""
    if isinstance(subject, Scheme) and level > _MOST_LEVELS:
        raise SchemeError(_TOO_DEEP)
    if isinstance(subject, Scheme) and subject.has_runs:
        return _describe_runs(subject)
    return _describe(subject, level)


def version_for(record: Any) -> int:
    """Return the oldest layout version that can hold every description in a JSON value."""
    if isinstance(record, dict) and record.get("kind") == "runs":
        return 3 if "order" in (record["transform"] or {}) else 2
    if isinstance(record, dict):
        return version_for(list(record.values()))
    return max(map(version_for, record), default=1) if isinstance(record, list | tuple) else 1


def _describe_runs(scheme: Scheme) -> dict[str, Any]:
    """Use a separate kind, so that an older reader fails instead of ignoring the transform."""
    transform = scheme.transform and _describe_transform(scheme.transform)
    runs = {"kind": "runs", "transform": transform, "run_axis": scheme.run_axis}
    return {**_describe(scheme, 0), **runs}


def _describe_transform(transform: Transform) -> dict[str, Any]:
    if isinstance(transform, Permutation):
        return {"order": transform.encoded}
    entry = registry().find("transforms", transform.name)
    if entry is None or entry.value(transform.size) != transform:
        raise SchemeError(
            f"the transform {suffix_of(transform)} can only be saved once a plugin registers it"
        )
    return {"name": entry.name, "size": transform.size, "plugin": entry.plugin}


def _describe(subject: Scheme | Format, level: int) -> dict[str, Any]:
    for kind, cls in _KINDS.items():
        if type(subject) is cls:
            fields = {name: getattr(subject, name) for name in _FIELDS[kind]}
            nested = {key: describe(fields[key], level + 1) for key in _NESTED if fields.get(key)}
            preset = {"preset": name} if (name := getattr(subject, "preset", "")) else {}
            return {"kind": kind, **fields, **nested, **preset}
    what, value = ("codec", subject.codec) if isinstance(subject, Coded) else ("format", subject)
    entry = registry().find(f"{what}s", subject.name)
    if entry is None or entry.value != value:
        raise SchemeError(f"{what} {subject.name!r} can only be saved once a plugin registers it")
    named = {"name": entry.name, "plugin": entry.plugin}
    if isinstance(subject, Coded):
        codec = subject.codec
        return {"kind": "codec", **named, "size": codec.size, "nbytes": codec.nbytes}
    return {"kind": "registered", **named}


def scheme_from(description: Any) -> Scheme:
    try:
        scheme = _build(description, 0)
    except (TypeError, ValueError, KeyError) as error:
        raise FileFormatError(f"a stored scheme is invalid: {error!r}") from None
    if not isinstance(scheme, Scheme):
        raise FileFormatError("a format is stored where a scheme should be")
    return scheme


def _build(description: dict[str, Any], level: int) -> Any:
    kind = description["kind"]
    if kind == "scheme" and level > _MOST_LEVELS:
        raise SchemeError(_TOO_DEEP)
    if kind == "registered":
        return _entry("format", description).value
    if kind == "codec":
        codec = _entry("codec", description).value
        if (codec.size, codec.nbytes) != (description["size"], description["nbytes"]):
            raise PluginError(f"the installed codec {codec.name!r} has other blocks than this one")
        return codec
    runs = {}
    if kind == "runs" and level == 0:
        kind, runs = "scheme", _runs_from(description)
    fields = {name: description[name] for name in _FIELDS[kind]}
    for name, value in fields.items():
        if name in _NESTED and value is not None:
            fields[name] = _build(value, level + 1)
        elif name in _FLAGS and value in (False, True):
            fields[name] = bool(value)
        elif name in _FLAGS or not isinstance(value, _TYPES.get(name, object)):
            raise TypeError(f"{name} cannot be {value!r}")
    built = _KINDS[kind](**fields, **runs)
    if kind == "scheme" and "preset" in description:
        return _as_preset(built, description["preset"])
    return built


def _entry(what: str, description: dict[str, Any]) -> Entry:
    return registry().needed(f"{what}s", description["name"], description.get("plugin"))


def _runs_from(description: dict[str, Any]) -> dict[str, Any]:
    transform: Transform | None = None
    if "order" in ((stored := description["transform"]) or {}):
        transform = Permutation(stored["order"])
    elif stored is not None:
        if not (stored["size"] is None or (is_integer(stored["size"]) and stored["size"] > 1)):
            raise TypeError(f"a transform's size cannot be {stored['size']!r}")
        transform = get_transform(_entry("transform", stored).name, stored["size"])
    return {"transform": transform, "run_axis": description["run_axis"]}


def _as_preset(scheme: Scheme, name: object) -> Scheme:
    """Apply a stored preset name, unless the registered preset is a different scheme.

    Plugins assume that a scheme with a preset's name has that preset's layout.
    """
    if not isinstance(name, str):
        raise TypeError(f"preset cannot be {name!r}")
    named = scheme.as_preset(name)
    entry = registry().find("schemes", named.plain.preset)
    is_same = entry is None or replace(entry.value.plain) == replace(named.plain)
    return named if is_same else scheme
