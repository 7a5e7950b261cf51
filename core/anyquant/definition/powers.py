"""Scales that are powers of two."""

import math

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, clamp, floats, lookup, namespace
from anyquant.formats.floating import Float, binade_of
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format

SCALE_RULES = ("floor", "ceil", "even", "rceil")


def power_rule(element: Format, top: float, rule: str) -> tuple[int, float]:
    """Return the two numbers that define a rule for rounding a scale to a power of two.

    The first is the exponent of ``top``, the element's largest level. The second is the mantissa,
    from 1 to 2, above which a block's amax takes the next larger scale.

    ``"floor"`` scales amax to the exponent of ``top``, and may clip it. ``"ceil"`` first rounds
    amax up to a power of two, and ``"even"`` first rounds it to the element's precision.
    ``"rceil"`` takes the smallest scale that does not clip.
    """
    half, exponent = math.frexp(top)
    precision = element.mantissa_bits if isinstance(element, Float) else max(element.bits - 2, 0)
    last = 2 - 2.0**-23
    limits = {"ceil": 1.0, "even": last - 2.0 ** -(precision + 1), "rceil": 2 * half}
    return exponent - 1, limits.get(rule, last)


def power_scale(amax: SupportsArrayAPI, exponent: int, limit: float, storage: PowerOfTwo) -> Array:
    """Return the scales under a ``power_rule``, clamped to ``storage`` and to normal float32s."""
    xp = namespace(amax)
    binade, power = binade_of(amax, -126, 127)
    binade = binade + xp.astype(amax / power > limit, xp.int32) - exponent
    powers = floats(tuple(2.0**step for step in range(-126, storage.max_exponent + 1)), amax)
    return lookup(powers, clamp(binade, max(126 - storage.bias, 0), storage.max_exponent + 126))
