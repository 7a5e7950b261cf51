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
        memo, key = registry().memo, ("method", method, scheme and scheme.preset)
        found = memo.get(key) or memo.setdefault(key, _bound(method, options, scheme))
        return cast("partial[Params | QuantizedTensor]", found)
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


def method_options(method: str | Method, scheme: Scheme | None = None) -> Collection[str]:
    return keywords(_find_method(method, scheme)) or ()


def _find_method(method: str | Method, scheme: Scheme | None) -> Callable[..., Any]:
    if callable(method):
        return method
    find = registry().find
    own = find("methods", f"{scheme.preset}:{method}") if scheme and scheme.preset else None
    entry = own or find("methods", method) or find("observers", method)
    if entry is None:
        if find("layer_methods", method):
            raise OptionError(f"the method {method} needs a model and calibration data")
        known = {
            name
            for name in registry().names("methods", "observers", "layer_methods")
            if ":" not in name
        }
        raise OptionError(f"unknown method {method!r}; {suggestion(method, known)}")
    return cast(Callable[..., Any], entry.value)
