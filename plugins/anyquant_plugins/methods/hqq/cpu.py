"""All of HQQ's turns on a few blocks at a time. The last bits differ from the reference's."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyquant import Int, Params, Scheme
from anyquant.definition.scales import Storage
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
    nearest_level,
    readable,
    record_of,
    select,
    store,
    to_float,
)
from anyquant_plugins.methods.hqq import SETTLED

Floats = NDArray[np.float32]

# Polynomials for log2 from 1 to 2, around 1.5, and for a power of two from -0.5 to 0.5.
_POINTS = np.cos(np.linspace(0, np.pi, 64)) / 2
_LOG, _POWER = (
    tuple(np.polyfit(_POINTS, values, degree).astype(np.float32))
    for values, degree in ((np.log2(1.5 + _POINTS), 4), (np.exp2(_POINTS), 3))
)
_ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in the low bits.
# The rows of a thread's scratch memory, which has a column for each of the blocks at hand.
_SCALE, _OFFSET, _COUNT, _LOSS, _KEPT, _LEVEL, _OVERLAP, _ENERGY, _END = range(0, 9 * LANES, LANES)


class Part(NamedTuple):
    """The scales or the offsets, and how they are stored: as levels of a format, times units."""

    values: Floats
    is_rounded: bool
    element: Any
    units: Floats


def refined(
    rows: Floats, scheme: Scheme, first: Params, p: float, penalties: tuple[float, ...]
) -> Params | None:
    def flat(values: Any) -> Floats:
        return np.full(len(rows), np.ravel(values), np.float32)

    def storage_of(name: str) -> Storage:
        return Storage.fit(scheme.parts.get(name), rows, first.scale.shape, first.inner(name))

    def part(name: str) -> Part:
        stored, outer = (storage := storage_of(name)).scheme, storage.flat_params
        is_plain = stored is None or not (stored.two_sided or stored.zero_point)
        element = record_of(stored.element if stored else Int(8)) if is_plain else None
        values = flat(first._arrays().get(name, 0))
        return Part(values, stored is not None, element, flat(outer.scale if outer else 1))

    element, scales, offsets = record_of(scheme.element), part("scale"), part("offset")
    if None in (element, scales.element, offsets.element):
        return None
    least = np.abs(storage_of("scale").round_scale(flat(0)))
    zeros = flat(first._arrays().get("zero_point", 0))
    setup = element, scales, offsets, zeros, least, scheme.has_offset, np.float32(p - 1)
    x, length = readable(rows), rows.shape[1]
    allowances = np.reciprocal(penalties, dtype=np.float32)

    def task(start: int, stop: int) -> None:
        _refine(x, start, stop, length, *setup, allowances, np.zeros(_END, np.float32))

    ThreadedKernels().spread(task, len(rows), LANES, 4 * length * len(penalties))
    scale, offset = (own.values.reshape(first.scale.shape) for own in (scales, offsets))
    return dataclasses.replace(first, scale=scale, offset=offset if scheme.has_offset else None)


@helper
def _polynomial(x: Vector, coefficients: tuple[np.float32, ...]) -> Vector:
    total = floats(coefficients[0])
    for at in range(1, len(coefficients)):
        total = multiply_add(total, x, floats(coefficients[at]))
    return total


@helper
def _power(x: Vector, exponent: np.float32) -> Vector:
    """Raise normal numbers to a power between -1 and 0, to about four digits."""
    bits = bits_of(x)
    mantissa = from_bits(bits & 0x7FFFFF | 0x3F800000) - 1.5
    log = (to_float((bits >> 23) - 127) + _polynomial(mantissa, _LOG)) * floats(exponent)
    whole = log + _ROUNDER
    return from_bits(
        bits_of(_polynomial(log - (whole - _ROUNDER), _POWER)) + (bits_of(whole) << 23)
    )


@helper
def _stored(part: Part, values: Vector, first: int, count: int) -> Vector:
    if not part.is_rounded:
        return values
    unit = load(part.units, first, count)
    return nearest_level(part.element, values / unit, floats(0)) * unit


@helper
def _add_block(
    x: Floats, start: int, length: int, rule: Any, unit: np.float32, sums: Floats, slot: int
) -> None:
    """Write the sums of which the reference takes the means."""
    element, zero, exponent, allowance, has_offset = rule
    scale, offset = floats(sums[_SCALE + slot]), floats(sums[_OFFSET + slot])
    counts = losses = kepts = levels = overlaps = energies = floats(0)
    inverse = floats(1) / floats(unit)
    for at in range(0, length, LANES):
        value = load(x, start + at, length - at)
        is_used = (value == value) & (counting_from(0) < min(length - at, LANES))
        scaled = nearest_level(element, (value - offset) / scale, floats(zero)) * scale
        error = select(is_used, (value - (scaled + offset)) * inverse, 0)
        level = select(is_used, scaled * inverse, 0)
        size = maximum(absolute(error), floats(2.0**-40))
        slope = _power(size, exponent)
        bound = slope * floats(allowance)
        kept = minimum(maximum(error, floats(0) - bound), bound)
        counts, losses = counts + select(is_used, floats(1), 0), multiply_add(slope, size, losses)
        kepts, overlaps = kepts + kept, multiply_add(kept, level, overlaps)
        levels, energies = levels + level, multiply_add(level, level, energies)
    sums[_LOSS + slot], sums[_OVERLAP + slot] = float_sum(losses), float_sum(overlaps)
    sums[_ENERGY + slot] = float_sum(energies)
    if has_offset:  # Otherwise the sums are only compared, or divided by one another.
        sums[_KEPT + slot], sums[_LEVEL + slot] = float_sum(kepts), float_sum(levels)
        sums[_COUNT + slot] = float_sum(counts)


@helper
def _fit(sums: Floats, has_offset: bool) -> tuple[Vector, Vector, Vector]:
    """Return each block's mean loss, the stretch of its scale, and its shift in units."""
    share = floats(1) / maximum(load(sums, _COUNT, LANES), floats(1))
    overlap, energy = load(sums, _OVERLAP, LANES) * share, load(sums, _ENERGY, LANES) * share
    kept, level = load(sums, _KEPT, LANES) * share, load(sums, _LEVEL, LANES) * share
    if has_offset:
        overlap, energy = overlap - kept * level, energy - level * level
    stretch = overlap / maximum(energy, floats(2.0**-40))
    stretch = minimum(maximum(stretch, floats(-0.5)), floats(0.5))
    return load(sums, _LOSS, LANES) * share, stretch, kept - stretch * level


