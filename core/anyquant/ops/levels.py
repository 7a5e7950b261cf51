"""The values that a format can hold."""

import math
from functools import lru_cache

from anyquant.common.arrays import namespace
from anyquant.dispatch.lookup import host
from anyquant.formats.integer import Int
from anyquant.formats.protocol import Format


@lru_cache(maxsize=64)
def levels_of(element: Format) -> tuple[float, ...]:
    """Return the distinct finite values of a format, in ascending order."""
    if isinstance(element, Int):
        return tuple(map(float, range(element.min, element.max + 1)))
    xp = namespace(host().from_buffer(bytearray(), "uint8", (0,)))
    values = element.decode(xp.arange(2**element.bits, dtype=xp.int32)).tolist()
    return tuple(sorted({value + 0.0 for value in values if math.isfinite(value)}))
