"""Refusing a tensor that is copied as it is, if its values would break the model."""

import math

from anyquant.common.arrays import Array, dtype_name, flatten, namespace, size_of
from anyquant.dispatch.lookup import backend_of
from anyquant.methods.blocks import raise_nonfinite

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
    if int(xp.max(bits & 2 ** (int(integer.removeprefix("int")) - 1) - 1)) < infinity:
        return
    broken = xp.isnan(x)
    if name.endswith(("weight", "bias")):
        broken = broken | (xp.isinf(x) if name.endswith("weight") else x == math.inf)
    if bool(xp.any(broken)):
        raise_nonfinite(x, "the model is broken, so get an intact copy of it", broken)
