"""The kernel that computes the sums from which ``aq.error`` derives its metrics."""

import numpy as np

from anyquant_backends.kernels.cpu.compiler import kernel
from anyquant_backends.kernels.cpu.memory import load
from anyquant_backends.kernels.cpu.vectors import (
    LANES,
    absolute,
    bits_of,
    float_sum,
    floats,
    from_bits,
    ints,
    lane,
    largest_lane,
    maximum,
)

_SPAN = 2048  # This many values are summed in float32 before they join the float64 totals.


@kernel
def add_sums(x: np.ndarray, y: np.ndarray, start: int, stop: int, totals: np.ndarray) -> None:
    """Accumulate into ``totals`` the fields of ``Sums``, and then the amax of ``x``."""
    largest = peak = ints(0)
    for span in range(start, stop, _SPAN):
        signal = noise = overlap = distance = floats(0)
        for index in range(span, min(span + _SPAN, stop), LANES):
            a = load(x, index, min(stop - index, LANES))
            difference = load(y, index, min(stop - index, LANES)) - a
            signal, noise = signal + a * a, noise + difference * difference
            overlap, distance = overlap + a * difference, distance + absolute(difference)
            largest = maximum(largest, bits_of(absolute(difference)))
            peak = maximum(peak, bits_of(absolute(a)))
        totals[0] += float_sum(signal)
        totals[1] += float_sum(noise)
        totals[2] += float_sum(overlap)
        totals[3] += float_sum(distance)
    totals[4] = max(totals[4], lane(from_bits(ints(largest_lane(largest))), 0))
    totals[5] = max(totals[5], lane(from_bits(ints(largest_lane(peak))), 0))
