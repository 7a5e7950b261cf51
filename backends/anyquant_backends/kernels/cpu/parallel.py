"""Runs a kernel on several threads."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

Result = TypeVar("Result")

Span = tuple[int, int]

# Handing work to a thread takes about as long as streaming this many values.
GRAIN = 2**17
_LONG = 2**23
_MOST_THREADS = 512

# Another library's way to call a function on all of its threads, which ours would compete with.
borrowed: ContextVar[Callable[[Callable[[], None], int], None] | None] = ContextVar(
    "anyquant_borrowed_threads", default=None
)

_lock = threading.Lock()
_pool: ThreadPoolExecutor | None = None


def spans(size: int, multiple: int, parts: int) -> list[Span]:
    """Split ``range(size)`` into at most ``parts`` spans, cut at multiples of ``multiple``."""
    step = -(-size // (multiple * max(parts, 1))) * multiple
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def task_count(work: int, threads: int) -> int:
    """Return one task per thread or, for long work, several, so a slow thread delays less."""
    return 1 if threads == 1 else min(work // GRAIN, max(threads, min(work // _LONG, 4 * threads)))


def run(task: Callable[[int, int], Result], work: Sequence[Span], threads: int) -> list[Result]:
    """Run ``task(start, stop)`` for every span, on the calling thread and the thread pool."""
    if threads == 1 or len(work) == 1:
        return [task(*span) for span in work]
    results: dict[int, Result] = {}
    waiting = deque(enumerate(work))  # Without the GIL, an iterator could yield a span twice.

    def drain() -> None:
        while True:
            try:
                index, span = waiting.popleft()
            except IndexError:
                return
            results[index] = task(*span)

    together = borrowed.get() if len(work) >= threads else None
    (together or _on_our_threads)(drain, min(threads, len(work)))
    return [results[index] for index in range(len(work))]


def _on_our_threads(function: Callable[[], None], threads: int) -> None:
    helpers: list[Future[None]] = []
    with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter exits.
        helpers.extend(_executor().submit(function) for _ in range(threads - 1))
    try:
        function()
    finally:
        for future in helpers:
            if not future.cancel():
                future.result()


def _executor() -> ThreadPoolExecutor:
    global _pool
    with _lock:
        if _pool is None:
            _pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="anyquant")
        return _pool


def _forget_threads() -> None:
    """Reset the pool in a forked child, which has none of its parent's threads."""
    global _lock, _pool
    _lock, _pool = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
