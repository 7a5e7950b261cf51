"""Statistics that only count or rank values, and are therefore identical on every library."""

import math
from typing import NamedTuple

from anyquant.common.array_type import SupportsArrayAPI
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

# An octave is a float32 exponent field: 0 for zeros and subnormals, 255 for NaN and infinity.
OCTAVES = 256


class Binning(NamedTuple):
    """The bins of a histogram, which follow a float32's sign, exponent and leading mantissa bits.

    Attributes:
        mantissa_bits: each octave (exponent value) is split into ``2**mantissa_bits`` bins.
        slots: maps each of the 256 octaves to one of ``depth`` slots, with one row per block or
            one row for all. With None, each octave has its own slot.
        depth: the number of slots.
    """

    mantissa_bits: int
    slots: Array | None = None
    depth: int = OCTAVES


class Tally(NamedTuple):
    """The statistics of one cast, as flat arrays with one number per block.

    Attributes:
        amax: the largest magnitude. It is infinite if any value is NaN or infinite.
        overflows: the number of values beyond the format's range.
        underflows: the number of nonzero values that became zero.
    """

    amax: Array
    overflows: Array
    underflows: Array


def count_bins(rows: SupportsArrayAPI, binning: Binning) -> Array:
    """Count the finite values in an array of shape (blocks, 2 signs, depth, bins).

    Positive values come first. Zeros and subnormals all go in the first positive bin of octave 0.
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


def trimmed_range(rows: SupportsArrayAPI, skipped: Array, two_sided: bool) -> Range:
    """Return each row's range after dropping ``skipped`` outliers from each end. Ignore NaN.

    Unless ``two_sided``, values are ranked by magnitude and the range is symmetric. A row with no
    values gives 0.
    """
    xp = namespace(rows)

    def next_lowest(values: SupportsArrayAPI) -> Array:
        ordered = xp.sort(replace(values, xp.isnan(values), math.inf), axis=1, stable=False)
        chosen = pick(ordered, skipped[:, None])[:, 0]
        return replace(chosen, xp.isinf(chosen), 0)

    low = next_lowest(rows if two_sided else -xp.abs(rows))
    return Range(low, -(next_lowest(-rows) if two_sided else low))


def tally(
    x: Array,
    levels: SupportsArrayAPI,
    codes: SupportsArrayAPI,
    element: Format,
    rounding: Rounding,
    tiling: Tiling,
) -> Tally:
    """Return the statistics of a symmetric cast that scaled ``x`` to ``levels`` and ``codes``."""
    xp = namespace(x)
    if isinstance(element, Float):
        overflows = element.overflows(levels, rounding)
    else:
        if isinstance(element, Int):
            levels = rounding.to_integer(clamp(levels, element.min - 1, element.max + 1))
        overflows = (levels > element.max) | (levels < element.min)
    underflows = xp.isfinite(x) & (x != 0) & (element.decode(codes) == 0)

    def count(flags: SupportsArrayAPI) -> Array:
        rows = tiling.rows(xp.astype(flags, xp.float32))
        return xp.sum(xp.astype(rows == 1, count_dtype(x)), axis=1)

    magnitudes = tiling.rows(replace(xp.abs(x), xp.isnan(x), math.inf))
    amax = xp.max(replace(magnitudes, xp.isnan(magnitudes), 0), axis=1)
    return Tally(amax, count(overflows), count(underflows))
