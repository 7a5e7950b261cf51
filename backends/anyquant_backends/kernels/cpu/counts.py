"""Kernels for histograms, and for the overflow and underflow counts of delayed scaling."""

from typing import NamedTuple

import numpy as np

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.codes import BlockParams, Codes, encode_span
from anyquant_backends.kernels.cpu.compiler import by_record, helper, kernel, record
from anyquant_backends.kernels.cpu.elements import INFINITY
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
    """Histogram bins that are indexed by a float32's sign, exponent and leading mantissa bits.

    Zeros and subnormals are spread over the bins of exponent 0, and NaN and infinity land in those
    of exponent 255. The caller corrects both.
    """

    mantissa_bits: int


@record
class Slotted(NamedTuple):
    """Histogram bins where ``slots`` maps each float32 exponent to one of ``depth`` rows."""

    mantissa_bits: int
    depth: int
    slots: Array
    stride: int  # The distance between the slots of neighbouring blocks.


def _count_dense(bins: Dense, totals: np.ndarray, block: int, key: np.uint64) -> None:
    totals[_U64(block << (9 + bins.mantissa_bits)) + key] += 1


def _count_slotted(bins: Slotted, totals: np.ndarray, block: int, key: np.uint64) -> None:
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
    # Consecutive zeros would stall on one counter, so each lane counts them in its own bin.
    spread = counting_from(0) & ((1 << mantissa_bits) - 1)
    bits = bits_of(values)
    return select((bits & INFINITY) == 0, spread, bits >> (23 - mantissa_bits))


@kernel
def count_bins(
    x: np.ndarray,
    start: int,
    stop: int,
    layout: Layout,
    bins: Dense | Slotted,
    totals: np.ndarray,
    reach: Reach,
    keys: np.ndarray,
) -> None:
    """Add ``x[start:stop]`` to the histograms in ``totals``, and widen ``reach`` by it.

    ``keys`` is a uint32 scratch buffer for ``BATCH`` values.
    """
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
            for offset in range(0, whole, 4):  # Load the keys first, so none waits for a store.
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
    x: np.ndarray,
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
