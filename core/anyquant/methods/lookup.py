"""Resolves the ``method=`` argument to a function that takes ``Blocks``."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, cast

from anyquant.common.options import check_keywords, keywords, suggestion
from anyquant.errors import OptionError
from anyquant.registry.entries import registry
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor

Method = Callable[..., Params | QuantizedTensor]


def get_method(
    method: str | Method, options: Mapping[str, Any], scheme: Scheme | None = None
) -> "partial[Params | QuantizedTensor]":
    """Look up a method or an observer, check that it accepts ``options``, and bind them."""
    if not options and isinstance(method, str):
        memo, key = registry().memo, ("method", method, _owners(scheme))
        bound = memo.get(key) or memo.setdefault(key, _bound(method, options, scheme))
        return cast("partial[Params | QuantizedTensor]", bound)
    return _bound(method, options, scheme)


def _bound(
    method: str | Method, options: Mapping[str, Any], scheme: Scheme | None
) -> "partial[Params | QuantizedTensor]":
    source = _find_method(method, scheme)
    if options:
        check_keywords(f"method {getattr(method, '__name__', method)!r}", source, options)
    if isinstance(source, type):
        return partial(source(**options).choose_once)
    return partial(source, **options)


def default_method(
    scheme: Scheme, rounding: str = "nearest_even", options: Collection[str] = ()
) -> str:
    """Below 4 bits, a scale that spans the range would round most values to zero."""
    if (scheme.element.bits >= 4 and not scheme.codec) or has_own_method("minmax", scheme):
        return "minmax"
    if scheme.codec:
        return "rms"
    # The search assumes rounding to nearest, and these options say how to span the range.
    is_spanned = "convention" in options or "scale_rule" in options
    return "minmax" if is_spanned or not rounding.startswith("nearest") else "mse"


def without_search(scheme: Scheme, has_params: bool = False) -> dict[str, Any]:
    """Return the keywords that replace a default search, whose near-ties differ by backend."""
    searches = scheme.scaled and not has_params and default_method(scheme) == "mse"
    return {"method": "minmax"} if searches else {}


def method_name(method: object) -> str:
    """Return the name to show for a method that is given as a name, a class or an object."""
    return method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)


def method_options(method: str | Method, scheme: Scheme | None = None) -> Collection[str]:
    return keywords(_find_method(method, scheme)) or ()


def takes_option(method: str | Method, scheme: Scheme, name: str) -> bool:
    accepted = keywords(_find_method(method, scheme))
    return accepted is None or name in accepted


def has_own_method(method: str, scheme: Scheme) -> bool:
    """Return whether the scheme's preset or format replaces this method."""
    return any(registry().find("methods", f"{owner}:{method}") for owner in _owners(scheme))


def are_bundled(chooser: object, scheme: Scheme) -> bool:
    """Return whether a method or a calibrator, and the scheme's own code, came with anyquant."""
    parts = chooser, scheme.element, scheme.transform or chooser
    return all(map(registry().is_bundled, parts))


def _owners(scheme: Scheme | None) -> tuple[str, ...]:
    """Return the prefixes of the methods that replace the general ones for this scheme."""
    if scheme is None:
        return ()
    by_format = "" if scheme.two_sided else f"{scheme.element.name}-*"
    return tuple(filter(None, (scheme.plain.preset, by_format)))


def _find_method(method: str | Method, scheme: Scheme | None) -> Callable[..., Any]:
    if callable(method) and not hasattr(method, "solve"):
        return method
    find, names = registry().find, (*(f"{owner}:{method}" for owner in _owners(scheme)), method)
    entry = next(filter(None, (find("methods", name) for name in names)), None)
    if entry := entry or find("observers", method):
        return cast(Callable[..., Any], entry.value)
    # A plugin may declare a further kind of method, which cannot work from a tensor alone.
    kinds = [name for name, kind in registry().kinds.items() if kind.argument == "method"]
    if hasattr(method, "solve") or any(find(kind, method) for kind in kinds):
        raise OptionError(f"the method {method_name(method)} needs a model and calibration data")
    known = {name for name in registry().names(*kinds) if ":" not in name}
    raise OptionError(f"unknown method {method!r}; {suggestion(method, known)}")
