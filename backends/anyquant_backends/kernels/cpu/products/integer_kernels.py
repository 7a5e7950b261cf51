"""The kernels that multiply integer weights by integer inputs. Their sums are exact.

They take each weight as a signed byte, ``level - centre``, and add the centre and the zero point
back through the sums of the inputs. An input is an unsigned byte on x86, and a signed one on Arm.
"""

from collections.abc import Callable
from functools import cache
from itertools import islice

from llvmlite import ir

from anyquant import Int
from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.products import shorts
from anyquant_backends.kernels.cpu.products.inputs import InputRule, Inputs
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import (
    BYTES,
    FLOATS,
    HAS_VNNI,
    LANES,
    RUN,
    SHORTS,
    WORDS,
)
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout, Row, Rows
from anyquant_backends.kernels.cpu.products.teams import Kernel
from anyquant_backends.kernels.cpu.values import (
    BIT,
    BYTE,
    FLOAT,
    INDEX,
    SHORT,
    WORD,
    Value,
    Variable,
    joined,
)

TILE_ROWS = LANES // 2
LONGEST_SUM = 2**15  # A longer sum of products of bytes could overflow 32 bits.
_DOT_ROWS = 4
_BITS = 32 * LANES
_HAS_SDOT = has_feature("dotprod")
_MULTIPLY_BYTES = "x86.avx512.pmaddubs.w.512" if LANES == 16 else "x86.avx2.pmadd.ub.sw"


def can_multiply(layout: MatrixLayout, columns: int) -> bool:
    return (
        (has_feature("avx2") or _HAS_SDOT)
        and type(layout.element) is Int
        and layout.bits <= 8
        and dict(layout.parts).keys() in ({"scale"}, {"scale", "zero_point"})
        and (layout.width or RUN) % RUN == 0
        and (layout.width or columns) <= LONGEST_SUM
    )


@cache
def dots(layout: MatrixLayout, rule: InputRule) -> Kernel:
    """Round a few inputs, and multiply them by 8-bit rows that have one scale each.

    The arguments are the shape, the output, those of ``Inputs``, and the arrays.
    """
    program = Program()
    rows, columns, out = islice(program.arguments, 3)
    x = Inputs(program, rule, columns)
    matrix = Rows(program, layout, rows, columns, _DOT_ROWS)
    steps = (_ByteSteps if _HAS_SDOT else _ShortSteps)(program, matrix, x)
    scales, x_sums = (program.scratch(4, x.batch) for _ in range(2))
    program.start()
    for line in program.range(0, x.batch):
        x.open(line)
        total = Variable(program.constant(WORDS, 0))
        for column in program.range(0, x.padded, LANES):
            total.value += (rounded := x.steps(column))
            steps.store(line, column, rounded)
        scales.at(line).store(x.scale)
        x_sums.at(line).store(total.value.total())
    for first, last in matrix.tiles():
        tile = [matrix.row(slot) for slot in range(_DOT_ROWS)]
        for line in program.range(0, x.batch):
            sums = steps.products(line, tile, first)
            x_sum, x_scale = x_sums.at(line).load(WORD), scales.at(line).load(FLOAT)
            for slot, (row, own) in enumerate(zip(tile, sums, strict=True)):
                scale, shift = _params(row, program.constant(INDEX, 0))
                value = (own.value.total() + x_sum * shift).convert(FLOAT) * scale * x_scale
                (out + (line * rows + (first + slot).minimum(last)) * 4).store(value)
    return program.compile()


