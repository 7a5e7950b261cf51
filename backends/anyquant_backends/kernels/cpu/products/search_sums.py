"""The ways in which a search sums the products of a row and a query.

Each has two sides. Its ``queries`` runs in NumPy, and the rest writes a kernel's instructions.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from anyquant import Int
from anyquant_backends.kernels.cpu.products import rings, shorts
from anyquant_backends.kernels.cpu.products.byte_levels import ZERO, ByteLevels, byte_levels
from anyquant_backends.kernels.cpu.products.integer_kernels import add_byte_products
from anyquant_backends.kernels.cpu.products.levels import level_table
from anyquant_backends.kernels.cpu.products.registers import (
    BYTES,
    FLOATS,
    LANES,
    RUN,
    SHORTS,
    WORDS,
)
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout, Row, step_order
from anyquant_backends.kernels.cpu.values import Value

_WIDEST_IN_SHORTS = 8192  # Beyond this, a query keeps too few bits to rule rows out.


class Queries(NamedTuple):
    """Queries as a kernel reads them. Each array has a row or a number for each query."""

    vectors: np.ndarray  # These match the vectors of ``decode``.
    step: np.ndarray  # The value that 1 in a sum stands for.
    slack: np.ndarray  # The most by which that value may differ from the true product.
    base: np.ndarray | float = 0.0  # What a sum of 0 stands for.


def in_lanes(x: np.ndarray, per_lane: int, order: Iterable[int]) -> np.ndarray:
    """Pad rows with zeros, and give them the shape (rows, runs, steps, lanes)."""
    padded = np.zeros((len(x), x.shape[1] + -x.shape[1] % (LANES * per_lane)), x.dtype)
    padded[:, : x.shape[1]] = x
    steps = [step for step in order if step < per_lane]
    return np.ascontiguousarray(padded.reshape(len(x), -1, LANES, per_lane).mT[:, :, steps])


@dataclass(frozen=True)
class FloatSums:
    """Products in float32, for any format."""

    layout: MatrixLayout
    per_lane: int
    is_exact, sums = True, FLOATS

    @property
    def run(self) -> int:
        """How many columns ``decode`` gives at a time."""
        return self.layout.run(self.per_lane)

    @property
    def kinds(self) -> list[ir.Type]:
        """The types of the vectors that they come in."""
        return [FLOATS] * (self.run // LANES)

    def queries(self, x: np.ndarray) -> Queries:
        vectors = in_lanes(x, self.per_lane, step_order(self.layout, self.per_lane))
        return Queries(vectors, np.ones(len(x)), np.zeros(len(x)))

    def decode(self, row: Row, column: Value) -> Iterator[Value]:
        return row.values(column, self.per_lane)

    def add(self, sums: Value, weights: Value, given: Value) -> Value:
        return weights.multiply_add(given, sums)

    def totals(self, sums: list[Value], columns: Value) -> Value:
        """Return a vector that has the total of ``sums[i]`` in lane i."""
        while len(sums) > 1:
            half, span = len(sums) // 2, len(sums)
            low = [
                lane - lane % span + lane % half + lane // half % 2 * LANES for lane in range(LANES)
            ]
            pairs = zip(sums[:half], sums[half:], strict=True)
            sums = [a.shuffle(low, b) + a.shuffle((at + half for at in low), b) for a, b in pairs]
        return sums[0]


class ShortSums(FloatSums):
    """Products of 16-bit integers. A query is rounded for them, so they only rule rows out."""

    is_exact, sums = False, WORDS

    @property
    def run(self) -> int:
        return self.layout.run(4)

    @property
    def kinds(self) -> list[ir.Type]:
        return [SHORTS] * (2 * self.run // RUN)

    @property
    def unit(self) -> float:
        """The level that the integer 1 stands for."""
        if level := _sign_level(self.layout):
            return -level / 2**14
        return rings.unit_of(ring) if (ring := self.layout.ring) else 2.0 ** (self.layout.bits - 16)

    def queries(self, x: np.ndarray) -> Queries:
        floats = in_lanes(x, 4, rings.STEPS)
        sizes = np.abs(floats, dtype=np.float64)
        # A level is at most 2**15, so a lane's queries may add up to less than 2**16.
        reach = np.maximum(sizes.sum((1, 2)).max(1) / 63000, sizes.max((1, 2, 3)) / 32000)
        step = np.maximum(reach, 1e-300)[:, None, None, None]
        rounded = np.rint(floats / step)
        errors = np.abs(floats - rounded * step) + sizes * 2.0**-18
        pairs = rounded.astype(np.int16).reshape(len(x), -1, 2, LANES).mT
        slack = errors.sum((1, 2, 3)) * 2**15 * abs(self.unit)
        return Queries(np.ascontiguousarray(pairs), step.reshape(-1) * self.unit, slack)

    def decode(self, row: Row, column: Value) -> Iterator[Value]:
        bits, ring = self.layout.bits, self.layout.ring
        if isinstance(ring, rings.ComputedRing):
            return rings.integer_levels(ring, row.address(column))
        pairs = shorts.in_pairs(row.fields(column, 4), bits, bits)
        return ((codes << 16 - bits) + (2**14 if bits == 1 else 0) for codes in pairs)

    def add(self, sums: Value, weights: Value, given: Value) -> Value:
        return shorts.add_products(sums, weights, given)

    def totals(self, sums: list[Value], columns: Value) -> Value:
        return super().totals([lanes.convert(FLOATS) for lanes in sums], columns)


class ByteSums(FloatSums):
    """Products of bytes. They are faster than shorts, but leave more rows in doubt."""

    is_exact, sums, run, kinds = False, WORDS, RUN, [BYTES]

    @property
    def levels(self) -> ByteLevels:
        levels = byte_levels(self.layout)
        assert levels is not None
        return levels

    def queries(self, x: np.ndarray) -> Queries:
        floats, levels = in_lanes(x, 4, range(4)).mT.reshape(len(x), -1), self.levels
        sizes = np.abs(floats, dtype=np.float64)
        step = np.maximum(sizes.max(1, keepdims=True) / 127, 1e-300)
        rounded = np.rint(floats / step)
        errors = np.abs(floats - rounded * step) + sizes * 2.0**-16
        slack = errors.sum(1) * 127 * levels.unit + sizes.sum(1) * levels.error
        step = step[:, 0] * levels.unit
        return Queries(rounded.astype(np.int8), step, slack, rounded.sum(1) * -ZERO * step)

    def decode(self, row: Row, column: Value) -> Iterator[Value]:
        yield self.levels.at(row.address(column), self.layout.bits)

    def add(self, sums: Value, weights: Value, given: Value) -> Value:
        return add_byte_products(sums, weights.view(WORDS), given.view(WORDS))

    def totals(self, sums: list[Value], columns: Value) -> Value:
        return super().totals(sums, columns).convert(FLOATS)


class BitSums(FloatSums):
    """Population counts, for rows of signs and queries whose values have one magnitude."""

    sums, run, kinds = WORDS, 8 * RUN, [WORDS]

    def queries(self, x: np.ndarray) -> Queries:
        signs = np.pad(x > 0, ((0, 0), (0, -x.shape[1] % self.run)))
        vectors = np.packbits(signs, axis=1, bitorder="little")
        step = np.abs(x[:, 0]) * _sign_level(self.layout)
        return Queries(vectors, step, np.zeros(len(x)))

    def decode(self, row: Row, column: Value) -> Iterator[Value]:
        left = ((row.matrix.columns - column) // 8).minimum(RUN)
        is_inside = column.of(BYTES, list(range(RUN))) < left
        yield is_inside.select(row.address(column).load(BYTES), 0).view(WORDS)

    def add(self, sums: Value, weights: Value, given: Value) -> Value:
        return sums + (weights ^ given).intrinsic(f"ctpop.{weights.suffix}", WORDS)

    def totals(self, sums: list[Value], columns: Value) -> Value:
        return (super().totals(sums, columns) * -2 + columns).convert(FLOATS)


def fastest_sums(layout: MatrixLayout, x: np.ndarray) -> type[FloatSums]:
    element = layout.element
    if layout.parts or layout.zero_point or x.shape[1] > _WIDEST_IN_SHORTS:
        return FloatSums
    are_signs = _sign_level(layout) and layout.whole_bytes
    # Signs that were rotated back and forth have lost their last bits.
    if are_signs and np.allclose(np.abs(x), np.abs(x[:, :1]), 2e-6, 0):
        return BitSums
    if levels := byte_levels(layout):
        # This is about the slack, in deviations of the scores. One query gains more from bytes.
        doubt = (levels.error / levels.unit + 1) * x.shape[1] ** 0.5 / 64
        if doubt < (3 if len(x) == 1 else 1.5):
            return ByteSums
    is_small = _sign_level(layout) or (type(element) is Int and element.signed and layout.bits <= 8)
    return ShortSums if is_small or isinstance(layout.ring, rings.ComputedRing) else FloatSums


def _sign_level(layout: MatrixLayout) -> float:
    """Return the level of the code 1, if the only other level is its negative. Otherwise 0."""
    if layout.bits != 1 or layout.ring or layout.element is None:
        return 0.0
    low, high = level_table(layout.element).tolist()
    return float(high) if low == -high else 0.0