@kernel
def _refine(
    x: Floats,
    start: int,
    stop: int,
    length: int,
    element: Any,
    scales: Part,
    offsets: Part,
    zeros: Floats,
    least: Floats,
    has_offset: bool,
    exponent: np.float32,
    allowances: Floats,
    sums: Floats,
) -> None:
    """Replace the params of the blocks from ``start`` to ``stop`` by their best."""
    for first in range(start, stop, LANES):
        count = min(stop - first, LANES)
        best_scale = scale = load(scales.values, first, count)
        best_offset = offset = load(offsets.values, first, count)
        unit, best_loss = absolute(scale), floats(np.inf)
        is_moving = unit > 0
        for allowance in allowances:
            store(sums, _SCALE, LANES, select(is_moving, scale, 0))
            store(sums, _OFFSET, LANES, offset)
            for block in range(first, first + count):
                if sums[_SCALE + block - first] != 0:
                    rule = element, zeros[block], exponent, allowance, has_offset
                    own = abs(scales.values[block])
                    _add_block(x, block * length, length, rule, own, sums, block - first)
            loss, stretch, shift = _fit(sums, has_offset)
            is_better = is_moving & (loss < best_loss)
            best_scale = select(is_better, scale, best_scale)
            best_offset = select(is_better, offset, best_offset)
            best_loss = select(is_better, loss, best_loss)
            shifted = (
                _stored(offsets, offset + shift * unit, first, count) if has_offset else offset
            )
            stretched = _stored(scales, scale + scale * stretch, first, count)
            stretched = select(absolute(stretched) >= load(least, first, count), stretched, scale)
            move = absolute(stretched - scale) + absolute(shifted - offset)
            is_moving = is_moving & (move > unit * SETTLED) & (move < np.inf)
            scale, offset = stretched, shifted
        store(scales.values, first, count, best_scale)
        store(offsets.values, first, count, best_offset)
