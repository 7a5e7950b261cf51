"""Rounds to the levels of each family of formats, and converts between levels and codes."""

import math
from typing import Any

import numpy as np

from anyquant import Float
from anyquant.formats.rounding import HASH_MULTIPLIERS
from anyquant_backends.kernels.cpu.compiler import by_record, helper
from anyquant_backends.kernels.cpu.records import (
    NEAREST,
    Element,
    FloatElement,
    IntElement,
    Mode,
    Nearest,
    Plain,
    Stochastic,
    describe,
)
from anyquant_backends.kernels.cpu.tables import Table, entry_value, nearest_entry
from anyquant_backends.kernels.cpu.vectors import (
    Vector,
    absolute,
    bits_of,
    counting_from,
    floats,
    from_bits,
    ints,
    maximum,
    minimum,
    select,
    to_float,
    to_int,
)

SIGN = -(2**31)
MAGNITUDE = 2**31 - 1
INFINITY = 0x7F800000
QUIET_NAN = 0x7FC00000
# Adding and subtracting this rounds any magnitude under 2**22 to the nearest even integer.
_ROUNDER = 1.5 * 2**23
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = HASH_MULTIPLIERS
_FP16 = describe(Float(5, 10, 15, "ieee"))


@helper
def clamp(values: Vector, lowest: Any, highest: Any) -> Vector:
    """Clamp each lane to a range. NaN stays NaN."""
    return minimum(highest, maximum(lowest, values))


@helper
def with_sign(magnitude: Vector, signed: Vector) -> Vector:
    return from_bits(bits_of(magnitude) | (bits_of(signed) & SIGN))


@helper
def _mix(bits: Vector) -> Vector:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


def _whole_nearest(mode: Nearest, steps: Vector, position: int) -> Vector:
    return (steps + _ROUNDER) - _ROUNDER


def _whole_stochastic(mode: Stochastic, steps: Vector, position: int) -> Vector:
    bits = _mix(_mix(counting_from(position) ^ mode.first_key) + mode.second_key)
    nearest = (steps + _ROUNDER) - _ROUNDER
    below = select(nearest > steps, nearest - 1, nearest)
    return select(to_float(bits >> 8) * 2.0**-24 < steps - below, below + 1, below)


_whole = by_record(Nearest=_whole_nearest, Stochastic=_whole_stochastic)


def _magnitude_nearest(mode: Nearest, element: FloatElement, x: Vector, position: int) -> Vector:
    magnitude = absolute(x)
    bits, step = bits_of(magnitude), ints(1) << element.dropped
    normal = (bits + ((step >> 1) - 1) + ((bits >> element.dropped) & 1)) & (0 - step)
    subnormal = (magnitude + element.subnormal_rounder) - element.subnormal_rounder
    return select(magnitude >= element.smallest_normal, from_bits(normal), subnormal)


def _magnitude_stochastic(
    mode: Stochastic, element: FloatElement, x: Vector, position: int
) -> Vector:
    power = maximum(from_bits(bits_of(x) & INFINITY), element.smallest_normal)
    steps = _whole(mode, x / power * element.steps, position)
    return select(power < math.inf, absolute(steps) / element.steps * power, absolute(x))


# Rounds a magnitude to a float format as if its exponent had no upper limit. NaN stays NaN.
_magnitude = by_record(Nearest=_magnitude_nearest, Stochastic=_magnitude_stochastic)


def _round_int(
    element: IntElement, mode: Any, x: Vector, scale: Vector, zero: Vector, position: int
) -> Vector:
    quotient = select(x == x, x / scale, 0)
    quotient = clamp(quotient, element.lowest - zero, element.highest - zero)
    return _whole(mode, quotient, position) + zero


def _round_float(
    element: FloatElement, mode: Any, x: Vector, scale: Vector, zero: Vector, position: int
) -> Vector:
    # A finite value stays finite, so that only a true infinity is propagated.
    quotient = select(x == x, x, 0) / scale + zero
    magnitude = _magnitude(mode, element, quotient, position)
    magnitude = select(absolute(x) < math.inf, minimum(magnitude, FLOAT32_MAX), magnitude)
    level = with_sign(magnitude, quotient)
    return select((x != x) & element.has_nan, x, level)


