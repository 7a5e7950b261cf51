"""How many threads the CPU kernels use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from anyquant.common.options import check_count
from anyquant.errors import OptionError

_count: int | None = None
thread_count: ContextVar[int | None] = ContextVar("anyquant_threads", default=None)


def set_num_threads(count: int | None) -> None:
    """Set the number of threads that the CPU kernels use in this process.

    None restores the default. Results do not depend on the number of threads.
    """
    global _count
    if count is not None:
        check_count("the thread count", count)
    _count = None if count is None else int(count)


def get_num_threads() -> int:
    """Return the number of threads that the CPU kernels use.

    Unless it was set, it is ``ANYQUANT_NUM_THREADS`` or else the number of usable cores.
    """
    if (count := thread_count.get() or _count) is not None:
        return count
    text = os.environ.get("ANYQUANT_NUM_THREADS", "").strip()
    if not text:
        return _usable_cores()
    if not text.isdecimal() or int(text) < 1:
        raise OptionError(f"ANYQUANT_NUM_THREADS must be a positive integer, not {text!r}")
    return int(text)


@contextmanager
def use_threads(count: int) -> Iterator[None]:
    """Use ``count`` threads for the calls that the current thread makes in a ``with`` block.

    A backend uses this to follow its own library's thread setting.
    """
    token = thread_count.set(count)
    try:
        yield
    finally:
        thread_count.reset(token)


@cache
def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
