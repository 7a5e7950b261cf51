"""Converts formats and schemes to and from JSON."""

from typing import Any

from anyquant.errors import FileFormatError, PluginError, SchemeError
from anyquant.formats.codebook import Codebook
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format
from anyquant.registry.entries import registry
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
_TOO_DEEP = f"a scheme that nests more than {_MOST_LEVELS} levels of scales cannot be stored"


def describe(subject: Scheme | Format, level: int = 0) -> dict[str, Any]:
    """Describe a scheme or format as JSON. A custom format is given by its name and plugin."""
    if isinstance(subject, Scheme) and level > _MOST_LEVELS:
        raise SchemeError(_TOO_DEEP)
    for kind, cls in _KINDS.items():
        if type(subject) is cls:
            fields = {name: getattr(subject, name) for name in _FIELDS[kind]}
            nested = {key: describe(fields[key], level + 1) for key in _NESTED if fields.get(key)}
            preset = {"preset": name} if (name := getattr(subject, "preset", "")) else {}
            return {"kind": kind, **fields, **nested, **preset}
    entry = registry().find("formats", subject.name)
    if entry is None or entry.value != subject:
        raise SchemeError(f"format {subject.name!r} can only be saved once a plugin registers it")
    return {"kind": "registered", "name": entry.name, "plugin": entry.plugin}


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
        entry = registry().find("formats", description["name"])
        if entry is None:
            raise PluginError(
                f"format {description['name']!r} needs the plugin {description['plugin']!r}, "
                "which is not installed or not loaded"
            )
        return entry.value
    fields = {name: description[name] for name in _FIELDS[kind]}
    for name, value in fields.items():
        if name in _NESTED and value is not None:
            fields[name] = _build(value, level + 1)
        elif name in _FLAGS and value in (False, True):
            fields[name] = bool(value)
        elif name in _FLAGS or not isinstance(value, _TYPES.get(name, object)):
            raise TypeError(f"{name} cannot be {value!r}")
    built = _KINDS[kind](**fields)
    if kind == "scheme" and "preset" in description:
        return _as_preset(built, description["preset"])
    return built


def _as_preset(scheme: Scheme, name: object) -> Scheme:
    """Apply a stored preset name, unless the registered preset is a different scheme.

    Plugins assume that a scheme with a preset's name has that preset's layout.
    """
    if not isinstance(name, str):
        raise TypeError(f"preset cannot be {name!r}")
    entry, named = registry().find("schemes", name), scheme.as_preset(name)
    return named if entry is None or entry.value.as_preset(name) == named else scheme