@cache
def arranging(rule: InputRule, width: int | None, lanes: int) -> Kernel:
    """Round inputs, and write them as ``tiles`` reads them. Its rows are the padded inputs.

    The arguments are the number of columns, the first four of ``tiles``, and those of ``Inputs``.
    """
    program = Program()
    columns, codes, scales, zero_points, sums = islice(program.arguments, 5)
    x = Inputs(program, rule, columns)
    groups = _Groups(columns, width)
    rounded = program.scratch(x.padded, LANES)
    program.start()
    for first, _ in program.tiles(LANES):
        block, lane = first // lanes, first % lanes
        for slot in program.range(0, LANES):
            x.open(first + slot)
            (scales + (first + slot) * 4).store(x.scale)
            (zero_points + (first + slot) * 4).store(zero := _byte_zero(x))
            for group in program.range(0, groups.count):
                total = Variable(program.constant(WORDS, 0))
                for column in program.range(*groups.span(group), LANES):
                    total.value += (steps := x.steps(column))
                    narrow = (steps + zero).convert(ir.VectorType(BYTE, LANES))
                    (rounded.at(slot) + column).store(narrow)
                place = (block * groups.count + group) * lanes + lane + slot
                (sums + place * 4).store(total.value.total())
        for column in program.range(0, x.padded, 4):
            target = codes + (block * x.padded + column) * lanes + lane * 4
            for index in range(LANES):
                (target + 4 * index).store((rounded.at(index) + column).load(WORD))
    return program.compile()


@cache
def tiles(layout: MatrixLayout, vectors: int) -> Kernel:
    """Multiply by many inputs, with one input in each lane and ``vectors`` vectors at a time.

    The arguments are the shape, the inputs, their scales, zero points and sums, their number, the
    output and the arrays. The inputs are bytes, of shape (blocks, columns / 4, lanes, 4)
    and padded with their zero points. The sums leave those out, and are (blocks, groups, lanes).
    """
    program, lanes = Program(), LANES * vectors
    rows, columns, x, scales, zero_points, x_sums, batch, out = islice(program.arguments, 8)
    matrix = Rows(program, layout, rows, columns, TILE_ROWS)
    groups = _Groups(columns, layout.width)
    weights = _Bytes(program, layout, groups)
    results = program.scratch(4 * lanes, TILE_ROWS)

    def vectors_at(address: Value, kind: ir.Type) -> list[Value]:
        return [(address + RUN * vector).load(kind) for vector in range(vectors)]

    def add(sums: list[Variable], inputs: list[Value], address: Value) -> None:
        four = program.constant(WORDS, address.load(WORD))
        for own, given in zip(sums, inputs, strict=True):
            own.value = add_byte_products(own.value, given, four)

    for first, last in matrix.tiles():
        for slot in program.range(0, TILE_ROWS):
            weights.fill(matrix.row(slot), slot)
        for block in program.range(0, batch.blocks_of(lanes)):
            start = x + block * groups.padded * lanes
            zeros = vectors_at(zero_points + block * (4 * lanes), WORDS)
            for group in program.range(0, groups.count):
                zero = program.constant(WORDS, 0)
                sums = [[Variable(zero) for _ in range(vectors)] for _ in range(TILE_ROWS)]
                for column in program.range(*groups.span(group), 4):
                    inputs = vectors_at(start + column * lanes, WORDS)
                    for index, own in enumerate(sums):
                        add(own, inputs, weights.kept.at(index) + column)
                group_sums = vectors_at(
                    x_sums + (block * groups.count + group) * (4 * lanes), WORDS
                )
                for index, own in enumerate(sums):
                    for entry in program.range(*weights.spilled_range(index, group), 8):
                        column = entry.load(WORD).convert(INDEX)
                        add(own, vectors_at(start + column * lanes, WORDS), entry + 4)
                    scale, shift = _params(matrix.row(index), group)
                    weight_sum = (weights.sums.at(index) + group * 4).load(WORD)
                    for vector, total in enumerate(own):
                        exact = (
                            total.value - zeros[vector] * weight_sum + group_sums[vector] * shift
                        )
                        result = results.at(index) + RUN * vector
                        before = (group > 0).select(result.load(FLOATS), 0.0)
                        result.store(exact.convert(FLOATS).multiply_add(scale, before))
            for line in program.range(block * lanes, ((block + 1) * lanes).minimum(batch)):
                x_scale = (scales + line * 4).load(FLOAT)
                for index in range(TILE_ROWS):
                    value = (results.at(index) + line % lanes * 4).load(FLOAT) * x_scale
                    (out + (line * rows + (first + index).minimum(last)) * 4).store(value)
    return program.compile()


