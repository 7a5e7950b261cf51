"""Kernels that encode values and decode codes, under given params."""

import math
from typing import Any, NamedTuple

import numpy as np

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.compiler import by_record, helper, kernel, record
from anyquant_backends.kernels.cpu.elements import (
    FLOAT32_MAX,
    INFINITY,
    clamp,
    code_for,
    from_code,
    to_value,
    value_for,
)
from anyquant_backends.kernels.cpu.layout import Layout, is_striped, run_after, run_at
from anyquant_backends.kernels.cpu.memory import AHEAD, load, load_ints, prefetch, store, store_ints
from anyquant_backends.kernels.cpu.packing import pack, unpack
from anyquant_backends.kernels.cpu.records import Element, Mode
from anyquant_backends.kernels.cpu.vectors import (
    LANES,
    Vector,
    absolute,
    floats,
    largest_lane,
    select,
)
from anyquant_backends.kernels.cpu.watchers import Peak, State, blank, note, see

# Codes of under 8 bits pass through a scratch buffer of this many bytes.
CHUNK = 4096


@record
class BlockParams(NamedTuple):
    scale: Array
    zero_point: Array  # This is empty if the scheme has no zero point.


class OffsetParams(BlockParams):
    """Params whose ``zero_point`` field holds offsets instead."""


@record
class Codes(NamedTuple):
    """Packed codes (uint16 if they have 16 bits), and one thread's scratch buffer of that dtype."""

    data: Array
    scratch: Array
    bits: int


@record
class Values(NamedTuple):
    """An output of decoded values, which are clamped to the magnitude ``largest``."""

    array: Array
    largest: np.float32


@helper
def params_at(params: BlockParams, block: int, count: int, striped: bool) -> tuple[Vector, Vector]:
    """Return one block's scale and zero point in every lane or, if striped, ``count`` blocks'."""
    shifted = len(params.zero_point) > 0
    if striped:
        zero = load(params.zero_point, block, count) if shifted else floats(-0.0)
        return load(params.scale, block, count), zero
    index = np.uint64(block)
    return floats(params.scale[index]), floats(params.zero_point[index] if shifted else -0.0)


def _codes_window(sink: Codes, start: int) -> tuple[np.ndarray, int]:
    return (sink.scratch, start) if sink.bits < 8 else (sink.data, 0)


def _values_window(sink: Values, start: int) -> tuple[np.ndarray, int]:
    return sink.array, 0


# Returns the array that holds a chunk, and the position in the tensor of its first element.
_window = by_record(Codes=_codes_window, Values=_values_window)


def _put_codes(sink: Codes, out: np.ndarray, slot: int, count: int, cast: Any) -> None:
    mode, element, values, pair, index = cast
    store_ints(out, slot, count, code_for(mode, element, values, pair[0], pair[1], index))


def _put_values(sink: Values, out: np.ndarray, slot: int, count: int, cast: Any) -> None:
    mode, element, values, pair, index = cast
    store(out, slot, count, value_for(mode, element, values, pair, index, sink.largest))


_put = by_record(Codes=_put_codes, Values=_put_values)


def _flush_codes(sink: Codes, start: int, stop: int) -> None:
    if sink.bits < 8:
        pack(sink.scratch, stop - start, sink.bits, sink.data, start)


def _flush_values(sink: Values, start: int, stop: int) -> None:
    pass


_flush = by_record(Codes=_flush_codes, Values=_flush_values)


