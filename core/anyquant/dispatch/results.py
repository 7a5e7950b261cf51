"""Checks the arrays that a plugin's format, transform or codec returns."""

import math
from functools import lru_cache
from random import Random

from anyquant.common.arrays import Array, Shape, dtype_name, namespace
from anyquant.dispatch.lookup import host
from anyquant.errors import PluginError


def checked_array(result: Array, dtype: str, shape: Shape, subject: str) -> Array:
    """Return ``result`` if it has this dtype and shape. Otherwise raise ``PluginError``."""
    kind = (
        (dtype_name(result.dtype), tuple(result.shape))
        if hasattr(result, "dtype")
        else type(result)
    )
    if kind != (dtype, tuple(shape)):
        raise PluginError(f"{subject} returned {kind}, instead of {(dtype, tuple(shape))}")
    return result


def probe(shape: Shape) -> Array:
    """Return a host array of normal values, which are the same on every call."""
    empty = host().from_buffer(bytearray(), "float32", (0,))
    xp = namespace(empty)
    return xp.reshape(xp.asarray(_normal_values(math.prod(shape)), dtype=empty.dtype), shape)


@lru_cache(maxsize=8)
def _normal_values(count: int) -> list[float]:
    draw = Random(0).gauss
    return [draw() for _ in range(count)]
