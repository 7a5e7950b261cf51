"""The kernels for float32 inputs: the product with a few vectors, and decoding for a larger one."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import islice

from anyquant_backends.kernels.cpu.products.float_inputs import FloatInputs
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES
from anyquant_backends.kernels.cpu.products.rings import unit_of
from anyquant_backends.kernels.cpu.products.rows import KeptTile, MatrixLayout, Rows, step_order
from anyquant_backends.kernels.cpu.products.teams import Kernel
from anyquant_backends.kernels.cpu.values import Value, Variable

# Rows that are multiplied together share each load of an input. Their sums stay in registers.
TILE_ROWS = LANES // 4


def codes_per_lane(layout: MatrixLayout, columns: int) -> int:
    """Return how many adjacent codes a lane can hold, all of them in one block."""
    if layout.ring:
        return 4
    fitting = min(8, 2 ** int(math.log2(32 // layout.bits)))
    return math.gcd(fitting, layout.width or columns, columns)


def decoded_width(columns: int) -> int:
    """Return the number of floats that the decoding kernel writes for each row."""
    return (-(-columns // LANES) + 1) * LANES


@cache
def decoding(layout: MatrixLayout, size: int) -> Kernel:
    """Decode rows. The arguments are the shape, the address of row 0, its stride and the arrays."""
    program = Program()
    rows, columns, out, stride = islice(program.arguments, 4)
    matrix = Rows(program, layout, rows, columns)
    for row, _ in matrix.tiles():
        matrix.row(0).decode(out + row * stride, size)
    return program.compile()


@cache
def multiplying(layout: MatrixLayout, per_lane: int, vectors: int, rotates: bool) -> Kernel:
    """Multiply by ``vectors`` inputs at a time, and decode the weights only into registers.

    A codec costs more to decode, so for several inputs a tile of it is kept in the cache.
    The arguments are the shape, the output, those of ``FloatInputs``, and the arrays.
    """
    program, run, order = Program(), layout.run(per_lane), step_order(layout, per_lane)
    rows, columns, out = islice(program.arguments, 3)
    x = FloatInputs(program, columns, per_lane, vectors, rotates)
    matrix = Rows(program, layout, rows, columns, TILE_ROWS)
    ring = None if layout.width else layout.ring  # A whole row's scale can wait for its sum.

    def weights(slot: Value | int, column: Value) -> Iterator[Value]:
        row = matrix.row(slot)
        return row.ring_units(column) if ring else row.values(column, per_lane)

    kept = KeptTile(matrix, run, [FLOATS] * len(order)) if layout.ring and vectors > 1 else None
    program.start()
    x.arrange()
    for first, last in matrix.tiles():
        if kept:
            kept.fill(first, weights)
        for block in program.range(0, x.blocks):
            zero = program.constant(FLOATS, 0.0)
            sums = [[Variable(zero) for _ in range(vectors)] for _ in range(TILE_ROWS)]
            for column in program.range(0, columns, run):
                if not kept:
                    matrix.prefetch(first, column, run)
                tile = [(kept.read if kept else weights)(slot, column) for slot in range(TILE_ROWS)]
                for step, values in zip(order, zip(*tile, strict=True), strict=True):
                    for vector in range(vectors):
                        given = x.load(block, column, step, vector)
                        for weight, own in zip(values, sums, strict=True):
                            own[vector].value = weight.multiply_add(given, own[vector].value)
            for slot, own in enumerate(sums):
                for vector, lanes in enumerate(own):
                    total = lanes.value.total()
                    if ring:
                        total = total * unit_of(ring) * matrix.row(slot).ring_scale(first)
                    line = (block * vectors + vector).minimum(x.batch - 1)
                    (out + (line * rows + (first + slot).minimum(last)) * 4).store(total)
    return program.compile()
