"""Assertions for the conformance checks, which report the rule and the value that breaks it."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from anyquant.common.arrays import Array, dtype_name, flatten, namespace
from anyquant.dispatch.deferral import compiling_at_once
from anyquant.dispatch.lookup import host
from anyquant.errors import ConformanceError, NonFiniteError
from anyquant.tensor import QuantizedTensor

# The squared error of a scale search may differ between backends by this relative amount.
SEARCH_TOLERANCE = 1e-3


class Violation(Exception):
    """A failed requirement. The enclosing ``rule`` adds the rule's name and its subject."""


@contextmanager
def rule(name: str, subject: str) -> Iterator[None]:
    """Turn any exception or ``RuntimeWarning`` inside into a ``ConformanceError`` for this rule."""
    try:
        with warnings.catch_warnings(), compiling_at_once():
            warnings.simplefilter("error", RuntimeWarning)
            yield
    except ConformanceError:
        raise
    except Violation as violation:
        raise ConformanceError(f"{subject} breaks the rule {name!r}: {violation}", name) from None
    except Exception as error:
        problem = f"it raised {type(error).__name__}: {error}"
        if "item assignment" in str(error).lower():
            problem = (
                "it assigns to a part of an array, which this library does not allow; make a new "
                f"array with where, concat or stack ({str(error).partition('.')[0]})"
            )
        raise ConformanceError(f"{subject} breaks the rule {name!r}: {problem}", name) from error


def require(holds: object, problem: str) -> None:
    if not holds:
        raise Violation(problem)


def require_all(holds: Array, problem: str, /, **shown: Array) -> None:
    """Require all of ``holds``. Format ``problem`` with ``shown`` at the first failing index."""
    (failures,) = namespace(holds).nonzero(~flatten(holds))
    if failures.shape[0]:
        first = int(failures[0])
        values = {name: f"{float(flatten(array)[first]):.9g}" for name, array in shown.items()}
        where = f"at flat index {first}; {failures.shape[0]} of {math.prod(holds.shape)} fail"
        raise Violation(f"{problem.format(**values)} ({where})")


def require_kind(array: Array, dtype: str, shape: tuple[int, ...], what: str) -> None:
    actual = dtype_name(array.dtype), tuple(array.shape)
    require(actual == (dtype, tuple(shape)), f"{what} is {actual}, not {(dtype, tuple(shape))}")


def require_same(actual: Array, expected: Array, what: str, tolerance: float = 0) -> None:
    """Require the same dtype, shape and values and, without a tolerance, the same sign of zero."""
    actual, expected = host().adopt(actual), host().adopt(expected)
    require_kind(actual, dtype_name(expected.dtype), expected.shape, what)
    xp, a, b = namespace(actual), precise(actual), precise(expected)
    same = (a == b) & (xp.signbit(a) == xp.signbit(b)) | (xp.isnan(a) & xp.isnan(b))
    if tolerance:
        same |= xp.abs(a - b) <= tolerance * xp.abs(b)
    require_all(same, f"{what} has {{a}} instead of {{b}}", a=a, b=b)


def require_same_arrays(
    actual: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float = 0
) -> None:
    require(actual.keys() == expected.keys(), f"there are {[*actual]} instead of {[*expected]}")
    for name, array in expected.items():
        require_same(actual[name], array, f"the {name}", tolerance)


def require_same_tensor(actual: QuantizedTensor, expected: QuantizedTensor, what: str = "") -> None:
    for name, part in expected.parts.items():
        if isinstance(part, QuantizedTensor):
            require_same_tensor(actual.parts[name], part, f"{what}{name}'s ")
        else:
            require_same(actual.parts[name], part, f"the {what}{name}")
    require_same(actual.codes, expected.codes, f"the array of {what}codes")
    require_same(actual.data, expected.data, f"the stream of packed {what}codes")


def require_finite(actual: Array, given: Array) -> None:
    actual, given = precise(actual), precise(given)
    require_all(namespace(actual).isfinite(actual), "{x} came back as {y}", x=given, y=actual)


def require_equal_copies(value: object) -> None:
    require(copy.deepcopy(value) in {value}, "a copy is unequal; use a frozen dataclass")


def require_same_error(x: Array, actual: Array, expected: Array) -> None:
    ours, theirs = squared_error(x, actual), squared_error(x, expected)
    close = math.isclose(ours, theirs, rel_tol=SEARCH_TOLERANCE)
    require(close, f"its squared error is {ours:.6g}, and the reference's {theirs:.6g}")


@contextmanager
def refusing_non_finite() -> Iterator[None]:
    try:
        yield
    except NonFiniteError:
        return
    raise Violation("NaN or infinity in the input raised no NonFiniteError")


def precise(x: Array) -> Array:
    """Return ``x`` on the host in float64, where squares of float32 values cannot overflow."""
    x = host().adopt(x)
    return namespace(x).asarray(x, dtype=namespace(x).float64)


def squared_error(x: Array, restored: Array) -> float:
    difference = precise(x) - precise(restored)
    return float(namespace(difference).sum(difference * difference))
