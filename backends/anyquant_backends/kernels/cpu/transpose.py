"""Copies a transposed matrix into C order, in tiles of 8 by 8 values."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from anyquant_backends.kernels.cpu.compiler import kernel
from anyquant_backends.kernels.cpu.inlined import helper
from anyquant_backends.kernels.cpu.memory import address, prefetch
from anyquant_backends.kernels.cpu.vectors import lane_numbers

BAND = 64  # A transposed matrix is copied this many rows at a time.
_SIDE = 8
_WIDTH = 256
_PITCH = _WIDTH + 2 * _SIDE
_AHEAD = 32  # The source is prefetched this many columns ahead.
STAGE = BAND * _PITCH


@intrinsic  # type: ignore[untyped-decorator]
def _transpose_tile(_: Any, source: Any, at: Any, step: Any, out: Any, to: Any, width: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> None:
        vector = ir.VectorType(context.get_data_type(out.dtype), _SIDE)

        def line(kind: Any, place: Any, number: int) -> Any:
            array, start, stride = place
            index = builder.add(start, builder.mul(stride, stride.type(number)))
            return builder.bitcast(
                address(context, builder, kind, array, index), vector.as_pointer()
            )

        lines = [builder.load(line(source, values[:3], i), align=1) for i in range(_SIDE)]
        for gap in (1, 2, 4):  # Swap the off-diagonal quarters of ever larger squares.
            low = [_SIDE + j - gap if j & gap else j for j in range(_SIDE)]
            for i in (i for i in range(_SIDE) if not i & gap):
                lines[i], lines[i + gap] = (
                    builder.shuffle_vector(
                        lines[i], lines[i + gap], lane_numbers(j + shift for j in low)
                    )
                    for shift in (0, gap)
                )
        for number, each in enumerate(lines):
            builder.store(each, line(out, values[3:], number), align=1)

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), lower


@helper
def _stage(
    source: np.ndarray, at: int, step: int, rows: int, columns: int, stage: np.ndarray
) -> None:
    """Transpose the block that starts at ``source[at]`` into rows of ``_PITCH`` values."""
    whole_rows, whole_columns = rows & -_SIDE, columns & -(2 * _SIDE)
    for column in range(0, whole_columns, 2 * _SIDE):
        for row in range(0, whole_rows, _SIDE):
            first, to = at + column * step + row, row * _PITCH + column
            # Even and odd tiles each prefetch half of the next cache lines of 16 later columns.
            for later in range(_AHEAD + (row & _SIDE), _AHEAD + (row & _SIDE) + _SIDE):
                prefetch(source, first + later * step + _SIDE)
                if row < 2 * _SIDE:
                    prefetch(source, first + later * step - row)
            _transpose_tile(source, first, step, stage, to, _PITCH)
            _transpose_tile(source, first + _SIDE * step, step, stage, to + _SIDE, _PITCH)
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            stage[row * _PITCH + column] = source[at + column * step + row]


@kernel
def transpose(
    source: np.ndarray, step: int, out: np.ndarray, rows: int, columns: int, stage: np.ndarray
) -> None:
    """Set ``out[row * columns + column] = source[column * step + row]``.

    Tiles go through ``stage``, which has ``STAGE`` values. Written straight to ``out``, the rows of
    a tile would compete for one set of the cache whenever the width is a large power of two.
    """
    for top in range(0, rows, BAND):
        height = min(BAND, rows - top)
        for left in range(0, columns, _WIDTH):
            width = min(_WIDTH, columns - left)
            _stage(source, left * step + top, step, height, width, stage)
            for row in range(height):
                staged, target = stage[row * _PITCH :], out[(top + row) * columns + left :]
                for column in range(width):
                    target[np.uint64(column)] = staged[np.uint64(column)]
