"""A tiling cut into boxes of bounded size, so that the definition's temporaries stay small."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anyquant.common.arrays import Array, namespace
from anyquant.definition.tiling import Tiling

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Piece:
    """Adjacent values that, along each axis, cover whole blocks or lie within one."""

    start: int  # the first value's position in C order
    box: Box  # of the view
    blocks: Box  # of the grid
    tiling: Tiling  # of the piece alone
    whole: Tiling

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.tiling.view)

    def share(self, per_block: Array) -> Array:
        """This piece's part of an array with one number per block."""
        return namespace(per_block).reshape(per_block, self.whole.grid)[self.blocks]


def pieces_of(tiling: Tiling, most: int) -> Iterator[Piece]:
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
