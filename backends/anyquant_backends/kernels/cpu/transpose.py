"""Copies a transposed matrix into C order, in tiles of 8 by 8 values."""

import numpy as np
from llvmlite import ir
from numba import types

from anyquant.extend import Array
from anyquant_backends.kernels.cpu.compiler import helper, kernel
from anyquant_backends.kernels.cpu.memory import prefetch
from anyquant_backends.kernels.cpu.vectors import GIVEN, Scalar, operation

BAND = 64  # A transposed matrix is copied this many rows at a time.
_SIDE = 8
_WIDTH = 256
_PITCH = _WIDTH + 2 * _SIDE
_AHEAD = 32  # The source is prefetched this many columns ahead.
STAGE = BAND * _PITCH


@operation(types.void, GIVEN, types.intp, types.intp, GIVEN, types.intp, types.intp)
def _transpose_tile(
    source: Array, at: Scalar, step: Scalar, out: Array, to: Scalar, width: Scalar
) -> None:
    kind = ir.VectorType(out.element, _SIDE)
    lines = [source.at(at + step * i).load(kind) for i in range(_SIDE)]
    for gap in (1, 2, 4):  # Swap the off-diagonal quarters of ever larger squares.
        low = [_SIDE + j - gap if j & gap else j for j in range(_SIDE)]
        for i in (i for i in range(_SIDE) if not i & gap):
            first, second = lines[i], lines[i + gap]
            lines[i] = first.shuffle(low, second)
            lines[i + gap] = first.shuffle((j + gap for j in low), second)
    for i, line in enumerate(lines):
        out.at(to + width * i).store(line)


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
