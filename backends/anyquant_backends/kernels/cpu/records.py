"""Describes formats and rounding modes as records, so that one kernel serves a whole family."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anyquant import Codebook, Float, Format, Int, Scheme
from anyquant.extend import Rounding
from anyquant_backends.kernels.cpu.compiler import record
from anyquant_backends.kernels.cpu.coverage import is_describable
from anyquant_backends.kernels.cpu.tables import SmallTable, Table, describe_table


@record
class IntElement(NamedTuple):
    lowest: np.float32
    highest: np.float32
    sign_bit: np.int32  # This is 0 for an unsigned format.


@record
class FloatElement(NamedTuple):
    lowest: np.float32
    highest: np.float32
    sign_bit: np.int32
    sign_shift: np.int32  # The distance from float32's sign bit down to the format's.
    dropped: np.int32  # The number of float32 mantissa bits that the format lacks.
    rebias: np.int32  # A normal value's code is (its float32 bits >> dropped) - rebias.
    smallest_normal: np.float32
    subnormal_rounder: np.float32  # A number whose last bit is worth one subnormal step.
    steps: np.float32  # The number of levels in a binade.
    max_code: np.int32
    overflow_code: np.int32
    nan_code: np.int32
    overflow_value: np.float32  # The value that overflow_code decodes to.
    escape_above: np.float32  # Rounded magnitudes above this get overflow_code.
    has_nan: bool
    unsigned_zero: bool


Element = IntElement | FloatElement | Table


@lru_cache(maxsize=256)
def describe(
    element: Int | Float | Codebook, saturate: bool = True, keep_infinity: bool = False
) -> Element:
    f32, i32 = np.float32, np.int32
    if isinstance(element, Codebook):
        return describe_table(element)
    if isinstance(element, Int):
        sign_bit = 1 << (element.bits - 1) if element.signed else 0
        return IntElement(f32(element.min), f32(element.max), i32(sign_bit))
    dropped = 23 - element.mantissa_bits
    escape_above = float(np.finfo(f32).max) if keep_infinity else math.inf
    return FloatElement(
        lowest=f32(element.min),
        highest=f32(element.max),
        sign_bit=i32(element.sign_bit),
        sign_shift=i32(32 - element.bits),
        dropped=i32(dropped),
        rebias=i32((127 - element.bias) << element.mantissa_bits),
        smallest_normal=f32(2.0**element.min_exponent),
        subnormal_rounder=f32(2.0 ** (element.min_exponent + dropped)),
        steps=f32(2**element.mantissa_bits),
        max_code=i32(element.max_code),
        overflow_code=i32(element.overflow_code or 0),
        nan_code=i32(element.nan_code or 0),
        overflow_value=f32(math.inf if element.specials == "ieee" else math.nan),
        escape_above=f32(escape_above if saturate else element.max),
        has_nan=element.nan_code is not None,
        unsigned_zero=element.specials == "fnuz",
    )


def record_of(element: Format) -> Element | None:
    """Return a format as a kernel's argument for ``nearest_level``, or None if it has no record."""
    return describe(element) if is_describable(element) else None


def element_of(scheme: Scheme, rounding: Rounding | None = None) -> Element:
    if rounding is None:
        return describe(scheme.element)
    return describe(scheme.element, rounding.overflow == "saturate", rounding.keep_infinity)


@lru_cache(maxsize=256)
def rounding_limits(element: Float) -> tuple[np.float32, np.float32]:
    """Return the largest magnitudes that nearest-even rounding keeps in range and rounds to 0."""
    midpoint = np.float32(element.max + 2.0 ** (element.max_exponent - element.mantissa_bits - 1))
    kept = np.nextafter(midpoint, np.float32(0)) if element.max_code % 2 else midpoint
    return kept, np.float32(element.smallest / 2)


@lru_cache(maxsize=256)
def describe_decoding(element: Int | Float | Codebook) -> Element:
    """Return the record for decoding. Floats of up to 4 bits use a table, which is faster."""
    if not isinstance(element, Float) or element.bits > 4:
        return describe(element)
    values = np.resize(element.decode(np.arange(2**element.bits, dtype=np.int32)), 16)
    return SmallTable(np.float32(element.min), np.float32(element.max), values, values, 4)


@record
class Nearest(NamedTuple):
    unused: bool = True  # Numba cannot type an empty record.


class Plain(Nearest):
    """Saturating nearest rounding of finite values. This usual case takes a third of the steps."""


@record
class Stochastic(NamedTuple):
    first_key: np.int32
    second_key: np.int32


Mode = Nearest | Stochastic
NEAREST, PLAIN = Nearest(), Plain()


def describe_rounding(rounding: Rounding, element: Element, finite: bool) -> Mode | None:
    """Return the record of a rounding mode, or None if no kernel has it, as for directed modes."""
    if rounding.mode == "stochastic" and not isinstance(element, Table):
        return Stochastic(*map(np.int32, rounding.keys))
    if rounding.mode != "nearest_even":
        return None
    unusual = isinstance(element, FloatElement) and (
        element.unsigned_zero or element.highest > 2.0**64 or rounding.overflow != "saturate"
    )
    return PLAIN if finite and not unusual else NEAREST
