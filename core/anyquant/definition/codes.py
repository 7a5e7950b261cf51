"""Converts values to codes and back, with given params."""

import math

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import FLOAT32_MAX, Array, clamp, divide, namespace, replace
from anyquant.definition.tiling import Tiling
from anyquant.formats.integer import Int
from anyquant.formats.lookup import holds_nan
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST, Rounding
from anyquant.scheme import Params

# A scale above _LARGE is divided by _HEADROOM before it multiplies a level. That is exact, and
# lets the product be clamped before it overflows.
_LARGE = 2.0**40
_HEADROOM = 2.0**64


def spread(params: Params | None, tiling: Tiling) -> Params | None:
    """Expand per-block params so that they broadcast against ``tiling.view``."""
    return params and params.map(tiling.spread)


def encode(
    x: SupportsArrayAPI, element: Format, params: Params | None, rounding: Rounding
) -> Array:
    """Return the int32 codes of float32 values. The params broadcast against ``x``."""
    levels, rounding = to_levels(x, element, params, rounding)
    return element.encode(levels, rounding)


def to_levels(
    x: SupportsArrayAPI, element: Format, params: Params | None, rounding: Rounding
) -> tuple[Array, Rounding]:
    """Scale ``x`` to the format's levels. Return them, and the rounding still to be applied."""
    xp = namespace(x)
    if not holds_nan(element):
        x = replace(x, xp.isnan(x), 0)
    if params is None:
        return x, rounding

    finite = xp.isfinite(x)
    levels = replace(x, ~finite, 0)
    if params.offset is not None:
        levels = saturating_sum(levels, -params.offset)
    levels = _quotient(levels, params.scale, element)
    if params.zero_point is not None:
        if isinstance(element, Int):  # Round before adding, as ONNX's QuantizeLinear does.
            levels, rounding = rounding.to_integer(levels), NEAREST
        levels = levels + params.zero_point
    unbounded = xp.where(xp.isinf(x) & (params.scale < 0), -x, x)
    return xp.where(finite, levels, unbounded), rounding


def decode(
    codes: SupportsArrayAPI, element: Format, params: Params | None, largest: float = FLOAT32_MAX
) -> Array:
    """Return the float32 values of int32 codes. Finite values are clamped to ``largest``."""
    xp = namespace(codes)
    levels = element.decode(codes)
    finite = xp.isfinite(levels)
    values = replace(levels, ~finite, 0)
    if params is not None:
        if params.zero_point is not None:
            values = values - params.zero_point
        values = _product(values, params.scale)
        if params.offset is not None:
            values = saturating_sum(values, params.offset)
        levels = xp.where(params.scale < 0, -levels, levels)
    return xp.where(finite, clamp(values, -largest, largest), levels)


def round_trip(x: SupportsArrayAPI, element: Format, params: Params | None) -> Array:
    """Round ``x`` to the nearest values that the format and the params can represent."""
    return decode(encode(x, element, params, NEAREST), element, params)


def saturating_sum(a: SupportsArrayAPI, b: SupportsArrayAPI) -> Array:
    xp = namespace(a)
    half = a * 0.5 + b * 0.5
    overflows = xp.abs(half) > FLOAT32_MAX / 2
    largest = clamp(half, -FLOAT32_MAX / 2, FLOAT32_MAX / 2) * 2
    return xp.where(overflows, largest, replace(a, overflows, 0) + b)


def _quotient(x: SupportsArrayAPI, scale: SupportsArrayAPI, element: Format) -> Array:
    """Return ``x / scale``, clamped far outside the format's range so that it stays finite."""
    xp = namespace(x)
    reach = 2.0 ** math.ceil(math.log2(max(element.max, -element.min, 1)) + 2)
    limit = clamp(xp.abs(scale), high=FLOAT32_MAX / reach) * reach
    return divide(clamp(x, -limit, limit), scale)


def _product(levels: SupportsArrayAPI, scale: SupportsArrayAPI) -> Array:
    xp = namespace(scale)
    room = replace(xp.ones_like(scale), xp.abs(scale) > _LARGE, _HEADROOM)
    limit = xp.full_like(scale, FLOAT32_MAX) / room
    return clamp(levels * (scale / room), -limit, limit) * room
