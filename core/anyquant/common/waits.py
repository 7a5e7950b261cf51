"""Keeps the host from waiting for a GPU, as it must to read a value there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

from anyquant.common.arrays import Array, is_lazy, is_on_device

_may_wait = ContextVar("anyquant_may_wait", default=True)
_UNCHANGED = nullcontext()


def without_waits(x: Array, nonfinite: str = "propagate") -> AbstractContextManager[None]:
    """Return a context in which a call that propagates reads nothing from the device of ``x``.

    It then works as a traced call does: what it cannot raise an error for becomes NaN.
    """
    return _not_waiting() if nonfinite == "propagate" and is_on_device(x) else _UNCHANGED


@contextmanager
def _not_waiting() -> Iterator[None]:
    token = _may_wait.set(False)
    try:
        yield
    finally:
        _may_wait.reset(token)


def is_unreadable(x: Array) -> bool:
    """Return whether the values of ``x`` are not computed yet, or must not be waited for."""
    return is_lazy(x) or (not _may_wait.get() and is_on_device(x))
