"""Describes formats, rounding rules and scale rules as the records that kernels take."""

import math
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from anyquant import Codebook, Float, Format, Int, PowerOfTwo, Scheme
from anyquant.definition.powers import power_rule
from anyquant.definition.scales import divisors, smallest_scale
from anyquant.extend import Rounding
from anyquant.formats.floating import FP32
from anyquant.formats.rounding import MODES
from anyquant_backends.kernels.cuda import records
from anyquant_backends.kernels.cuda.records import CELLS, HARDWARE, Element, Fit, Portion, Rule

_FAMILIES: dict[type, str] = {
    Int: "integer",
    Float: "floating",
    Codebook: "codebook",
    PowerOfTwo: "power",
}
_HARDWARE_FORMATS = {Float(4, 3, 7, "fn"): "fp8_e4m3", Float(5, 2, 15, "ieee"): "fp8_e5m2"}


def family_of(element: Format) -> str:
    return _FAMILIES[type(element)]


@lru_cache(maxsize=256)
def is_served(scheme: Scheme) -> bool:
    """Return whether the kernels implement this scheme."""
    return not scheme.has_offset and is_decoded(scheme)


@lru_cache(maxsize=256)
def is_decoded(scheme: Scheme) -> bool:
    """Return whether the kernels decode this scheme, which they also do with an offset."""
    element = scheme.element
    if not _is_describable(element):
        return False
    if isinstance(element, PowerOfTwo):  # Kernels handle it only as a format for scales.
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


def has_fast_rounding(element: Format) -> bool:
    """Return whether the kernels' ``nearest`` can round to this format.

    It adds a much larger float, which must not overflow, and it keeps -0.0.
    """
    return not isinstance(element, Float) or (element.max <= 2.0**64 and element.specials != "fnuz")


@lru_cache(maxsize=256)
def element_of(element: Format, scaled: bool) -> Element:
    record = Element(element.bits, 0, element.min, element.max, reach=FP32.max, scale_cap=1)
    if scaled:
        reach = 2.0 ** math.ceil(math.log2(max(element.max, -element.min, 1)) + 2)
        record.reach, record.scale_cap = reach, FP32.max / reach
    record.least_fast_scale = _least_fast_scale(element)
    if isinstance(element, Codebook):
        record.grid_factor, record.grid_start = _grid_of(element)
    if isinstance(element, Int) and element.signed:
        record.sign_bit = 1 << (element.bits - 1)
    if isinstance(element, PowerOfTwo):
        record.lowest_field, record.highest_field = 127 - element.bias, element.max_exponent + 127
        record.nan_code, record.ceiling = element.nan_code, min(2 * element.max, FP32.max)
    if isinstance(element, Float):
        record.hardware = HARDWARE.index(_HARDWARE_FORMATS.get(element, "no_hardware"))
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


def _least_fast_scale(element: Format) -> float:
    """Return the scale below which a remainder that decides a code could be subnormal."""
    if isinstance(element, Codebook):
        threshold = float(np.abs(_midpoints(element)).min())
    else:
        threshold = element.smallest / 2 if isinstance(element, Float) else 0.5
    return 2.0**-98 / threshold if threshold >= 2.0**-64 else math.inf


def _midpoints(element: Codebook) -> np.ndarray:
    return np.array([(low + high) / 2 for low, high in pairwise(element.values)], np.float32)


def _grid_of(element: Codebook) -> tuple[float, float]:
    """Return a factor and a start that map the midpoints into 0..1.

    The factor is a power of two, so NumPy's product and sum equal the kernel's fused operation.
    """
    first, last = map(float, _midpoints(element)[[0, -1]])
    factor = math.ldexp(1, -max(math.frexp(last - first)[1], -100))
    return factor, float(np.float32(-first * factor))


def _cells_of(element: Codebook) -> Any:
    """Return the cell of each midpoint, computed as ``nearest_entry`` computes it."""
    factor, start = map(np.float32, _grid_of(element))
    return np.rint(np.clip(_midpoints(element) * factor + start, 0, 1) * CELLS)


@lru_cache(maxsize=256)
def has_grid(element: Format) -> bool:
    """Return whether the format is a codebook with at most one midpoint per grid cell."""
    return isinstance(element, Codebook) and bool((np.diff(_cells_of(element)) > 0).all())


@lru_cache(maxsize=256)
def table_of(element: Format) -> records.Codebook | int:
    """Return a codebook as a kernel argument, which avoids waiting for a copy to the device."""
    if not isinstance(element, Codebook):
        return 0
    table, unused = records.Codebook(), records.TABLE_SIZE - len(element.values)
    table.levels[:] = [*element.values, *[math.nan] * unused]
    table.midpoints[:] = [*_midpoints(element), *[math.inf] * (unused + 1)]
    table.cell_codes[:] = np.searchsorted(_cells_of(element), range(CELLS + 1)).tolist()
    table.cell_midpoints[:] = [table.midpoints[code] for code in table.cell_codes]
    return table


def rule_of(rounding: Rounding) -> Rule:
    keys = rounding.keys if rounding.mode == "stochastic" else ()
    nonsaturating = rounding.overflow != "saturate"
    return Rule(MODES.index(rounding.mode), nonsaturating, rounding.keep_infinity, *keys)


def _portion(levels: float) -> Portion:
    return Portion(levels, FP32.max * levels / 2 if levels < 1 else math.inf)


@lru_cache(maxsize=256)
def fit_of(scheme: Scheme, convention: str) -> Fit | None:
    """Return the rule for a block's params, without its pointers, or None if no kernel has it."""
    element, nested = scheme.element, scheme.tensor_scale is not None
    storage = scheme.tensor_scale.element if scheme.tensor_scale else scheme.scale_dtype
    below, above = divisors(scheme, convention)
    narrow = storage != FP32
    if not isinstance(storage, Float | PowerOfTwo) or (narrow and not _is_describable(storage)):
        return None
    if nested and not _has_tensor_scale_kernel(scheme):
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
        rounded=narrow and isinstance(storage, Float) and not nested,
        fixed_zero=scheme.zero_point or -0.0,
        smallest=smallest_scale(storage, nested),
        top_exponent=top_exponent,
        mantissa_limit=mantissa_limit,
    )


def _has_tensor_scale_kernel(scheme: Scheme) -> bool:
    """Return whether kernels can fit the tensor scale. That needs a symmetric scheme.

    Only then does the tensor's range alone decide the largest block scale.
    """
    storage = scheme.tensor_scale
    if scheme.asymmetric or storage is None or not isinstance(storage.element, Float):
        return False
    return is_served(storage) and has_fast_rounding(storage.element)


@lru_cache(maxsize=256)
def tensor_fit_of(scheme: Scheme, convention: str) -> Fit:
    """Return the rule that gives the scale of the block scales from the tensor's range."""
    assert scheme.tensor_scale is not None
    storage = scheme.tensor_scale.element
    assert isinstance(storage, Float)
    below, above = (_portion(storage.max * side) for side in divisors(scheme, convention))
    smallest = smallest_scale(FP32) / min(smallest_scale(storage, nested=True), 1)
    return Fit(below=below, above=above, smallest=smallest)


def may_overflow(fit: Fit, largest: float) -> bool:
    """Return whether values up to ``largest`` can need a scale that its storage cannot hold."""
    if not fit.rounded:
        return False
    fewest = min(side.count for side in (fit.below, fit.above) if side.count > 0)
    return bool(largest / fewest > fit.storage.highest / 2)
