"""The kernels that keep the best rows for each query, and that measure the rows' lengths."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

from llvmlite import ir

from anyquant_backends.kernels.cpu.products.levels import levels
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES, RUN, WORDS
from anyquant_backends.kernels.cpu.products.rings import without_smallest
from anyquant_backends.kernels.cpu.products.rows import KeptTile, MatrixLayout, Rows
from anyquant_backends.kernels.cpu.products.search_sums import FloatSums
from anyquant_backends.kernels.cpu.products.teams import Kernel
from anyquant_backends.kernels.cpu.values import BIT, FLOAT, INDEX, WORD, Value, Variable

LAST_ROW = 2**32 - 1  # A key is a score's rank above this number minus the row's.


class _PerRow:
    """A code for each row. Its arguments are an address, and 0 if one vector serves all tiles."""

    def __init__(self, program: Program, bits: int) -> None:
        self._program, self._size = program, bits // 8
        self._kind = ir.VectorType(ir.IntType(bits), LANES)
        self._start, self._stride = islice(program.arguments, 2)
        self._copy = program.scratch(LANES * self._size).at()

    def load(self, first: Value, last: Value) -> Value:
        address = Variable(self._start + first * self._stride)
        with self._program.when(last - first < LANES - 1):  # No load may leave the array.
            self._program.copy(self._copy, address.value, (last - first + 1) * self._size)
            address.value = self._copy
        return address.value.load(self._kind).convert(WORDS, signed=False)


@cache
def searching(arithmetic: FloatSums, scales: MatrixLayout, keeps_tiles: bool) -> Kernel:
    """Offer ``(product * scale + shift) * factor + offset`` to a heap for each thread and query.

    If it ``keeps_tiles``, the queries share the decoded rows. Otherwise those stay in registers.
    The arguments are the shape, the heaps and the bytes in each, the number of queries, their
    vectors and their floats with the bytes for each query, their steps, slacks, bases and shifts,
    then the scales, factors, offsets and mask as ``_PerRow`` reads them, and the arrays.
    """
    program, layout = Program(), arithmetic.layout
    rows, columns, heaps, heap_size, batch = islice(program.arguments, 5)
    vectors, vectors_size, floats, floats_size, numbers = islice(program.arguments, 5)
    *per_row, mask = (_PerRow(program, bits) for bits in (scales.bits, 32, 32, 8))
    matrix = Rows(program, layout, rows, columns, LANES)
    kept = KeptTile(matrix, arithmetic.run, arithmetic.kinds)
    program.start()
    heaps += program.thread_number() * batch * heap_size

    def decoded(slot: Value | int, column: Value) -> Iterator[Value]:
        return arithmetic.decode(matrix.row(slot), column)

    read = kept.read if keeps_tiles else decoded

    def products(query: Value, first: Value) -> Value:
        sums = [Variable(program.constant(arithmetic.sums, 0)) for _ in range(LANES)]
        for column in program.range(0, columns, arithmetic.run):
            if not keeps_tiles:
                matrix.prefetch(first, column, arithmetic.run)
            start = query + column // arithmetic.run * (RUN * len(arithmetic.kinds))
            for slot, own in enumerate(sums):
                for index, weights in enumerate(read(slot, column)):
                    given = (start + RUN * index).load(weights.raw.type)
                    own.value = arithmetic.add(own.value, weights, given)
        return arithmetic.totals([own.value for own in sums], columns)

    def settled(query: Value, slot: Value) -> Value:
        total = Variable(program.constant(FLOATS, 0.0))
        for column in program.range(0, columns, layout.run(arithmetic.per_lane)):
            for index, weights in enumerate(matrix.row(slot).values(column, arithmetic.per_lane)):
                given = (query + column * 4 + RUN * index).load(FLOATS)
                total.value = weights.multiply_add(given, total.value)
        return total.value.total()

    for first, last in matrix.tiles():
        is_inside = program.constant(WORDS, list(range(LANES))) <= last - first
        wanted = _bits(is_inside & (mask.load(first, last) != 0))
        with program.when(wanted != 0):
            if keeps_tiles:
                kept.fill(first, decoded)
            scale, factor, offset = (own.load(first, last).view(FLOATS) for own in per_row)
            if scales.element is not None:
                scale = levels(program, scales.element, scale.view(WORDS), 0)
            scale = without_smallest(scale) if layout.ring else scale
            for line in program.range(0, batch):
                own_numbers = (numbers + line * 16 + 4 * at for at in range(4))
                step, slack, base, shift = (address.load(FLOAT) for address in own_numbers)
                most = products(vectors + line * vectors_size, first) * step + base
                most += (scale < 0.0).select(most.like(slack * -1.0), slack)
                ranks, heap = (
                    _ranks((most * scale + shift) * factor + offset),
                    heaps + line * heap_size,
                )
                # A thread takes rows in order, so a row that only ties has lost.
                waiting = Variable(_bits(ranks > (heap + 4).load(WORD)) & wanted)
                with program.repeat(lambda: waiting.value != 0):  # noqa: B023
                    slot = waiting.value.intrinsic("cttz.i32", WORD, first.of(BIT, 1)).convert(
                        INDEX
                    )
                    own = ranks
                    if not arithmetic.is_exact:
                        exact = most.like(settled(floats + line * floats_size, slot))
                        own = _ranks((exact * scale + shift) * factor + offset)
                    rank = own.lane(slot.convert(WORD)).convert(INDEX)
                    _offer(program, heap, rank << 32 | first + slot ^ LAST_ROW)
                    waiting.value &= waiting.value - 1
    return program.compile()


@cache
def measuring(layout: MatrixLayout, per_lane: int) -> Kernel:
    """Write each row's squared distance from a point.

    The arguments are the shape, the output, the point and a row of ones as ``FloatSums`` arranges
    queries, and the arrays.
    """
    program = Program()
    rows, columns, out, point, ones = islice(program.arguments, 5)
    matrix = Rows(program, layout, rows, columns, 4)
    for first, last in matrix.tiles():
        sums = [Variable(program.constant(FLOATS, 0.0)) for _ in range(matrix.slots)]
        for column in program.range(0, columns, layout.run(per_lane)):
            matrix.prefetch(first, column, layout.run(per_lane))
            for slot, own in enumerate(sums):
                for index, values in enumerate(matrix.row(slot).values(column, per_lane)):
                    at = column * 4 + RUN * index
                    apart = values.multiply_add(
                        (ones + at).load(FLOATS), (point + at).load(FLOATS) * -1.0
                    )
                    own.value = apart.multiply_add(apart, own.value)
        for slot, own in enumerate(sums):
            (out + (first + slot).minimum(last) * 4).store(own.value.total())
    return program.compile()


def _bits(mask: Value) -> Value:
    return mask.view(ir.IntType(LANES)).convert(WORD, signed=False)


def _ranks(scores: Value) -> Value:
    """Return integers in the order of the scores. NaN comes first, so that it is not hidden."""
    bits = (scores + 0.0).view(WORDS)
    return (scores == scores).select(bits ^ bits.signed_shift(31) >> 1, 2**31 - 1)


def _offer(program: Program, heap: Value, key: Value) -> None:
    """Replace the least key of a heap, whose leaves have children that no key exceeds."""

    def lesser_child() -> Value:
        left = place.value * 2 - heap + 8
        return ((left + 8).load(INDEX) < left.load(INDEX)).select(left + 8, left)

    with program.when(key > heap.load(INDEX)):
        place = Variable(heap)
        with program.repeat(lambda: lesser_child().load(INDEX) < key):
            child = lesser_child()
            place.value.store(child.load(INDEX))
            place.value = child
        place.value.store(key)
