"""Scales that are powers of two."""

import math

from anyquant.common.arrays import Array, clamp, floats, lookup, namespace
from anyquant.formats.floating import Float, binade_of
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format

SCALE_RULES = ("floor", "ceil", "even", "rceil")


def power_rule(element: Format, top: float, rule: str) -> tuple[int, float]:
    """The exponent of the ``top`` level, and the mantissa past which an amax takes the next scale.

    ``floor`` gives the amax the top level's exponent, and may clip it. ``ceil`` first rounds it up
    to a power of two, and ``even`` to the element's precision. ``rceil`` just avoids clipping.
    """
    half, exponent = math.frexp(top)
    precision = element.mantissa_bits if isinstance(element, Float) else max(element.bits - 2, 0)
    last = 2 - 2.0**-23
    limits = {"ceil": 1.0, "even": last - 2.0 ** -(precision + 1), "rceil": 2 * half}
    return exponent - 1, limits.get(rule, last)


def power_scale(amax: Array, exponent: int, limit: float, storage: PowerOfTwo) -> Array:
    """The scale under such a rule, held within the format and above float32's subnormals."""
    xp = namespace(amax)
    binade, power = binade_of(amax, -126, 127)
    binade = binade + xp.astype(amax / power > limit, xp.int32) - exponent
    powers = floats([2.0**each for each in range(-126, storage.max_exponent + 1)], amax)
    return lookup(powers, clamp(binade, max(126 - storage.bias, 0), storage.max_exponent + 126))