def _round_table(
    element: Table, mode: Any, x: Vector, scale: Vector, zero: Vector, position: int
) -> Vector:
    return select(x == x, x, 0) / scale + zero  # The table search rounds it later.


FLOAT32_MAX = float(np.finfo(np.float32).max)

# to_level(element, mode, x, scale, zero, position) rounds x / scale + zero to the format. A float
# level may still be NaN or too large. Without a zero point, zero is -0.0, which changes no sum.
to_level = by_record(IntElement=_round_int, FloatElement=_round_float, Table=_round_table)


def _encode_int(element: IntElement, level: Vector) -> Vector:
    return to_int(level)


def _encode_float(element: FloatElement, level: Vector) -> Vector:
    magnitude = absolute(level)
    held = minimum(magnitude, element.highest)
    rounder = floats(element.subnormal_rounder)
    code = select(
        held >= element.smallest_normal,
        (bits_of(held) >> element.dropped) - element.rebias,
        bits_of(held + rounder) - bits_of(rounder),
    )
    code = select(magnitude > element.escape_above, element.overflow_code, code)
    code = select(level != level, element.nan_code, code)
    signed = code | ((bits_of(level) & SIGN) >> element.sign_shift)
    return select((code == 0) & element.unsigned_zero, code, signed)


def _encode_table(element: Table, level: Vector) -> Vector:
    return nearest_entry(element, level)


to_code = by_record(IntElement=_encode_int, FloatElement=_encode_float, Table=_encode_table)


def _decode_int(element: IntElement, code: Vector) -> Vector:
    return to_float((code ^ element.sign_bit) - element.sign_bit)


def _decode_float(element: FloatElement, code: Vector) -> Vector:
    magnitude = code & (element.sign_bit - 1)
    rounder = floats(element.subnormal_rounder)
    value = select(
        to_float(magnitude) >= element.steps,
        from_bits((magnitude + element.rebias) << element.dropped),
        from_bits(bits_of(rounder) + magnitude) - rounder,
    )
    nan = from_bits(ints(QUIET_NAN))
    special = select(magnitude == element.overflow_code, element.overflow_value, nan)
    value = select(magnitude > element.max_code, special, value)
    value = from_bits(bits_of(value) | ((code << element.sign_shift) & SIGN))
    return select((code == element.sign_bit) & element.unsigned_zero, nan, value)


def _decode_table(element: Table, code: Vector) -> Vector:
    return entry_value(element, code)


# Returns the level of a code, given as a bit field that is not sign-extended.
from_code = by_record(IntElement=_decode_int, FloatElement=_decode_float, Table=_decode_table)


def _settle_int(element: IntElement, level: Vector) -> Vector:
    return level


def _settle_float(element: FloatElement, level: Vector) -> Vector:
    magnitude = absolute(level)
    held = minimum(magnitude, element.highest)
    held = select(magnitude > element.escape_above, element.overflow_value, held)
    held = select(level != level, from_bits(ints(QUIET_NAN)), held)
    return select((held == 0) & element.unsigned_zero, held, with_sign(held, level))


def _settle_table(element: Table, level: Vector) -> Vector:
    return entry_value(element, nearest_entry(element, level))


# Returns from_code(to_code(level)), without computing the code where that is possible.
settle = by_record(IntElement=_settle_int, FloatElement=_settle_float, Table=_settle_table)


@helper
def round_scale(storage: FloatElement, scale: Vector) -> Vector:
    return _magnitude(NEAREST, storage, minimum(scale, storage.highest), 0)


def _nearest_int(element: IntElement, quotient: Vector, zero: Vector) -> Vector:
    quotient = clamp(quotient, element.lowest - zero, element.highest - zero)
    return (quotient + _ROUNDER) - _ROUNDER


