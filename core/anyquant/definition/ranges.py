"""The lowest and highest value of each block."""

import math
from typing import NamedTuple

from anyquant.common.arrays import Array, clamp, namespace, replace
from anyquant.definition.tiling import Tiling, tiling_of
from anyquant.scheme import Scheme


class Range(NamedTuple):
    """float32 bounds, one pair per block."""

    low: Array
    high: Array


def block_range(x: Array, scheme: Scheme) -> Range:
    """The range of each block's finite values, widened to include 0 unless it has an offset."""
    tiling = tiling_of(scheme, tuple(x.shape))
    return settled(finite_ends(x, tiling), scheme, tiling)


def finite_ends(x: Array, tiling: Tiling) -> Range:
    """In the shape of the grid; infinite, and crossed, for a block without a finite value."""
    xp, rows = namespace(x), tiling.rows(x)
    absent = ~xp.isfinite(rows)
    low = xp.min(replace(rows, absent, math.inf), axis=1)
    high = xp.max(replace(rows, absent, -math.inf), axis=1)
    return Range(xp.reshape(low, tiling.grid), xp.reshape(high, tiling.grid))


def settled(ends: Range, scheme: Scheme, tiling: Tiling) -> Range:
    xp = namespace(ends.low)
    if scheme.has_offset:
        low, high = (replace(bound, xp.isinf(bound), 0) for bound in ends)
    else:
        low, high = clamp(ends.low, high=0), clamp(ends.high, low=0)
    return Range(xp.reshape(low, tiling.scale_shape), xp.reshape(high, tiling.scale_shape))
