"""Formats, rounding rules and scale rules, as the records that kernels take."""

import math
from ctypes import c_int64
from functools import lru_cache
from itertools import pairwise

import numpy as np

from anyquant import Codebook, Float, Format, Int, PowerOfTwo, Scheme
from anyquant.extend import FP32, Rounding, divisors, power_rule, smallest_scale
from anyquant_backends.kernels.cuda import records
from anyquant_backends.kernels.cuda.records import MODES, Element, Fit, Portion, Rule

_FAMILIES: dict[type, str] = {
    Int: "integer",
    Float: "floating",
    Codebook: "codebook",
    PowerOfTwo: "power",
}


def family_of(element: Format) -> str:
    return _FAMILIES[type(element)]


@lru_cache(maxsize=256)
def is_served(scheme: Scheme) -> bool:
    element = scheme.element
    if scheme.has_offset or not _is_describable(element):
        return False
    if isinstance(element, PowerOfTwo):  # as a format for scales
        return not scheme.scaled
    if isinstance(element, Codebook):
        smallest = min(abs(value) for value in element.values if value)
    else:
        smallest = element.smallest if isinstance(element, Float) else 1
    # Beyond these levels, the definition's guards against overflow change the result.
    tame = not scheme.scaled or (smallest >= 2.0**-60 and element.min >= -(2.0**32))
    return tame and (element.bits <= 8 or (element.bits == 16 and type(element) is not Codebook))


def _is_describable(element: object) -> bool:
    if type(element) is Float:
        return element.bits <= 16 and element.bias >= 0
    if type(element) is PowerOfTwo:
        return element.bias <= 127
    return type(element) in _FAMILIES


def has_short_way(element: Format) -> bool:
    """Whether ``nearest`` in the kernels serves it: that adds a larger float, and keeps -0."""
    return not isinstance(element, Float) or (element.max <= 2.0**64 and element.specials != "fnuz")


@lru_cache(maxsize=256)
def element_of(element: Format, scaled: bool) -> Element:
    record = Element(element.bits, 0, element.min, element.max, reach=FP32.max, scale_cap=1)
    if scaled:
        reach = 2.0 ** math.ceil(math.log2(max(element.max, -element.min, 1)) + 2)
        record.reach, record.scale_cap = reach, FP32.max / reach
    if isinstance(element, Int) and element.signed:
        record.sign_bit = 1 << (element.bits - 1)
    if isinstance(element, PowerOfTwo):
        record.lowest_field, record.highest_field = 127 - element.bias, element.max_exponent + 127
        record.nan_code, record.ceiling = element.nan_code, min(2 * element.max, FP32.max)
    if isinstance(element, Float):
        record.sign_bit, record.dropped = element.sign_bit, 23 - element.mantissa_bits
        record.lowest_field = element.min_exponent + 127
        record.highest_field = element.max_exponent + 127
        record.max_code, record.nan_code = element.max_code, element.nan_code or 0
        record.has_infinity = element.specials == "ieee"
        record.unsigned_zero = element.specials == "fnuz"
        record.steps, record.rebias = 2**element.mantissa_bits, 2.0 ** (127 - element.bias)
        record.ceiling = min(math.ldexp(2, element.max_exponent), FP32.max)
        tie = np.float32(element.max + math.ldexp(0.5, element.max_exponent) / record.steps)
        record.largest_kept = np.nextafter(tie, np.float32(0)) if element.max_code % 2 else tie
    return record


@lru_cache(maxsize=256)
def table_of(element: Format) -> records.Codebook | c_int64:
    """Passed by value, so that no copy to the device has to be waited for."""
    if not isinstance(element, Codebook):
        return c_int64()
    table, unused = records.Codebook(), records.TABLE_SIZE - len(element.values)
    midpoints = [(low + high) / 2 for low, high in pairwise(element.values)]
    table.levels[:] = [*element.values, *[math.nan] * unused]
    table.midpoints[:] = [*midpoints, *[math.inf] * (unused + 1)]
    return table


def rule_of(rounding: Rounding) -> Rule:
    keys = rounding.keys if rounding.mode == "stochastic" else ()
    nonsaturating = rounding.overflow != "saturate"
    return Rule(MODES.index(rounding.mode), nonsaturating, rounding.keep_infinity, *keys)


def _portion(levels: float) -> Portion:
    return Portion(levels, FP32.max * levels / 2 if levels < 1 else math.inf)


@lru_cache(maxsize=256)
def fit_of(scheme: Scheme, convention: str) -> Fit | None:
    """Without its pointers. None where the scale is not stored as a plain float or power of two."""
    element, storage = scheme.element, scheme.scale_dtype
    below, above = divisors(scheme, convention)
    narrow = storage != FP32
    if not isinstance(storage, Float | PowerOfTwo) or (narrow and not _is_describable(storage)):
        return None
    top_exponent, mantissa_limit = 0, 0.0
    if isinstance(storage, PowerOfTwo):
        rule = (0, 1.0) if scheme.asymmetric else power_rule(element, above, convention)
        top_exponent, mantissa_limit = rule
    if scheme.asymmetric:
        below = above = (element.max - element.min) / 2
    return Fit(
        below=_portion(below),
        above=_portion(above),
        storage=element_of(storage, False) if narrow else Element(),
        asymmetric=scheme.asymmetric,
        signed_extreme=convention == "signed_extreme",
        rounded=narrow and isinstance(storage, Float),
        fixed_zero=scheme.zero_point or -0.0,
        smallest=smallest_scale(storage),
        top_exponent=top_exponent,
        mantissa_limit=mantissa_limit,
    )


def may_overflow(fit: Fit, largest: float) -> bool:
    """Whether values up to ``largest`` can ask for a scale that its storage cannot hold."""
    fewest = min(side.count for side in (fit.below, fit.above) if side.count > 0)
    return bool(fit.rounded and largest / fewest > fit.storage.highest / 2)