@helper
def _binade(element: FloatElement, magnitude: Vector) -> Vector:
    """Return the bits of the power of two that starts each magnitude's binade."""
    return maximum(bits_of(magnitude) & INFINITY, bits_of(floats(element.smallest_normal)))


def _nearest_float(element: FloatElement, quotient: Vector, zero: Vector) -> Vector:
    level = quotient + zero
    magnitude = minimum(absolute(level), element.highest)
    rounder = from_bits(_binade(element, magnitude) + (element.dropped << 23))
    return with_sign((magnitude + rounder) - rounder, level) - (zero + 0.0)


def _nearest_table(element: Table, quotient: Vector, zero: Vector) -> Vector:
    return settle(element, quotient + zero) - (zero + 0.0)


# Returns the nearest level minus the zero point, for a quotient that is not NaN.
nearest_steps = by_record(
    IntElement=_nearest_int, FloatElement=_nearest_float, Table=_nearest_table
)


@helper
def nearest_level(element: Element, x: Vector, zero: Vector) -> Vector:
    """Return the level nearest to ``x + zero``, minus ``zero``, in a format from ``record_of``."""
    return nearest_steps(element, x, zero)


def _nearest_int_code(element: IntElement, quotient: Vector, zero: Vector) -> Vector:
    quotient = clamp(quotient, element.lowest - zero, element.highest - zero)
    return bits_of(quotient + _ROUNDER) + to_int(zero)


def _nearest_float_code(element: FloatElement, quotient: Vector, zero: Vector) -> Vector:
    level = quotient + zero
    magnitude = minimum(absolute(level), element.highest)
    binade, lowest = _binade(element, magnitude), bits_of(floats(element.smallest_normal))
    # The rounder's last bit is worth one step, and its low bits start at the binade's first code.
    base = ints(element.dropped << 23) - (lowest >> element.dropped)
    rounder = from_bits(binade + (binade >> element.dropped) + base)
    return bits_of(magnitude + rounder) | (
        (bits_of(level) >> element.sign_shift) & element.sign_bit
    )


def _nearest_table_code(element: Table, quotient: Vector, zero: Vector) -> Vector:
    return nearest_entry(element, quotient + zero)


_nearest_code = by_record(
    IntElement=_nearest_int_code, FloatElement=_nearest_float_code, Table=_nearest_table_code
)


@helper
def to_value(level: Vector, scale: Vector, zero: Vector, largest: Any) -> Vector:
    # Adding 0.0 turns the -0.0 of "no zero point" into the identity of subtraction.
    value = (level - (zero + 0.0)) * scale
    return select(absolute(level) < math.inf, clamp(value, -largest, largest), value)


def _plain_code(
    mode: Plain, element: Element, x: Vector, scale: Vector, zero: Vector, position: int
) -> Vector:
    return _nearest_code(element, x / scale, zero)


def _full_code(
    mode: Mode, element: Element, x: Vector, scale: Vector, zero: Vector, position: int
) -> Vector:
    return to_code(element, to_level(element, mode, x, scale, zero, position))


# Returns the code of each value. The bits above the format's width are arbitrary.
code_for = by_record(Plain=_plain_code, Nearest=_full_code, Stochastic=_full_code)


@helper
def half_bits(values: Vector) -> Vector:
    """Return the fp16 bits of finite values in the low half of each lane, on any processor."""
    return _nearest_code(_FP16, values, floats(-0.0))


def _plain_value(
    mode: Plain, element: Element, x: Vector, pair: Any, position: int, largest: np.float32
) -> Vector:
    return clamp(nearest_steps(element, x / pair[0], pair[1]) * pair[0], -largest, largest)


def _full_value(
    mode: Mode, element: Element, x: Vector, pair: Any, position: int, largest: np.float32
) -> Vector:
    level = settle(element, to_level(element, mode, x, pair[0], pair[1], position))
    return to_value(level, pair[0], pair[1], largest)


# Returns the fake-quantized values. ``pair`` is the scale and the zero point.
value_for = by_record(Plain=_plain_value, Nearest=_full_value, Stochastic=_full_value)