class _ShortSteps:
    """The inputs of ``dots`` on x86. They take 16 bits, so they need no zero point."""

    def __init__(self, program: Program, matrix: Rows, x: Inputs) -> None:
        self._program, self._matrix = program, matrix
        self._steps = program.scratch(x.padded * 2, x.batch)

    def store(self, line: Value, column: Value, steps: Value) -> None:
        (self._steps.at(line) + column * 2).store(steps.convert(ir.VectorType(SHORT, LANES)))

    def products(self, line: Value, tile: list[Row], first: Value) -> list[Variable]:
        """Return a vector for each row, whose lanes add up to its product with an input."""
        sums = [Variable(self._program.constant(WORDS, 0)) for _ in tile]
        for column in self._program.range(0, self._matrix.columns, RUN):
            self._matrix.prefetch(first, column, RUN)
            for half in (column, column + RUN // 2):
                given = (self._steps.at(line) + half * 2).load(SHORTS)
                for row, own in zip(tile, sums, strict=True):
                    weights = _centred(row, half, RUN // 2).convert(SHORTS)
                    own.value = shorts.add_products(own.value, weights, given)
        return sums


class _ByteSteps:
    """The inputs of ``dots`` on Arm. A zero point other than 0 takes a second pass over a tile."""

    def __init__(self, program: Program, matrix: Rows, x: Inputs) -> None:
        self._program, self._matrix, self._x = program, matrix, x
        self._codes, self._zeros = (program.scratch(size, x.batch) for size in (x.padded, 4))

    def store(self, line: Value, column: Value, steps: Value) -> None:
        self._zeros.at(line).store(zero := _byte_zero(self._x))
        (self._codes.at(line) + column).store((steps + zero).convert(ir.VectorType(BYTE, LANES)))

    def products(self, line: Value, tile: list[Row], first: Value) -> list[Variable]:
        sums = self._sums(tile, first, lambda column: (self._codes.at(line) + column).load(BYTES))
        zero = self._zeros.at(line).load(WORD)
        with self._program.when(zero != 0):
            excess = self._sums(tile, first, lambda _: zero.of(BYTES, zero))
            for own, part in zip(sums, excess, strict=True):
                own.value -= part.value
        return sums

    def _sums(
        self, tile: list[Row], first: Value, inputs: Callable[[Value], Value]
    ) -> list[Variable]:
        sums = [Variable(self._program.constant(WORDS, 0)) for _ in tile]
        for column in self._program.range(0, self._matrix.columns, RUN):
            self._matrix.prefetch(first, column, RUN)
            given = inputs(column)
            for row, own in zip(tile, sums, strict=True):
                own.value = add_byte_products(own.value, given, _centred(row, column, RUN))
        return sums


class _Groups:
    """The runs of columns that share a weight's scale, in rows that are padded to whole vectors."""

    def __init__(self, columns: Value, width: int | None) -> None:
        self.padded = columns.blocks_of(RUN) * RUN
        self.count = columns.blocks_of(width) if width else columns.like(1)
        self._width = width or self.padded

    def span(self, group: Value) -> tuple[Value, Value]:
        return group * self._width, ((group + 1) * self._width).minimum(self.padded)


class _Bytes:
    """A tile's weights as signed bytes, with the sum of each group.

    Without VNNI, x86 adds each pair of products in 16 bits, which saturates if the two
    weights add up to more than 128. Such pairs are rare. Their second weights are *spilled* to a
    list and multiplied separately, so the sums are exact and the inputs keep all 8 bits.
    """

    def __init__(self, program: Program, layout: MatrixLayout, groups: _Groups) -> None:
        self._program, self._layout, self._groups = program, layout, groups
        self._spills = layout.bits == 8 and not (HAS_VNNI or _HAS_SDOT)
        self.kept = program.scratch(groups.padded, TILE_ROWS)
        self.sums = program.scratch(groups.count * 4, TILE_ROWS)
        # Each entry has a column, and the four bytes to multiply there.
        self._spilled = program.scratch(groups.padded * 2, TILE_ROWS)
        self._bounds = program.scratch((groups.count + 1) * 8, TILE_ROWS)

    def spilled_range(self, slot: int, group: Value) -> tuple[Value, Value]:
        bounds = self._bounds.at(slot) + group * 8
        start = bounds.load(INDEX)
        return start, (bounds + 8).load(INDEX) if self._spills else start

    def fill(self, row: Row, slot: Value) -> None:
        program, entry = self._program, Variable(self._spilled.at(slot))
        self._bounds.at(slot).store(entry.value)
        for group in program.range(0, self._groups.count):
            total = Variable(program.constant(WORDS, 0))
            for column in program.range(*self._groups.span(group), RUN):
                (row.start + column * self._layout.bits // 8 + 2048).prefetch()
                words = self._signed_bytes(row.fields(column, 4))
                total.value = add_byte_products(total.value, words.like(0x01010101), words)
                kept = self._spill(words, column, entry) if self._spills else words
                (self.kept.at(slot) + column).store(kept)
            (self.sums.at(slot) + group * 4).store(total.value.total())
            (self._bounds.at(slot) + (group + 1) * 8).store(entry.value)

    def _signed_bytes(self, fields: Value) -> Value:
        bits, words = self._layout.bits, fields.like(0)
        for step in range(4):
            words |= (fields >> bits * step & 2**bits - 1) << 8 * step
        half, codes = 1 << (bits - 1), words.view(BYTES)
        return ((codes if _centre(self._layout) else codes ^ half) - half).view(WORDS)

    def _spill(self, words: Value, column: Value, entry: Variable) -> Value:
        """List the words that have a pair which could saturate. Return what is left of them all."""
        pairs = words.of(BYTES, 1).intrinsic(_MULTIPLY_BYTES, SHORTS, words.view(BYTES))
        saturates = ((pairs > 128) | (pairs < -128)).convert(SHORTS).view(WORDS) != 0
        kept = saturates.select(words & 0x00FF00FF, words)
        waiting = Variable(saturates.view(ir.IntType(LANES)).convert(WORD, signed=False))
        with self._program.repeat(lambda: waiting.value != 0):
            lane = waiting.value.intrinsic("cttz.i32", WORD, words.of(BIT, 1))
            entry.value.store(column.convert(WORD) + lane * 4)
            (entry.value + 4).store((words ^ kept).lane(lane))
            entry.value += 8
            waiting.value &= waiting.value - 1
        return kept


def add_byte_products(sums: Value, inputs: Value, weights: Value) -> Value:
    """Add the four products of bytes in each lane to its sum."""
    if _HAS_SDOT:
        name, words = "aarch64.neon.sdot.v4i32.v16i8", ir.VectorType(WORD, 4)
        halves = zip(*(value.arm_registers() for value in (sums, inputs, weights)), strict=True)
        return joined(own.view(words).intrinsic(name, words, *pair) for own, *pair in halves)
    if HAS_VNNI:
        return sums.intrinsic(f"x86.avx512.vpdpbusd.{_BITS}", WORDS, inputs, weights)
    pairs = inputs.view(BYTES).intrinsic(_MULTIPLY_BYTES, SHORTS, weights.view(BYTES))
    return shorts.add_products(sums, pairs, pairs.like(1))


def _byte_zero(x: Inputs) -> Value:
    """Return the open input's zero point, as the kind of byte that this processor multiplies."""
    return x.unsigned_zero - 128 if _HAS_SDOT else x.unsigned_zero


def _centred(row: Row, column: Value, count: int) -> Value:
    """Return 8-bit codes as signed bytes."""
    codes = (row.start + column).load(ir.VectorType(BYTE, count))
    return codes ^ -128 if _centre(row.matrix.layout) else codes


def _centre(layout: MatrixLayout) -> int:
    assert isinstance(layout.element, Int)
    return 0 if layout.element.signed else 1 << (layout.bits - 1)


def _params(row: Row, group: Value) -> tuple[Value, Value]:
    """Return a group's scale, and the number that turns its bytes into ``level - zero_point``."""
    parts = {name: (address + group * 4).load(FLOAT) for name, address in row.params.items()}
    layout = row.matrix.layout
    shift = group.of(WORD, _centre(layout) - (layout.zero_point or 0))
    return parts["scale"], shift - (parts["zero_point"].convert(WORD) if len(parts) > 1 else 0)
