"""The lowest and highest value of each block."""

import math
from typing import NamedTuple

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, clamp, namespace, replace
from anyquant.definition.tiling import Tiling, tiling_of
from anyquant.scheme import Scheme


class Range(NamedTuple):
    """The float32 bounds ``low`` and ``high``, each an array with one number per block."""

    low: Array
    high: Array


def block_range(x: SupportsArrayAPI, scheme: Scheme) -> Range:
    """Return the range of each block's finite values, extended to 0 unless there is an offset."""
    tiling = tiling_of(scheme, tuple(x.shape))
    return settled(finite_ends(x, tiling), scheme, tiling)


def finite_ends(x: SupportsArrayAPI, tiling: Tiling) -> Range:
    """Return each block's finite minimum and maximum, in the shape of ``tiling.grid``.

    A block without finite values gives (inf, -inf).
    """
    xp, rows = namespace(x), tiling.rows(x)
    absent = ~xp.isfinite(rows)
    low = xp.min(replace(rows, absent, math.inf), axis=1)
    high = xp.max(replace(rows, absent, -math.inf), axis=1)
    return Range(xp.reshape(low, tiling.grid), xp.reshape(high, tiling.grid))


def settled(ends: Range, scheme: Scheme, tiling: Tiling) -> Range:
    """Turn the result of ``finite_ends`` into that of ``block_range``."""
    xp = namespace(ends.low)
    if scheme.has_offset:
        low, high = (replace(bound, xp.isinf(bound), 0) for bound in ends)
    else:
        low, high = clamp(ends.low, high=0), clamp(ends.high, low=0)
    return Range(xp.reshape(low, tiling.scale_shape), xp.reshape(high, tiling.scale_shape))
