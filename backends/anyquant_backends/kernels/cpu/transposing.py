"""Copies a transposed matrix into C order, in tiles of 8 by 8 values."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from anyquant_backends.kernels.cpu.compiling import kernel
from anyquant_backends.kernels.cpu.memory import address, prefetch
from anyquant_backends.kernels.cpu.vectors import lane_numbers

_SIDE = 8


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


@kernel
def transpose(source: np.ndarray, step: int, out: np.ndarray, rows: int, columns: int) -> None:
    """Set ``out[row * columns + column] = source[column * step + row]``."""
    whole_rows, whole_columns = rows & -_SIDE, columns & -(2 * _SIDE)
    for column in range(0, whole_columns, 2 * _SIDE):
        for later in range(column + 2 * _SIDE, column + 4 * _SIDE):
            for row in range(0, rows + 2 * _SIDE, 2 * _SIDE):
                prefetch(source, later * step + row)
        for row in range(0, whole_rows, _SIDE):
            at, to = column * step + row, row * columns + column
            _transpose_tile(source, at, step, out, to, columns)
            _transpose_tile(source, at + _SIDE * step, step, out, to + _SIDE, columns)
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            out[row * columns + column] = source[column * step + row]
