"""Checks for the names and keyword options that users type."""

import bisect
import difflib
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeGuard

from anyquant.errors import OptionError


def suggestion(name: object, known: Iterable[str]) -> str:
    """Return the end of an error message, which gives the nearest known name or all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"


class NameIndex:
    """Finds the name nearest to a mistyped one, without comparing it with all of them."""

    _NEIGHBOURS = 8

    def __init__(self, names: Collection[str]) -> None:
        # A typo leaves the start or the end intact, so the name is a neighbour in one order.
        self._sorted = {step: sorted(name[::step] for name in names) for step in (1, -1)}

    def nearest(self, name: str) -> str:
        candidates: set[str] = set()
        for step, names in self._sorted.items():
            place = bisect.bisect(names, name[::step])
            near = names[max(place - self._NEIGHBOURS, 0) : place + self._NEIGHBOURS]
            candidates.update(neighbour[::step] for neighbour in near)
        return difflib.get_close_matches(name, candidates, n=1, cutoff=0)[0]


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{option} cannot be {value!r}; choose from {', '.join(choices)}")


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_number(option: str, value: object, holds: Callable[[float], bool], wanted: str) -> float:
    """Return ``value`` as a float, if it is a real number for which ``holds`` is true.

    Otherwise raise ``OptionError`` with the message "OPTION must be WANTED, not VALUE".
    """
    with suppress(OverflowError):  # float() raises this for a huge integer.
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and holds(float(value)):
            return float(value)
    raise OptionError(f"{option} must be {wanted}, not {value!r}")


def check_flag(option: str, value: object) -> None:
    """Raise ``OptionError`` unless ``value`` is True or False."""
    if not isinstance(value, bool):
        raise OptionError(f"{option} must be True or False, not {value!r}")


def check_count(option: str, value: object, most: int | None = None) -> None:
    """Raise ``OptionError`` unless ``value`` is a positive integer, of at most ``most``."""
    if not is_integer(value) or value < 1:
        raise OptionError(f"{option} must be a positive integer, not {value!r}")
    if most is not None and value > most:
        raise OptionError(f"{option} must be at most {most:,}, not {value:,}")


@lru_cache(maxsize=256)
def keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """Return the parameter names of a class, or those of a function after its first.

    Return None if it takes ``**kwargs``.
    """
    parameters = list(inspect.signature(function).parameters.values())
    parameters = parameters if isinstance(function, type) else parameters[1:]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return frozenset(parameter.name for parameter in parameters)


def check_keywords(owner: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    accepted = keywords(function) if options else None
    for name in options:
        if accepted is not None and name not in accepted:
            remedy = suggestion(name, accepted) if accepted else "it takes none"
            raise OptionError(f"{owner} has no option {name!r}; {remedy}")
