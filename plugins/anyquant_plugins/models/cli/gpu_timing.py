"""Times work that a GPU runs after the call has returned."""

import statistics
from collections.abc import Callable
from time import perf_counter

from anyquant.extend import Array

CALLS, RUNS = 20, 5


def microseconds(call: Callable[[], object], matrix: Array) -> float:
    """Return the median time of a call. Reading from ``matrix`` waits for its device."""
    times = []
    for _ in range(RUNS + 1):  # The first run compiles and probes.
        start = perf_counter()
        for _ in range(CALLS):
            call()
        matrix[0, 0].item()
        times.append((perf_counter() - start) / CALLS)
    return 1e6 * statistics.median(times[1:])
