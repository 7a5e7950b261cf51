"""Refuses a model's tensor whose values would be stored broken, or silently clipped."""

import math

from anyquant.common.arrays import Array, dtype_name, flatten, is_lazy, namespace, size_of
from anyquant.dispatch.lookup import backend_of, place
from anyquant.errors import ScaleError
from anyquant.formats.floating import Float
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST
from anyquant.methods.blocks import Blocks, raise_nonfinite
from anyquant.scheme import Scheme

# Each float dtype has the integer dtype of its width, and the bits of its infinity.
_INFINITY_BITS = {
    "float16": ("int16", 0x7C00),
    "bfloat16": ("int16", 0x7F80),
    "float32": ("int32", 0x7F80 << 16),
    "float64": ("int64", 0x7FF0 << 48),
}


def check_kept(name: str, x: Array) -> None:
    """Raise ``NonFiniteError`` if a tensor that is kept as it is would break its model.

    NaN always does. A mask or a bound may be infinite, and a bias may be -inf, which masks.
    """
    if dtype_name(x.dtype) not in _INFINITY_BITS or size_of(x) == 0:
        return
    backend, xp = backend_of(x), namespace(x)
    integer, infinity = _INFINITY_BITS[dtype_name(x.dtype)]
    # Integers are compared many times faster than 16-bit floats are.
    bits = backend.reinterpret(flatten(backend.prepare(x)), getattr(xp, integer))
    if int(xp.max(bits & xp.iinfo(bits.dtype).max)) < infinity:
        return
    broken = xp.isnan(x)
    if name.endswith(("weight", "bias")):
        broken = broken | (xp.isinf(x) if name.endswith("weight") else x == math.inf)
    if bool(xp.any(broken)):
        raise_nonfinite(x, "the model is broken, so get an intact copy of it", broken)


def check_cast(x: Array, scheme: Scheme) -> None:
    """Raise ``ScaleError`` if ``scheme`` is a cast without scales that would clip a value."""
    if scheme.scaled or scheme.has_runs or size_of(x) == 0 or is_lazy(x := place(x)):
        return
    xp, element = namespace(x), scheme.element
    for end in Blocks(x, scheme, "saturate").range:
        if _overflows(element, xp.reshape(end, (1,))):
            raise ScaleError(
                f"the value {float(end):g} lies outside {element.name} ({element.min:g} to "
                f"{element.max:g}); choose a wider format, or a scheme with scales"
            )


def _overflows(element: Format, value: Array) -> bool:
    if isinstance(element, Float):  # A value just past the largest one still rounds to it.
        return bool(element.overflows(value, NEAREST)[0])
    return not min(element.min, 0) <= float(value[0]) <= element.max
