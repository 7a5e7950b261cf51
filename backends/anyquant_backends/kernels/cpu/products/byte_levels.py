"""Looks up 64 rounded levels at a time, on processors that permute a register's bytes freely."""

from functools import cache
from typing import NamedTuple

import numpy as np

from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.products.levels import level_table
from anyquant_backends.kernels.cpu.products.registers import BYTES, HAS_VNNI
from anyquant_backends.kernels.cpu.products.rings import ComputedRing
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout
from anyquant_backends.kernels.cpu.values import Value

ZERO = 128  # The byte of the level 0.
_PLACES = np.arange(128)


class ByteLevels(NamedTuple):
    """A level is within ``error`` of ``(byte - ZERO) * unit``.

    A code's byte is at its own place in ``table``. A state's is at the sum of two places, which
    ``halves`` has for its low six bits and for the rest.
    """

    table: np.ndarray
    halves: list[np.ndarray]
    unit: float
    error: float

    def at(self, address: Value, bits: int) -> Value:
        """Return the bytes of the 64 codes at an address, in order."""
        # Each 64-bit lane gets the bits of eight codes. A ring's last states wrap around.
        places = ((at // 8 * bits + at % 8) % (8 * bits) for at in range(64))
        content = address.load(BYTES).shuffle(places)

        def look_up(table: np.ndarray, first_bit: int) -> Value:
            starts = address.of(BYTES, [at % 8 * bits + first_bit for at in range(64)])
            fields = starts.intrinsic("x86.avx512.pmultishift.qb.512", BYTES, content)
            entries = address.of(BYTES, table[:64].tolist())
            return entries.intrinsic("x86.avx512.permvar.qi.512", BYTES, fields)

        if not self.halves:
            return look_up(self.table, 0)
        low, high = (address.of(BYTES, half.tolist()) for half in np.split(self.table, 2))
        place = look_up(self.halves[0], 0) + look_up(self.halves[1], 6)
        return low.intrinsic("x86.avx512.vpermi2var.qi.512", BYTES, place, high)


@cache
def byte_levels(layout: MatrixLayout) -> ByteLevels | None:
    ring, element = layout.ring, layout.element
    if not (has_feature("avx512vbmi") and HAS_VNNI and layout.whole_bytes) or element is None:
        return None
    if isinstance(ring, ComputedRing) and 7 <= ring.state_bits <= 12:
        levels, count = np.array(ring.state_levels), 2**ring.state_bits
        places = np.arange(count) * ring.multiplier % count * 128 // count
        halves = [places[_PLACES % count], places[_PLACES * 64 % count]]
        groups = levels[np.argsort(places, kind="stable")].reshape(128, -1)
    elif not ring and element.bits <= 6:
        halves, groups = [], np.resize(level_table(element).astype(np.float64), (128, 1))
    else:
        return None
    if not 0 < (unit := np.abs(groups).max() / 127) < np.inf:
        return None
    steps = np.rint((groups.min(1) + groups.max(1)) / (2 * unit))
    error = np.abs(groups - steps[:, None] * unit).max()
    return ByteLevels((steps + ZERO).astype(np.uint8).view(np.int8), halves, unit, error)
