"""The means of an iteration of HQQ, in one pass. Their last bits differ from the reference's."""

import numpy as np
from numpy.typing import NDArray

from anyquant_backends.toolkit import (
    LANES,
    ThreadedKernels,
    Vector,
    absolute,
    bits_of,
    counting_from,
    float_sum,
    floats,
    from_bits,
    helper,
    kernel,
    load,
    maximum,
    minimum,
    multiply_add,
    readable,
    select,
    to_float,
)

Floats = NDArray[np.float32]

# Polynomials for log2 from 1 to 2, around 1.5, and for a power of two from -0.5 to 0.5.
_POINTS = np.cos(np.linspace(0, np.pi, 64)) / 2
_LOG, _POWER = (
    tuple(np.polyfit(_POINTS, values, degree).astype(np.float32))
    for values, degree in ((np.log2(1.5 + _POINTS), 6), (np.exp2(_POINTS), 4))
)
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.


def means(
    rows: Floats, decoded: Floats, unit: Floats, offset: Floats, p: float, penalty: float
) -> tuple[Floats, ...]:
    arrays = readable(rows), readable(decoded), readable(unit), readable(offset)
    out, length = np.empty((5, len(rows)), np.float32), rows.shape[1]

    def task(start: int, stop: int) -> None:
        _add(*arrays, start, stop, length, np.float32(p - 1), np.float32(1 / penalty), out)

    ThreadedKernels().spread(task, len(rows), 1, 4 * length)
    return tuple(out)


@helper
def _polynomial(x: Vector, coefficients: tuple[np.float32, ...]) -> Vector:
    total = floats(coefficients[0])
    for at in range(1, len(coefficients)):
        total = multiply_add(total, x, floats(coefficients[at]))
    return total


@helper
def _power(x: Vector, exponent: np.float32) -> Vector:
    """Raise normal numbers to a power between -1 and 0, to about five digits."""
    bits = bits_of(x)
    mantissa = from_bits(bits & 0x7FFFFF | 0x3F800000) - 1.5
    log = (to_float((bits >> 23) - 127) + _polynomial(mantissa, _LOG)) * floats(exponent)
    whole = log + _ROUNDER
    return from_bits(
        bits_of(_polynomial(log - (whole - _ROUNDER), _POWER)) + (bits_of(whole) << 23)
    )


@kernel
def _add(
    rows: Floats,
    decoded: Floats,
    units: Floats,
    offsets: Floats,
    start: int,
    stop: int,
    length: int,
    exponent: np.float32,
    allowance: np.float32,
    out: Floats,
) -> None:
    for row in range(start, stop):
        counts = losses = kepts = levels = overlaps = energies = floats(0)
        inverse, offset = floats(1) / floats(units[row]), floats(offsets[row])
        for at in range(0, length, LANES):
            x, value = (
                load(rows, row * length + at, length - at),
                load(decoded, row * length + at, length - at),
            )
            is_used = (x == x) & (counting_from(0) < min(length - at, LANES))
            error = select(is_used, (x - value) * inverse, 0)
            level = select(is_used, (value - offset) * inverse, 0)
            size = minimum(maximum(absolute(error), floats(2.0**-40)), floats(2.0**100))
            slope = _power(size, exponent)
            bound = slope * floats(allowance)
            kept = minimum(maximum(error, floats(0) - bound), bound)
            counts, losses = (
                counts + select(is_used, floats(1), 0),
                losses + select(is_used, slope * size, 0),
            )
            kepts, overlaps = kepts + kept, multiply_add(kept, level, overlaps)
            levels, energies = levels + level, multiply_add(level, level, energies)
        share = 1 / max(float_sum(counts), 1)
        for index, total in enumerate((losses, kepts, levels, overlaps, energies)):
            out[index, row] = float_sum(total) * share
