"""Statistics that are counts and ranks, and so the same on every library."""

import math
from typing import NamedTuple

from anyquant.common.arrays import (
    FLOAT32_SMALLEST_NORMAL,
    Array,
    clamp,
    count_dtype,
    device_of,
    flatten,
    namespace,
    pick,
    replace,
)
from anyquant.definition.ranges import Range
from anyquant.definition.tiling import Tiling
from anyquant.formats.floating import Float, binade_of
from anyquant.formats.integer import Int
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import Rounding

# An octave is a float32 exponent field: 0 for zeros and subnormals, 255 for the non-finite.
OCTAVES = 256


class Binning(NamedTuple):
    """Bins by sign, by octave and by the leading ``mantissa_bits``.

    ``slots`` has a row for each block, or one for all, that sends each octave to one of ``depth``
    places. Without it each octave has its own.
    """

    mantissa_bits: int
    slots: Array | None = None
    depth: int = OCTAVES


class Tally(NamedTuple):
    """Per block, flat: the largest magnitude, and how many values overflowed and became zero.

    ``amax`` is infinite where any value is NaN or infinite.
    """

    amax: Array
    overflows: Array
    underflows: Array


def count_bins(rows: Array, binning: Binning) -> Array:
    """Counts of finite values, of shape (blocks, 2, depth, bins); the negative ones come second.

    All of octave 0 is counted in its first positive bin.
    """
    xp, count, bins = namespace(rows), rows.shape[0], 2**binning.mantissa_bits
    wide, device, finite = count_dtype(rows), device_of(rows), xp.isfinite(rows)
    rows = replace(rows, ~finite, 0)
    normal = xp.abs(rows) >= FLOAT32_SMALLEST_NORMAL
    binade, power = binade_of(xp.abs(rows), -126, 127)
    slot = replace(binade + 1, ~normal, 0)
    if binning.slots is not None:
        slot = pick(xp.broadcast_to(binning.slots, (count, OCTAVES)), slot)
    fraction = xp.astype(clamp(xp.abs(rows) / power - 1, low=0) * bins, wide)
    side = xp.arange(count, dtype=wide, device=device)[:, None] * 2
    side = side + xp.astype(normal & (rows < 0), wide)
    keys = (side * binning.depth + xp.astype(slot, wide)) * bins + fraction

    # The Array API has no scatter, so equal keys are brought together by sorting.
    keys = xp.sort(flatten(replace(keys, ~finite, -1)), stable=False)
    bounds = xp.arange(count * 2 * binning.depth * bins + 1, dtype=wide, device=device)
    starts = xp.astype(xp.searchsorted(keys, bounds), wide)
    return xp.reshape(starts[1:] - starts[:-1], (count, 2, binning.depth, bins))


def trimmed_range(rows: Array, skipped: Array, two_sided: bool) -> Range:
    """Each row's ends without its ``skipped`` outermost values, NaN being no value.

    Unless ``two_sided``, values rank by magnitude and the ends are opposite. An empty row gives 0.
    """
    xp = namespace(rows)

    def next_lowest(values: Array) -> Array:
        ordered = xp.sort(replace(values, xp.isnan(values), math.inf), axis=1, stable=False)
        found = pick(ordered, skipped[:, None])[:, 0]
        return replace(found, xp.isinf(found), 0)

    low = next_lowest(rows if two_sided else -xp.abs(rows))
    return Range(low, -(next_lowest(-rows) if two_sided else low))


def tally(
    x: Array, levels: Array, codes: Array, element: Format, rounding: Rounding, tiling: Tiling
) -> Tally:
    """What a symmetric cast of ``x``, scaled to ``levels``, did on its way to ``codes``."""
    xp = namespace(x)
    if isinstance(element, Float):
        overflows = element.overflows(levels, rounding)
    else:
        if isinstance(element, Int):
            levels = rounding.to_integer(clamp(levels, element.min - 1, element.max + 1))
        overflows = (levels > element.max) | (levels < element.min)
    underflows = xp.isfinite(x) & (x != 0) & (element.decode(codes) == 0)

    def count(flags: Array) -> Array:
        rows = tiling.rows(xp.astype(flags, xp.float32))
        return xp.sum(xp.astype(rows == 1, count_dtype(x)), axis=1)

    magnitudes = tiling.rows(replace(xp.abs(x), xp.isnan(x), math.inf))
    amax = xp.max(replace(magnitudes, xp.isnan(magnitudes), 0), axis=1)
    return Tally(amax, count(overflows), count(underflows))
