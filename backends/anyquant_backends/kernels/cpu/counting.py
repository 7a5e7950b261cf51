"""Kernels for histograms, and for the counts that delayed scaling keeps."""

from typing import NamedTuple

import numpy as np

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.coding import BlockParams, Codes, encode_span
from anyquant_backends.kernels.cpu.compiling import kernel, record
from anyquant_backends.kernels.cpu.elements import INFINITY
from anyquant_backends.kernels.cpu.inlining import by_record, helper
from anyquant_backends.kernels.cpu.layout import Layout, is_striped, run_after, run_at
from anyquant_backends.kernels.cpu.memory import AHEAD, load, prefetch, store_ints
from anyquant_backends.kernels.cpu.records import Element, Mode
from anyquant_backends.kernels.cpu.vectors import (
    LANES,
    Vector,
    bits_of,
    counting_from,
    select,
)
from anyquant_backends.kernels.cpu.watchers import Counter, Reach, blank, note, see

BATCH = 128
_U64 = np.uint64


@record
class Dense(NamedTuple):
    """A bin is the leading bits of a value. Octave 0 is spread over its bins, and 255 counted."""

    mantissa_bits: int


@record
class Slotted(NamedTuple):
    mantissa_bits: int
    depth: int
    slots: Array
    stride: int  # between the slots of neighbouring blocks


def _count_dense(bins: Dense, totals: Array, block: int, key: np.uint64) -> None:
    totals[_U64(block << (9 + bins.mantissa_bits)) + key] += 1


def _count_slotted(bins: Slotted, totals: Array, block: int, key: np.uint64) -> None:
    bits = _U64(bins.mantissa_bits)
    octave = key >> bits & _U64(255)
    if octave != 255:
        slot = _U64(bins.slots[_U64(block * bins.stride) + octave])
        side = _U64(2 * block) + (key >> bits >> _U64(8))
        fraction = key - (key >> bits << bits) if octave else _U64(0)
        totals[((side * _U64(bins.depth) + slot) << bits) + fraction] += 1


_count = by_record(Dense=_count_dense, Slotted=_count_slotted)


@helper
def _keys(values: Vector, mantissa_bits: int) -> Vector:
    # Runs of zeros would each wait for the last one's count, so they take a bin per lane.
    spread = counting_from(0) & ((1 << mantissa_bits) - 1)
    bits = bits_of(values)
    return select((bits & INFINITY) == 0, spread, bits >> (23 - mantissa_bits))


@kernel
def count_bins(
    x: Array,
    start: int,
    stop: int,
    layout: Layout,
    bins: Dense | Slotted,
    totals: Array,
    reach: Reach,
    keys: Array,
) -> None:
    """Also widens ``reach``. ``keys`` is uint32 scratch for ``BATCH`` values."""
    position, run, striped = start, run_at(layout, start), is_striped(layout)
    step, state = int(striped), blank()
    while position < stop:
        end, block = min(run.stop, stop), run.block
        for first in range(position, end, BATCH):
            count = min(end - first, BATCH)
            for offset in range(0, count, LANES):
                prefetch(x, first + offset + AHEAD)
                state = see(reach, state, x, first + offset, count - offset, None)
                if striped:
                    state = note(reach, state, block + offset, count - offset, True)
                values = load(x, first + offset, count - offset)
                store_ints(keys, offset, LANES, _keys(values, bins.mantissa_bits))
            whole = count & -4
            for offset in range(0, whole, 4):  # keys first, so that no load waits for a store
                at, here = _U64(offset), block + offset * step
                a, b, c, d = keys[at], keys[at + _U64(1)], keys[at + _U64(2)], keys[at + _U64(3)]
                _count(bins, totals, here, _U64(a))
                _count(bins, totals, here + step, _U64(b))
                _count(bins, totals, here + 2 * step, _U64(c))
                _count(bins, totals, here + 3 * step, _U64(d))
            for offset in range(whole, count):
                _count(bins, totals, block + offset * step, _U64(keys[_U64(offset)]))
            block += count * step
        if not striped:
            state = note(reach, state, block, 0, False)
        position, run = end, run_after(layout, run)


@kernel
def encode_counted(
    x: Array,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    mode: Mode,
    params: BlockParams,
    sink: Codes,
    counter: Counter,
) -> None:
    encode_span(x, start, stop, layout, element, mode, params, sink, counter, 0)
