"""The product with many bfloat16 inputs, on processors that multiply pairs of them."""

from functools import cache
from itertools import islice

from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES, RUN, WORDS
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout, Rows
from anyquant_backends.kernels.cpu.products.teams import Kernel
from anyquant_backends.kernels.cpu.values import FLOAT, WORD, Variable

_TILE_ROWS = 8
_ADD_PRODUCTS = "x86.avx512bf16.dpbf16ps.512"


@cache
def tiles(layout: MatrixLayout, vectors: int) -> Kernel:
    """Multiply with one input in each lane, by tiles that are decoded into the cache.

    The arguments are the shape, which has an even number of columns, the float32 output, the
    inputs, their number and the arrays.
    """
    program, lanes = Program(), LANES * vectors
    rows, columns, out, x, batch = islice(program.arguments, 5)
    matrix, size = Rows(program, layout, rows, columns, _TILE_ROWS), columns * 2
    blocks = batch.blocks_of(lanes)
    inputs = program.scratch(size * lanes, blocks)
    weights = program.scratch(size + RUN, _TILE_ROWS)
    results = program.scratch(4 * lanes, _TILE_ROWS)
    program.start()
    for start in program.range(0, size, RUN):
        for line in program.range(0, blocks * lanes):
            source = x + line.minimum(batch - 1) * size
            target = inputs.at(line // lanes) + line % lanes * 4
            for pair in program.range(start, (start + RUN).minimum(size), 4):
                (target + pair * lanes).store((source + pair).load(WORD))
    for first, last in matrix.tiles():
        for slot in program.range(0, _TILE_ROWS):
            matrix.row(slot).decode(weights.at(slot), 2)
        for block in program.range(0, blocks):
            zero = program.constant(FLOATS, 0.0)
            sums = [[Variable(zero) for _ in range(vectors)] for _ in range(_TILE_ROWS)]
            for pair in program.range(0, size, 4):
                address = inputs.at(block) + pair * lanes
                given = [(address + RUN * vector).load(WORDS) for vector in range(vectors)]
                for slot, own in enumerate(sums):
                    both = program.constant(WORDS, (weights.at(slot) + pair).load(WORD))
                    for total, pairs in zip(own, given, strict=True):
                        total.value = total.value.intrinsic(_ADD_PRODUCTS, FLOATS, pairs, both)
            for slot, own in enumerate(sums):
                for vector, total in enumerate(own):
                    (results.at(slot) + RUN * vector).store(total.value)
            for line in program.range(block * lanes, ((block + 1) * lanes).minimum(batch)):
                for slot in range(_TILE_ROWS):
                    value = (results.at(slot) + line % lanes * 4).load(FLOAT)
                    (out + (line * rows + (first + slot).minimum(last)) * 4).store(value)
    return program.compile()
