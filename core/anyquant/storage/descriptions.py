"""Formats and schemes as JSON."""

from typing import Any

from anyquant.errors import FileFormatError, PluginError, SchemeError
from anyquant.formats.codebook import Codebook
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format
from anyquant.registry import registry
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


def describe(subject: Scheme | Format) -> dict[str, Any]:
    """Formats declared as data are spelled out; any other is named, with its plugin."""
    for kind, cls in _KINDS.items():
        if type(subject) is cls:
            fields = {name: getattr(subject, name) for name in _FIELDS[kind]}
            nested = {name: describe(fields[name]) for name in _NESTED if fields.get(name)}
            preset = {"preset": name} if (name := getattr(subject, "preset", "")) else {}
            return {"kind": kind, **fields, **nested, **preset}
    entry = registry().find("formats", subject.name)
    if entry is None or entry.value != subject:
        raise SchemeError(f"format {subject.name!r} can only be saved once a plugin registers it")
    return {"kind": "registered", "name": entry.name, "plugin": entry.plugin}


def scheme_from(description: Any) -> Scheme:
    try:
        scheme = _build(description)
        hash(scheme)
    except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise FileFormatError(f"a stored scheme is invalid: {error!r}") from None
    if not isinstance(scheme, Scheme):
        raise FileFormatError("a format is stored where a scheme should be")
    return scheme


def _build(description: dict[str, Any]) -> Any:
    kind = description["kind"]
    if kind == "registered":
        entry = registry().find("formats", description["name"])
        if entry is None:
            raise PluginError(
                f"format {description['name']!r} needs the plugin {description['plugin']!r}, "
                "which is not installed or not loaded"
            )
        return entry.value
    fields = {name: description[name] for name in _FIELDS[kind]}
    if not isinstance(fields.get("name", ""), str):
        raise TypeError("a name must be a string")
    nested = {name: _build(fields[name]) for name in _NESTED if fields.get(name) is not None}
    built = _KINDS[kind](**{**fields, **nested})
    return built.as_preset(str(description["preset"])) if "preset" in description else built
