"""Cuts a tiling into pieces of bounded size, so that the reference's temporaries stay small."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, namespace
from anyquant.definition.tiling import Tiling

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Piece:
    """A contiguous run of values that, along each axis, covers whole blocks or lies within one."""

    start: int  # The position of the first value, in C order.
    box: Box  # The piece's slices of ``whole.view``.
    blocks: Box  # The piece's slices of ``whole.grid``.
    tiling: Tiling  # The tiling of the piece as a tensor of its own.
    whole: Tiling

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.tiling.view)

    def share(self, per_block: SupportsArrayAPI) -> Array:
        """Return this piece's slice of an array that has one number per block."""
        return namespace(per_block).reshape(per_block, self.whole.grid)[self.blocks]


def pieces_of(tiling: Tiling, most: int) -> Iterator[Piece]:
    """Yield pieces of at most ``most`` values, in C order."""
    view, tile = tiling.view, tiling.tile
    cut = next(axis for axis in range(3) if math.prod(view[axis + 1 :]) <= most)
    steps = (*[1] * cut, most // math.prod(view[cut + 1 :]), *view[cut + 1 :])
    start = 0
    for box in itertools.product(*map(_slices, view, tile, steps)):
        shape = tuple(part.stop - part.start for part in box)
        blocks = tuple(
            slice(part.start // size, -(-part.stop // size))
            for part, size in zip(box, tile, strict=True)
        )
        grid = tuple(part.stop - part.start for part in blocks)
        own = Tiling(shape, grid, shape, tuple(map(min, tile, shape)))
        yield (piece := Piece(start, box, blocks, own, tiling))
        start = piece.stop


def _slices(length: int, size: int, step: int) -> list[slice]:
    outer = max(step - step % size, size) if step < length else length
    return [
        slice(start, min(start + step, first + outer, length))
        for first in range(0, length, outer)
        for start in range(first, min(first + outer, length), step)
    ]
