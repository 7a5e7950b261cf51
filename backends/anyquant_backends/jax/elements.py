"""Converts between values and codes with bit casts, which the Array API lacks.

XLA fuses each function into one loop. The results have the same bits as the reference's.
"""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from anyquant import Codebook, Float, Format, Int, Params
from anyquant.common.arrays import LARGEST_VALUE
from anyquant.extend import Rounding

MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000
_LARGEST = LARGEST_VALUE["float32"]
_WHOLE = 1.5 * 2**23  # Adding this rounds a float32 to an integer, which lands in the low bits.
_LONGEST_CODEBOOK = 16


def bits_of(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _pattern(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _clamp(values: Array, low: float, high: float) -> Array:
    """Do what ``jnp.clip`` does, which on a CPU spends more instructions on keeping a NaN."""
    values = jnp.where(values < low, low, values)
    return jnp.where(values > high, high, values)


def has_fast_codes(element: Format) -> bool:
    if type(element) is Float:  # Its subnormals are rounded by adding a power of two.
        return element.min_exponent - element.mantissa_bits + 23 <= 127
    if type(element) is Codebook:
        return len(element.values) <= _LONGEST_CODEBOOK
    return type(element) is Int


def quotient(x: Array, element: Format, params: Params | None) -> Array:
    """Return ``(x - offset) / scale``. A NaN counts as zero unless the format can hold it."""
    nan = jnp.isnan(x)
    keeps_nan = isinstance(element, Float) and element.nan_code is not None
    values = x if keeps_nan else jnp.where(nan, 0, x)
    if params is None:
        return values
    if params.offset is not None:
        moved = jnp.clip(values - params.offset, -_LARGEST, _LARGEST)
        values = jnp.where(jnp.isinf(x), x, moved)
    # XLA would multiply by the reciprocal of a broadcast divisor, unless that depends on x.
    divided = values / jnp.where(
        bits_of(x) == _pattern(math.inf), jnp.sign(params.scale), params.scale
    )
    return jnp.where(nan, x, divided) if keeps_nan else divided


def encode(x: Array, element: Format, params: Params | None, rounding: Rounding) -> Array:
    """Return the nearest int32 codes of float32 values. The params broadcast against ``x``."""
    levels = quotient(x, element, params)
    zero: Any = None if params is None else params.zero_point
    if isinstance(element, Int):
        levels = levels if zero is None else jnp.round(levels) + zero
        return bits_of(_clamp(levels, element.min, element.max) + _WHOLE) - _pattern(_WHOLE)
    levels = levels if zero is None else jnp.where(jnp.isnan(levels), levels, levels + zero)
    if isinstance(element, Float):
        return float_codes(x, levels, unbounded_codes(levels, element), element, rounding)
    assert isinstance(element, Codebook)
    middles = [np.float32((low + high) / 2) for low, high in itertools.pairwise(element.values)]
    return sum(((levels > middle).astype(jnp.int32) for middle in middles), jnp.int32(0))


def unbounded_codes(levels: Array, element: Float) -> Array:
    """Return the codes of the magnitudes, as if the format had no largest exponent."""
    dropped = 23 - element.mantissa_bits
    magnitude = jnp.minimum(bits_of(levels) & MAGNITUDE, INFINITY)
    to_even = 2 ** (dropped - 1) - 1 + ((magnitude >> dropped) & 1)
    normal = ((magnitude + to_even) >> dropped) - ((127 - element.bias) << element.mantissa_bits)
    anchor = element.smallest * 2**23
    subnormal = bits_of(from_bits(magnitude) + anchor) - _pattern(anchor)
    return jnp.where(magnitude < _pattern(2.0**element.min_exponent), subnormal, normal)


def float_codes(
    x: Array, levels: Array, unbounded: Array, element: Float, rounding: Rounding
) -> Array:
    codes = jnp.minimum(unbounded, element.max_code)
    if element.overflow_code is not None and element.nan_code is not None:
        if rounding.overflow != "saturate":
            codes = jnp.minimum(unbounded, element.overflow_code)
        elif rounding.keep_infinity:
            codes = jnp.where(jnp.isinf(x), element.overflow_code, codes)
        codes = jnp.where(jnp.isnan(x), element.nan_code, codes)
    signed = codes | ((bits_of(levels) >> 31) & element.sign_bit)
    return jnp.where(codes == 0, 0, signed) if element.specials == "fnuz" else signed


def decode(codes: Array, element: Format, params: Params | None, largest: float) -> Array:
    """Return the float32 values of int32 codes. Finite values are clamped to ``largest``."""
    levels = values = _levels(codes, element)
    if params is not None:
        if params.zero_point is not None:
            values = values - params.zero_point
        values = values * params.scale
        if params.offset is not None:  # Clipping also keeps XLA from fusing the multiply and add.
            values = jnp.clip(values, -_LARGEST, _LARGEST) + params.offset
    values = _clamp(values, -largest, largest)
    if isinstance(element, Int) or (isinstance(element, Float) and element.nan_code is None):
        return values
    signed = levels if params is None else jnp.where(params.scale < 0, -levels, levels)
    return jnp.where(jnp.isfinite(levels), values, signed)


def _levels(codes: Array, element: Format) -> Array:
    if isinstance(element, Float):
        return _float_levels(codes, element)
    if not isinstance(element, Codebook):
        return codes.astype(jnp.float32)
    # A tree of selections stays in vector registers, which a gather does not.
    table: list[Any] = [np.float32(value) for value in element.values]
    table += [np.float32(math.nan)] * (2**element.bits - len(table))
    for bit in range(element.bits):
        odd = codes & (1 << bit) != 0
        table = [jnp.where(odd, b, a) for a, b in zip(table[::2], table[1::2], strict=True)]
    return jnp.asarray(table[0])


def _float_levels(codes: Array, element: Float) -> Array:
    magnitude = codes & (element.sign_bit - 1)
    normal = (magnitude << (23 - element.mantissa_bits)) + ((127 - element.bias) << 23)
    subnormal = bits_of(magnitude.astype(jnp.float32) * element.smallest)
    bits = jnp.where(magnitude < 1 << element.mantissa_bits, subnormal, normal)
    if element.specials in ("ieee", "fn"):
        bits = jnp.where(magnitude > element.max_code, _pattern(math.nan), bits)
    if element.specials == "ieee":
        bits = jnp.where(magnitude == element.overflow_code, INFINITY, bits)
    bits = bits | ((codes >> (element.bits - 1)) << 31)
    if element.specials == "fnuz":
        bits = jnp.where(codes == element.nan_code, _pattern(math.nan), bits)
    return from_bits(bits)
