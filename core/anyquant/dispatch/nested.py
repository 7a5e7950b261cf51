"""Converts the arrays among a call's arguments or results, however they are nested."""

from collections.abc import Callable
from typing import Any

from anyquant.scheme import Params

_PLAIN = frozenset({type(None), bool, int, float, str})


def each_leaf(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply ``convert`` to whatever tuples, dicts, params and objects with a ``_map`` hold.

    ``convert`` must return unchanged what it does not know.
    """
    if (kind := type(value)) in _PLAIN:
        return value
    if issubclass(kind, tuple):
        return getattr(kind, "_make", tuple)([each_leaf(item, convert) for item in value])
    if kind is dict:
        return {name: each_leaf(item, convert) for name, item in value.items()}
    if kind is Params:
        return Params(**each_leaf(vars(value), convert))
    return value._map(convert) if hasattr(kind, "_map") else convert(value)
