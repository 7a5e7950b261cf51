"""Prepares float32 inputs inside a kernel: it rotates them, and orders them as the weights come."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anyquant import Transform
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES
from anyquant_backends.kernels.cpu.values import FLOAT, INDEX, Value, Variable


class Rotation(NamedTuple):
    """A transform as a table of the steps that its method ``butterflies`` gives."""

    arguments: tuple[int, int, int]  # The length of a run, and the table's start and end.
    memory: list[np.ndarray]  # This keeps the table and its factors alive.

    @classmethod
    def of(cls, transform: Transform | None, columns: int) -> "Rotation | None":
        if transform is None or not hasattr(transform, "butterflies"):
            return None
        steps = transform.butterflies(size := transform.size or columns)
        if size % (2 * LANES) or not transform.orthogonal:
            return None
        factors = [np.array(own, np.float32) for _, _, own in steps]
        pairs = zip(steps, factors, strict=True)
        table = np.array([(*step[:2], len(own), own.ctypes.data) for step, own in pairs], np.int64)
        return cls((size, table.ctypes.data, table.ctypes.data + table.nbytes), [table, *factors])


class FloatInputs:
    """Rows of float32, in blocks of ``vectors`` rows, and padded with zeros.

    It takes their address and their number from the program's arguments, and then those of a
    ``Rotation`` if it ``rotates``.
    """

    def __init__(
        self, program: Program, columns: Value, per_lane: int, vectors: int, rotates: bool = False
    ) -> None:
        self._program, self._columns = program, columns
        self._per_lane, self._vectors, self._run = per_lane, vectors, LANES * per_lane
        self._x, self.batch = islice(program.arguments, 2)
        self._rotation = list(islice(program.arguments, 3 * rotates))
        self.blocks, self._padded = (
            self.batch.blocks_of(vectors),
            columns.blocks_of(self._run) * self._run,
        )
        self._arranged = program.scratch(self._padded * (4 * vectors), self.blocks)
        self._row = program.scratch(self._padded * 4).at()

    def load(self, block: Value | int, column: Value, step: int, vector: int) -> Value:
        """Return the inputs for the code number ``step`` of each lane, in the run at ``column``."""
        start = self._arranged.at(block) + column * (4 * self._vectors)
        return (start + 4 * LANES * (step * self._vectors + vector)).load(FLOATS)

    def arrange(self) -> None:
        program, vectors, per_lane = self._program, self._vectors, self._per_lane
        size = self._columns * 4
        for line in program.range(0, self.blocks * vectors):
            for offset in range(0, self._run, LANES):
                (self._row + (self._padded - self._run + offset) * 4).store(line.of(FLOATS, 0.0))
            program.copy(self._row, self._x + line.minimum(self.batch - 1) * size, size)
            if self._rotation:
                self._rotate(*self._rotation)
            start = self._arranged.at(line // vectors) + line % vectors * (4 * LANES)
            for column in program.range(0, self._padded, self._run):
                run = (self._row + column * 4).load(ir.VectorType(FLOAT, self._run))
                for step in range(per_lane):
                    target = start + (column + LANES * step) * (4 * vectors)
                    target.store(run.shuffle(range(step, self._run, per_lane)))

    def _rotate(self, size: Value, table: Value, table_end: Value) -> None:
        program = self._program
        for run in program.range(0, self._columns, size):
            for entry in program.range(table, table_end, 32):
                start, least, length, factors = ((entry + 8 * at).load(INDEX) for at in range(4))
                window, end = self._row + (run + start) * 4, length * 4
                for offset in program.range(0, end, 4 * LANES):
                    values = (window + offset).load(FLOATS) * (factors + offset).load(FLOATS)
                    (window + offset).store((least == 1).select(_within_lanes(values), values))
                apart = Variable(least.maximum(LANES) * 4)
                with program.repeat(lambda: apart.value < end):  # noqa: B023
                    for pair in program.range(window, window + end, apart.value * 2):
                        for here in program.range(pair, pair + apart.value, 4 * LANES):
                            first, second = here.load(FLOATS), (here + apart.value).load(FLOATS)
                            here.store(first + second)
                            (here + apart.value).store(first - second)
                    apart.value *= 2


def _within_lanes(values: Value) -> Value:
    for distance in (2**level for level in range(LANES.bit_length() - 1)):
        signs = [-1.0 if lane & distance else 1.0 for lane in range(LANES)]
        values = values.multiply_add(
            signs, values.shuffle(lane ^ distance for lane in range(LANES))
        )
    return values
