"""Measures of work and memory that do not depend on the machine or its load."""

import gc
import sys
import tracemalloc


def steps(call):
    """The number of Python lines that ``call`` runs, counting each turn of a loop."""
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return count


def assert_linear(prepare, size):
    """``prepare(size)`` returns a call. Each further part must cost no more than the earlier ones.

    Differences leave the fixed cost out, so that small sizes already show a quadratic term.
    """
    prepare(2)()  # imports and fills the caches
    small, medium, large = (steps(prepare(size * factor)) for factor in (1, 2, 10))
    assert small < medium
    assert (large - medium) / 8 <= 1.05 * (medium - small)


def peak_bytes(call):
    gc.collect()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