@helper
def encode_span(
    x: np.ndarray,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    mode: Mode,
    params: BlockParams,
    sink: Codes | Values,
    watcher: Any,
    lookahead: int,
) -> State:
    """Encode ``x[start:stop]``, showing each vector to ``watcher``. 8 must divide ``start``."""
    state, striped = blank(), is_striped(layout)
    for chunk in range(start, stop, CHUNK):
        chunk_stop = min(chunk + CHUNK, stop)
        out, origin = _window(sink, chunk)
        index, run = chunk, run_at(layout, chunk)
        while index < chunk_stop:
            end, first = min(run.stop, chunk_stop), run.block - index
            pair = params_at(params, run.block, 1, False)
            # Whole vectors have their own loop, which needs no masks.
            while index + LANES <= end:
                if striped:
                    pair = params_at(params, first + index, LANES, True)
                prefetch(x, index + lookahead + AHEAD)
                prefetch(out, index - origin + AHEAD)
                cast = (mode, element, load(x, index, LANES), pair, index)
                state = see(watcher, state, x, index, LANES, cast)
                _put(sink, out, index - origin, LANES, cast)
                if striped:
                    state = note(watcher, state, first + index, LANES, True)
                index += LANES
            left = end - index
            if left > 0:
                if striped:
                    pair = params_at(params, first + index, left, True)
                cast = (mode, element, load(x, index, left), pair, index)
                state = see(watcher, state, x, index, left, cast)
                _put(sink, out, index - origin, left, cast)
            state = note(watcher, state, first + index if striped else run.block, left, striped)
            index, run = end, run_after(layout, run)
        _flush(sink, chunk, chunk_stop)
    return state


@helper
def encode_blocks(
    x: np.ndarray,
    start: int,
    stop: int,
    width: int,
    element: Element,
    mode: Mode,
    params: BlockParams,
    sink: Codes | Values,
) -> None:
    """Encode at most a chunk of whole blocks, whose ``width`` is a multiple of ``LANES``."""
    (out, origin), block = _window(sink, start), start // width
    for first in range(start, stop, width):
        pair = params_at(params, block, 1, False)
        for index in range(first, first + width, LANES):
            prefetch(x, index + CHUNK)
            cast = (mode, element, load(x, index, LANES), pair, index)
            _put(sink, out, index - origin, LANES, cast)
        block += 1
    _flush(sink, start, stop)


@kernel
def encode(
    x: np.ndarray,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    mode: Mode,
    params: BlockParams,
    sink: Codes | Values,
) -> bool:
    """Encode ``x[start:stop]``, and return whether all of it was finite."""
    state = encode_span(x, start, stop, layout, element, mode, params, sink, Peak(True), 0)
    return bool(largest_lane(state[0]) < INFINITY)


def _shifted(params: BlockParams, level: Vector, pair: Any, largest: np.float32) -> Vector:
    return to_value(level, pair[0], pair[1], largest)


def _offset(params: OffsetParams, level: Vector, pair: Any, largest: np.float32) -> Vector:
    value = to_value(level, pair[0], floats(-0.0), FLOAT32_MAX) + pair[1]
    return select(absolute(level) < math.inf, clamp(value, -largest, largest), value)


_value = by_record(BlockParams=_shifted, OffsetParams=_offset)


@kernel
def decode(
    codes: Codes,
    start: int,
    stop: int,
    layout: Layout,
    element: Element,
    params: BlockParams,
    out: Values,
) -> None:
    for chunk in range(start, stop, CHUNK):
        chunk_stop = min(chunk + CHUNK, stop)
        fields, origin = _window(codes, chunk)
        if codes.bits < 8:
            unpack(codes.data, chunk, chunk_stop - chunk, codes.bits, codes.scratch)
        index, run = chunk, run_at(layout, chunk)
        while index < chunk_stop:
            end, first = min(run.stop, chunk_stop), run.block - index
            pair = params_at(params, run.block, 1, False)
            while index + LANES <= end:
                if is_striped(layout):
                    pair = params_at(params, first + index, LANES, True)
                level = from_code(element, load_ints(fields, index - origin, LANES))
                store(out.array, index, LANES, _value(params, level, pair, out.largest))
                index += LANES
            if index < end:
                if is_striped(layout):
                    pair = params_at(params, first + index, end - index, True)
                level = from_code(element, load_ints(fields, index - origin, end - index))
                store(out.array, index, end - index, _value(params, level, pair, out.largest))
            index, run = end, run_after(layout, run)
