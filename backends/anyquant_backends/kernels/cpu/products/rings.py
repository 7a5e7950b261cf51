"""Decodes the codecs whose block is a ring of bits, in which each value's state is a window."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from llvmlite import ir

from anyquant import Codec, Format
from anyquant.common.arrays import FLOAT32_SMALLEST_NORMAL
from anyquant.formats.codec import Coded
from anyquant_backends.kernels.cpu.products import shorts
from anyquant_backends.kernels.cpu.products.levels import from_memory
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import LANES, RUN, WORDS
from anyquant_backends.kernels.cpu.values import BYTE, Value

BLOCK = 64
# A lane holds four states. This is the order of a block's vectors, as a lane's codes are counted.
STEPS = [4 * run + step for run in range(BLOCK // RUN) for step in (0, 2, 1, 3)]


@runtime_checkable
class Ring(Codec, Protocol):
    """A codec whose value ``i`` is the level of the ``state_bits`` bits from bit ``i * bits``."""

    bits: int
    state_bits: int
    state_levels: Sequence[float]


@runtime_checkable
class ComputedRing(Ring, Protocol):
    """A ring whose levels are multiples of ``unit``, which the module ``shorts`` can compute.

    States whose products with the odd ``multiplier`` have the same top bits have similar levels.
    """

    unit: float
    multiplier: int

    def integer_level(self, state: Any, shorts: Any) -> Any: ...


def ring_of(element: Format | None) -> Ring | None:
    codec = element.codec if isinstance(element, Coded) else None
    return codec if isinstance(codec, Ring) and codec.size == BLOCK else None


def unit_of(ring: Ring) -> float:
    return ring.unit if isinstance(ring, ComputedRing) else 1.0


def without_smallest(scale: Value) -> Value:
    """Replace the smallest scale by 0, since it stands for a block of zeros."""
    is_zero = (scale <= FLOAT32_SMALLEST_NORMAL) & (scale >= -FLOAT32_SMALLEST_NORMAL)
    return is_zero.select(scale.like(0.0), scale)


def integer_levels(ring: ComputedRing, block: Value) -> Iterator[Value]:
    """Yield the levels of the block at an address, in units, as ``shorts.in_pairs`` orders them."""
    for fields in _fields(ring, block):
        for states in shorts.in_pairs(fields, ring.bits, ring.state_bits):
            yield ring.integer_level(states, shorts)


def float_levels(program: Program, ring: Ring, block: Value) -> Iterator[Value]:
    """Yield the levels of the block at an address, in units, in the order of ``STEPS``."""
    if isinstance(ring, ComputedRing):
        for pairs in integer_levels(ring, block):
            yield from shorts.as_floats(pairs)
        return
    table = np.array(ring.state_levels)
    for fields in _fields(ring, block):
        for step in STEPS[:4]:
            yield from_memory(program, table, fields >> step * ring.bits & len(table) - 1)


def in_order(vectors: Sequence[Value]) -> Iterator[Value]:
    """Turn the vectors of ``float_levels`` into vectors of adjacent values."""
    for run in range(0, len(vectors), 4):
        a, c, b, d = vectors[run : run + 4]
        first, second = a.shuffle(range(2 * LANES), b), c.shuffle(range(2 * LANES), d)
        for start in range(0, RUN, LANES):
            yield first.shuffle(
                (at % 4 * LANES + at // 4 for at in range(start, start + LANES)), second
            )


def _fields(ring: Ring, block: Value) -> Iterator[Value]:
    content = block.load(ir.VectorType(BYTE, 1 << (ring.nbytes - 1).bit_length()))
    for first in range(0, BLOCK, RUN):
        places = [divmod(value * ring.bits, 8) for value in range(first, first + RUN, 4)]
        lanes = ((byte + later) % ring.nbytes for byte, _ in places for later in range(4))
        yield content.shuffle(lanes).view(WORDS) >> [bit for _, bit in places]
