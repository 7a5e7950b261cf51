"""Statistics that an encoding pass collects on the way, without reading memory again.

``see`` accumulates each vector into a watcher's state, which is two integer vectors. ``note`` adds
that state to a block's totals, after every run or, in a striped layout, after every vector.
"""

from typing import Any, NamedTuple

import numpy as np

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.compiler import by_record, helper, record
from anyquant_backends.kernels.cpu.elements import MAGNITUDE, SIGN, to_level
from anyquant_backends.kernels.cpu.memory import load, load_ints, store_ints
from anyquant_backends.kernels.cpu.vectors import (
    Vector,
    absolute,
    bits_of,
    ints,
    lane_sum,
    largest_lane,
    largest_lanes,
    maximum,
    select,
)

State = tuple[Vector, Vector]


class Peak(NamedTuple):
    """Keeps the largest magnitude of the whole pass in its state."""

    unused: bool = True


@record
class Reach(NamedTuple):
    """How far each block extends below and above zero, as the int32 bits of those magnitudes.

    As integers, magnitudes compare like floats, and NaN and infinity are the largest.
    """

    below: Array
    above: Array
    first: int  # The block that the arrays start at.
    offset: int  # The watcher reads this many values ahead of those being encoded.


@record
class Counter(NamedTuple):
    """Each block's amax (as bits), overflow count and underflow count, in a float format."""

    amax: Array
    overflows: Array
    underflows: Array
    largest_kept: np.float32  # The largest quotient that rounds to the format's maximum.
    largest_lost: np.float32  # The largest quotient that rounds to zero.


@helper
def blank() -> State:
    return ints(0), ints(0)


def _see_peak(
    watcher: Peak, state: State, x: np.ndarray, index: int, count: int, cast: Any
) -> State:
    return maximum(state[0], bits_of(load(x, index, count)) & MAGNITUDE), state[1]


def _see_reach(
    watcher: Reach, state: State, x: np.ndarray, index: int, count: int, cast: Any
) -> State:
    bits = bits_of(load(x, index + watcher.offset, count))
    return maximum(state[0], bits ^ SIGN), maximum(state[1], bits)


def _quotient(mode: Any, watcher: Counter, cast: Any) -> Vector:
    return absolute(cast[2] / cast[3][0])


def _level(mode: Any, watcher: Counter, cast: Any) -> Vector:
    return absolute(to_level(cast[1], mode, cast[2], cast[3][0], cast[3][1], cast[4]))


# Returns the magnitude to compare with the limits. The quotient decides nearest rounding, but
# stochastic rounding has to be carried out.
_reached = by_record(Plain=_quotient, Nearest=_quotient, Stochastic=_level)


def _see_counter(
    watcher: Counter, state: State, x: np.ndarray, index: int, count: int, cast: Any
) -> State:
    magnitude, reached = bits_of(cast[2]) & MAGNITUDE, _reached(cast[0], watcher, cast)
    # Both counts share a vector, to spare registers: a run is far shorter than 2**16 values.
    lost = select((reached <= watcher.largest_lost) & (absolute(cast[2]) > 0), ints(1 << 16), 0)
    counts = state[1] + lost - select(reached > watcher.largest_kept, ints(-1), 0)
    return maximum(state[0], magnitude), counts


see = by_record(Peak=_see_peak, Reach=_see_reach, Counter=_see_counter)


@helper
def _raise_to(peaks: np.ndarray, slot: int, count: int, striped: bool, lanes: Vector) -> None:
    if striped:
        store_ints(peaks, slot, count, maximum(load_ints(peaks, slot, count), lanes))
    else:
        peaks[np.uint64(slot)] = max(peaks[np.uint64(slot)], largest_lane(lanes))


def _note_peak(watcher: Peak, state: State, block: int, count: int, striped: bool) -> State:
    return state


def _note_reach(watcher: Reach, state: State, block: int, count: int, striped: bool) -> State:
    slot = block - watcher.first
    if striped:
        _raise_to(watcher.below, slot, count, True, state[0])
        _raise_to(watcher.above, slot, count, True, state[1])
    else:
        (below, above), at = largest_lanes(state[0], state[1]), np.uint64(slot)
        watcher.below[at], watcher.above[at] = (
            max(watcher.below[at], below),
            max(watcher.above[at], above),
        )
    return blank()


@helper
def _add_to(totals: np.ndarray, slot: int, count: int, striped: bool, lanes: Vector) -> None:
    if striped:
        store_ints(totals, slot, count, load_ints(totals, slot, count) + lanes)
    else:
        totals[np.uint64(slot)] += lane_sum(lanes)


def _note_counter(watcher: Counter, state: State, block: int, count: int, striped: bool) -> State:
    _raise_to(watcher.amax, block, count, striped, state[0])
    _add_to(watcher.overflows, block, count, striped, state[1] & 0xFFFF)
    _add_to(watcher.underflows, block, count, striped, state[1] >> 16)
    return blank()


note = by_record(Peak=_note_peak, Reach=_note_reach, Counter=_note_counter)
