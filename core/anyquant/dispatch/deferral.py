"""Decides when enough work has been done to repay compiling a kernel."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from anyquant.errors import OptionError

_VARIABLE = "ANYQUANT_COMPILE_AFTER"
# The reference casts this many values in about the time that it takes to load a cached kernel.
_USUAL_LIMIT = 2**23
_CALL_COST = 2**15  # The fixed cost of a call of the reference, in values.
_at_once = ContextVar("anyquant_compile_at_once", default=False)


class Deferral:
    """Counts the values that the reference handles while a kernel is not loaded yet.

    Use it only for kernels that give the reference's bits, so that no result depends on the count.
    """

    def __init__(self) -> None:
        self._done, self._is_over = 0, False

    def is_over(self, values: int) -> bool:
        """Count a call on so many values, and return whether the kernel should run it."""
        if not self._is_over:
            self._done += max(values, _CALL_COST)
            self._is_over = _at_once.get() or self._done > _limit()
        return self._is_over


@contextmanager
def compiling_at_once() -> Iterator[None]:
    token = _at_once.set(True)
    try:
        yield
    finally:
        _at_once.reset(token)


def _limit() -> int:
    text = os.environ.get(_VARIABLE, "").strip()
    if text and not text.isdecimal():
        raise OptionError(f"{_VARIABLE} must be a number of values, such as 0, not {text!r}")
    return int(text) if text else _USUAL_LIMIT
