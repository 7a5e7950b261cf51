"""The product with many bfloat16 inputs, on processors that multiply pairs of them."""

from functools import cache
from itertools import islice

from llvmlite import ir

from anyquant_backends.kernels.cpu.products.float_inputs import FloatInputs
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES, RUN, WORDS
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout, Rows, step_order
from anyquant_backends.kernels.cpu.products.teams import Kernel
from anyquant_backends.kernels.cpu.values import FLOAT, SHORT, WORD, Value, Variable

_TILE_ROWS, _PAIRS = 8, LANES // 2
_ADD_PRODUCTS = "x86.avx512bf16.dpbf16ps.512"


@cache
def multiplying(layout: MatrixLayout, per_lane: int, vectors: int, rotates: bool) -> Kernel:
    """Multiply with one input in each lane, by tiles that are decoded into the cache.

    The arguments are those of the kernel for float32, and both operands are rounded here.
    """
    program, run, lanes = Program(), layout.run(per_lane), LANES * vectors
    rows, columns, out = islice(program.arguments, 3)
    x = FloatInputs(program, columns, per_lane, 1, rotates)
    matrix = Rows(program, layout, rows, columns, _TILE_ROWS)
    batch, size = x.batch, columns.blocks_of(run) * run * 2
    blocks = batch.blocks_of(lanes)
    inputs, weights = program.scratch(size * lanes, blocks), program.scratch(size, _TILE_ROWS)
    results = program.scratch(4 * lanes, _TILE_ROWS)
    program.start()
    x.arrange()
    for start in program.range(0, size, RUN // 2):
        for line in program.range(0, blocks * lanes):
            pairs = _rounded(x.load(line.minimum(batch - 1), start // 2, 0, 0))
            target = inputs.at(line // lanes) + start * lanes + line % lanes * 4
            for index in range(_PAIRS):
                (target + 4 * lanes * index).store(pairs.lane(index))
    for first, last in matrix.tiles():
        for place in program.range(0, _TILE_ROWS):
            row, kept = matrix.row(place), weights.at(place)
            for column in program.range(0, columns, run):
                (row.address(column) + 4096).prefetch()
                steps = zip(step_order(layout, per_lane), row.values(column, per_lane), strict=True)
                for step, values in steps:
                    (kept + (column + LANES * step) * 2).store(_rounded(values))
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


def _rounded(values: Value) -> Value:
    """Round float32 lanes to bfloat16, and return them in pairs."""
    halves = values.intrinsic("x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(SHORT, LANES))
    return halves.view(ir.VectorType(WORD, _PAIRS))
