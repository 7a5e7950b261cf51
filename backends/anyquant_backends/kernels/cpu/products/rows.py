"""Reads the rows of a matrix as it is stored, with its scales and any scales of those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anyquant import Format, Scheme
from anyquant.extend import Shape
from anyquant_backends.kernels.cpu.products import rings
from anyquant_backends.kernels.cpu.products.levels import is_looked_up_by_bytes, level_table, levels
from anyquant_backends.kernels.cpu.products.program import Program, Scratch
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES, RUN, WORDS
from anyquant_backends.kernels.cpu.products.teams import CACHE_LINE
from anyquant_backends.kernels.cpu.values import FLOAT, INDEX, Value, Variable

# A vector load may end this many bytes after the last code that it is for.
_OVERREAD = 4 * LANES + 8
_LEAST_PREFETCH = 4096


class MatrixLayout(NamedTuple):
    """What a kernel knows of a stored matrix when it is compiled. The default is plain float32."""

    element: Format | None = None
    whole_bytes: bool = True  # Whether each row starts at a byte.
    height: int | None = None  # A block's size, where None means the whole axis.
    width: int | None = None
    zero_point: int | None = None
    parts: tuple[tuple[str, "MatrixLayout"], ...] = ()

    @classmethod
    def of(cls, scheme: Scheme | None, shape: Shape) -> "MatrixLayout":
        if scheme is None:
            return cls()
        grid = scheme.scale_shape(shape) or (1, 1)
        height, width = scheme.block_shape(shape)
        parts = tuple((name, cls.of(storage, grid)) for name, storage in scheme.parts.items())
        whole_bytes = shape[1] * scheme.element.bits % 8 == 0
        return cls(scheme.element, whole_bytes, height, width, scheme.zero_point, parts)

    @property
    def bits(self) -> int:
        return 32 if self.element is None else self.element.bits

    @property
    def ring(self) -> rings.Ring | None:
        return rings.ring_of(self.element)

    def run(self, per_lane: int) -> int:
        """Return how many columns ``Row.values`` gives at a time."""
        return rings.BLOCK if self.ring else LANES * per_lane


class Rows:
    """The rows of one matrix, of which ``slots`` can be open at a time.

    It takes the addresses of its arrays from the program's arguments, in their stored order.
    """

    def __init__(
        self, program: Program, layout: MatrixLayout, rows: Value, columns: Value, slots: int = 1
    ) -> None:
        self.program, self.layout, self.columns, self.slots = program, layout, columns, slots
        self._data, self._size = (
            next(program.arguments),
            (rows * columns * layout.bits).blocks_of(8),
        )
        self._row_size = (columns * layout.bits).blocks_of(8) + 1
        self._copy = program.scratch(self._row_size * slots + _OVERREAD).at()
        self._starts, self._first_bits, self._bands = (
            program.scratch(8 * slots).at() for _ in range(3)
        )
        grid = [
            length.blocks_of(size) if size else length.like(1)
            for length, size in ((rows, layout.height), (columns, layout.width))
        ]
        self._parts = {name: Rows(program, part, grid[0], grid[1]) for name, part in layout.parts}
        self.params: dict[str, Scratch] = {
            name: program.scratch((grid[1] + 2 * LANES) * 4, slots) for name in self._parts
        }

    def tiles(self) -> Iterator[tuple[Value, Value]]:
        """Start the program, and loop over its rows with one of them open in each slot.

        Yield the first row, and the last one that is wanted. Any slots after that one repeat it.
        """
        self.program.start()
        self._forget()
        for first, end in self.program.tiles(self.slots):
            self._open(first, end - 1)
            yield first, end - 1

    def row(self, slot: Value | int) -> "Row":
        start, bit = ((own + slot * 8).load(INDEX) for own in (self._starts, self._first_bits))
        params = {name: part.at(slot) for name, part in self.params.items()}
        return Row(self, start, bit, params)

    def prefetch(self, first: Value, column: Value, count: int) -> None:
        """Fetch as much of a later tile as ``count`` columns of this one take, in memory order."""
        bits, slots = self.layout.bits, self.slots
        ahead = (self._row_size * slots).maximum(_LEAST_PREFETCH)
        start = self._data + (first * self.columns + column * slots) * bits // 8 + ahead
        for offset in range(0, slots * count * bits // 8, CACHE_LINE):
            (start + offset).prefetch()

    def _forget(self) -> None:
        for slot in range(self.slots):
            (self._bands + slot * 8).store(self.columns.like(-1))
        for part in self._parts.values():
            part._forget()

    def _open(self, first: Value, last: Value) -> None:
        program, height, row_bits = (
            self.program,
            self.layout.height,
            self.columns * self.layout.bits,
        )
        bit, reach = first * row_bits, self._row_size * self.slots
        source, left = Variable(self._data + bit // 8), self._size - bit // 8
        with program.when(left < reach + _OVERREAD):  # No load may leave the array.
            program.copy(self._copy, source.value, left.minimum(reach))
            source.value = self._copy
        slots = program.constant(ir.VectorType(INDEX, self.slots), list(range(self.slots)))
        bits = slots.minimum(last - first) * row_bits + bit % 8
        self._starts.store(bits // 8 + source.value)
        self._first_bits.store(bits % 8)
        for slot in program.range(0, self.slots) if self._parts else ():
            band = (first + slot).minimum(last) // height if height else first.like(0)
            with program.when(band != (self._bands + slot * 8).load(INDEX)):
                (self._bands + slot * 8).store(band)
                for name, part in self._parts.items():
                    part._open(band, band)
                    part.row(0).decode(self.params[name].at(slot))


class Row(NamedTuple):
    """An open row. A vector reads a *run* of it, with ``per_lane`` adjacent codes in each lane."""

    matrix: Rows
    start: Value
    first_bit: Value
    params: dict[str, Value]  # The address of each part's decoded values.

    def decode(self, target: Value, size: int = 4) -> None:
        """Write the row's values, and then at least a vector of zeros.

        They are float32, or bfloat16 if their ``size`` is 2.
        """
        program, columns = self.matrix.program, self.matrix.columns
        narrow = Value.to_bfloat16 if size == 2 else lambda values: values
        for column in program.range(0, columns, self.matrix.layout.run(1)):
            if self.matrix.layout.ring:
                vectors = rings.in_order(list(self.values(column, 4)))
            else:
                vectors = (
                    self._is_inside(column, 1).select(v, 0.0) for v in self.values(column, 1)
                )
            for index, values in enumerate(vectors):
                (target + (column + index * LANES) * size).store(narrow(values))
        end = target + columns.blocks_of(LANES) * (size * LANES)
        end.store(narrow(program.constant(FLOATS, 0.0)))

    def values(self, column: Value, per_lane: int) -> Iterator[Value]:
        """Yield the values of one code of each lane at a time, in ``step_order``.

        Lanes beyond the end of the row are finite, so that a zero input cancels them.
        """
        layout = self.matrix.layout
        if ring := layout.ring:
            scale = self.ring_scale(column)
            yield from (units * rings.unit_of(ring) * scale for units in self.ring_units(column))
            return
        fields = self.fields(column, per_lane)
        if (element := layout.element) is None:
            yield fields.view(FLOATS)
            return
        params = {name: self._param(name, column, per_lane) for name in self.params}
        zero_point = params.get("zero_point", layout.zero_point)
        for step in step_order(layout, per_lane):
            values = levels(self.matrix.program, element, fields, step)
            if zero_point:
                values -= zero_point
            if "scale" in params:
                values *= params["scale"]
            if "offset" in params:
                values += params["offset"]
            if not np.isfinite(level_table(element)).all():
                values = self._is_inside(column, per_lane).select(values, 0.0)
            yield values

    def ring_units(self, column: Value) -> Iterator[Value]:
        """Yield a codec's values, before they are multiplied by its unit and by their scale."""
        ring = self.matrix.layout.ring
        assert ring is not None
        return rings.float_levels(self.matrix.program, ring, self.address(column))

    def ring_scale(self, column: Value) -> Value:
        """Return the scale of a codec's block."""
        if not self.params:
            return column.of(FLOAT, 1.0)
        return rings.without_smallest(self._param("scale", column, 1).lane(0))

    def address(self, column: Value) -> Value:
        return self.start + column // 8 * self.matrix.layout.bits

    def fields(self, column: Value, per_lane: int) -> Value:
        """Return a run's codes in the low bits of the lanes. The higher bits may hold anything."""
        layout = self.matrix.layout
        address, lane_bits = self.address(column), per_lane * layout.bits
        if layout.whole_bytes and lane_bits % 8 == 0 and lane_bits != 24:
            return address.load(ir.VectorType(ir.IntType(lane_bits), LANES)).convert(WORDS, False)
        words = address.load(WORDS)
        if not layout.whole_bytes:
            words = _funnel(words, (address + 4).load(WORDS), words.like(self.first_bit))
        places = [divmod(lane * lane_bits, 32) for lane in range(LANES)]
        low, shifts = words.shuffle(word for word, _ in places), [bit for _, bit in places]
        if max(shifts) + lane_bits <= 32:
            return low >> shifts
        high = words.shuffle(min(word + 1, LANES - 1) for word, _ in places)
        return _funnel(low, high, words.like(shifts))

    def _param(self, name: str, column: Value, per_lane: int) -> Value:
        width, run = self.matrix.layout.width, LANES * per_lane
        address = self.params[name] + (column // width * 4 if width else 0)
        if not width or width % run == 0:
            return column.of(FLOATS, address.load(FLOAT))
        starts = list(range(0, run, per_lane))
        if run % width == 0:
            return address.load(FLOATS).shuffle(start // width for start in starts)
        return address.load(FLOATS).permute((column.of(WORDS, starts) + column % width) // width)

    def _is_inside(self, column: Value, per_lane: int) -> Value:
        starts = column.of(WORDS, list(range(0, LANES * per_lane, per_lane)))
        return starts < self.matrix.columns - column


class KeptTile:
    """The decoded vectors of a tile, for several inputs to share. A run has one of each kind."""

    def __init__(self, matrix: Rows, run: int, kinds: Sequence[ir.Type]) -> None:
        self._matrix, self._run, self._kinds = matrix, run, kinds
        self._size = RUN * len(kinds)
        runs = matrix.columns.blocks_of(run)
        self._start = matrix.program.scratch(runs * (self._size * matrix.slots)).at()

    def fill(self, first: Value, decode: Callable[[Value | int, Value], Iterable[Value]]) -> None:
        """Keep what ``decode`` gives for each slot and run, in the tile from row ``first``."""
        matrix = self._matrix
        for column in matrix.program.range(0, matrix.columns, self._run):
            matrix.prefetch(first, column, self._run)
            for slot in matrix.program.range(0, matrix.slots, 2):
                for own in (slot, slot + 1):
                    for index, vector in enumerate(list(decode(own, column))):
                        self._address(own, column, index).store(vector)

    def read(self, slot: Value | int, column: Value) -> Iterator[Value]:
        for index, kind in enumerate(self._kinds):
            yield self._address(slot, column, index).load(kind)

    def _address(self, slot: Value | int, column: Value, index: int) -> Value:
        place = column // self._run * self._matrix.slots + slot
        return self._start + place * self._size + RUN * index


def step_order(layout: MatrixLayout, per_lane: int) -> list[int]:
    """Order a lane's codes so that those which share a lookup are adjacent. It spares registers."""
    if layout.ring:
        return rings.STEPS
    shares = layout.element is not None and is_looked_up_by_bytes(layout.element)
    return sorted(range(per_lane), key=lambda step: step * layout.bits % 8 if shares else step)


def _funnel(low: Value, high: Value, shift: Value) -> Value:
    """Return the low words of the 64-bit numbers ``high:low``, shifted right."""
    # LLVM 15 compiles its own funnel shift wrongly for some processors with AVX-512.
    return low >> shift | high << 1 << (shift ^ 31)
