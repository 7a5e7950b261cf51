"""The kernels for float32 inputs: the product with a few vectors, and decoding for a larger one."""

import math
from functools import cache
from itertools import islice

from anyquant_backends.kernels.cpu.products.program import Program, Scratch
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout, Rows, step_order
from anyquant_backends.kernels.cpu.products.teams import Kernel
from anyquant_backends.kernels.cpu.values import FLOAT, Value, Variable

# Rows that are multiplied together share each load of an input. Their sums stay in registers.
TILE_ROWS = LANES // 4


def codes_per_lane(layout: MatrixLayout, columns: int) -> int:
    """Return how many adjacent codes a lane can hold, all of them in one block."""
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
def multiplying(layout: MatrixLayout, per_lane: int, vectors: int) -> Kernel:
    """Multiply by ``vectors`` inputs at a time, and decode the weights only into registers.

    The arguments are the shape, the inputs, their number, the output and the arrays.
    """
    program, run = Program(), LANES * per_lane
    rows, columns, x, batch, out = islice(program.arguments, 5)
    matrix = Rows(program, layout, rows, columns, TILE_ROWS)
    inputs = program.scratch(columns.blocks_of(run) * (4 * run * vectors), batch.blocks_of(vectors))
    program.start()
    _arrange(program, x, batch, columns, inputs, per_lane, vectors)
    for first, last in matrix.tiles():
        tile = [matrix.row(slot) for slot in range(TILE_ROWS)]
        for block in program.range(0, batch.blocks_of(vectors)):
            zero = program.constant(FLOATS, 0.0)
            sums = [[Variable(zero) for _ in range(vectors)] for _ in tile]
            for column in program.range(0, columns, run):
                matrix.prefetch(first, column, run)
                start = inputs.at(block) + column * (4 * vectors)
                steps = zip(*(row.values(column, per_lane) for row in tile), strict=True)
                for step, weights in zip(step_order(layout, per_lane), steps, strict=True):
                    for vector in range(vectors):
                        given = (start + 4 * LANES * (step * vectors + vector)).load(FLOATS)
                        for weight, own in zip(weights, sums, strict=True):
                            own[vector].value = weight.multiply_add(given, own[vector].value)
            for slot, own in enumerate(sums):
                for vector, total in enumerate(own):
                    line = (block * vectors + vector).minimum(batch - 1)
                    place = line * rows + (first + slot).minimum(last)
                    (out + place * 4).store(total.value.total())
    return program.compile()


def _arrange(
    program: Program,
    x: Value,
    batch: Value,
    columns: Value,
    inputs: Scratch,
    per_lane: int,
    vectors: int,
) -> None:
    """Copy the inputs into the order in which their weights are decoded, padded with zeros."""
    run = LANES * per_lane
    for line in program.range(0, batch.blocks_of(vectors) * vectors):
        source = x + line.minimum(batch - 1) * columns * 4
        start = inputs.at(line // vectors) + line % vectors * (4 * LANES)
        for column in program.range(0, columns.blocks_of(run) * run, per_lane):
            target = start + (column // run * (run * vectors) + column % run // per_lane) * 4
            first = source + column.minimum(columns - per_lane) * 4
            for step in range(per_lane):
                value = (column < columns).select((first + 4 * step).load(FLOAT), 0.0)
                (target + 4 * LANES * vectors * step).store(value)
