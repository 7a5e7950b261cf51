"""Describes the blocks of any scheme and shape as tiles of a three-dimensional view."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, Shape, filled, namespace, replace
from anyquant.scheme import Scheme


@dataclass(frozen=True)
class Tiling:
    """How a tensor divides into blocks.

    Attributes:
        shape: the tensor's shape.
        scale_shape: the shape of its scales.
        view: the three-dimensional shape that the tensor is reshaped to.
        tile: the size of a block along each axis of the view. The last block may be shorter.
    """

    shape: Shape
    scale_shape: Shape
    view: Shape
    tile: Shape

    @staticmethod
    def of(scheme: Scheme, shape: Shape) -> "Tiling":
        """Return the tiling of a non-empty tensor of ``shape`` under a scheme."""
        return tiling_of(scheme, tuple(shape))

    @property
    def grid(self) -> Shape:
        """The number of blocks along each axis of the view, in the same order as the scales."""
        return tuple(-(-length // size) for length, size in zip(self.view, self.tile, strict=True))

    @cached_property
    def count(self) -> int:
        """The number of blocks."""
        return math.prod(self.scale_shape)

    @property
    def block_size(self) -> int:
        """The number of values in a full block."""
        return math.prod(self.tile)

    def rows(self, x: SupportsArrayAPI) -> Array:
        """Rearrange a float32 tensor to one block per row, and pad short blocks with NaN."""
        xp = namespace(x)
        x = xp.reshape(x, self.view)
        for axis, size in enumerate(self.tile):
            if missing := -self.view[axis] % size:
                shape = (*x.shape[:axis], missing, *x.shape[axis + 1 :])
                x = xp.concat([x, filled(shape, math.nan, x)], axis=axis)
        split = tuple(n for pair in zip(self.grid, self.tile, strict=True) for n in pair)
        x = xp.permute_dims(xp.reshape(x, split), (0, 2, 4, 1, 3, 5))
        return xp.reshape(x, (self.count, self.block_size))

    def spread(self, per_block: SupportsArrayAPI) -> Array:
        """Expand one number per block to an array that broadcasts against the view."""
        xp = namespace(per_block)
        values = xp.reshape(per_block, self.grid)
        for axis, (length, size) in enumerate(zip(self.view, self.tile, strict=True)):
            if 1 < size < length:
                before, after = tuple(values.shape[:axis]), tuple(values.shape[axis + 1 :])
                values = xp.expand_dims(values, axis=axis + 1)
                values = xp.broadcast_to(values, (*before, self.grid[axis], size, *after))
                values = xp.reshape(values, (*before, self.grid[axis] * size, *after))
                values = values[(*[slice(None)] * axis, slice(length), ...)]
        return values

    def per_value(self, per_block: SupportsArrayAPI) -> Array:
        """Expand one number per block, such as the scales, to the tensor's shape."""
        xp = namespace(per_block)
        return xp.reshape(xp.broadcast_to(self.spread(per_block), self.view), self.shape)

    def sums(self, x: SupportsArrayAPI) -> Array:
        """Add up each block of a float32 tensor without NaN. The result has the scales' shape."""
        xp, rows = namespace(x), self.rows(x)
        if self.count * self.block_size > math.prod(self.shape):
            rows = replace(rows, xp.isnan(rows), 0.0)
        return xp.reshape(xp.sum(rows, axis=1), self.scale_shape)


@lru_cache(maxsize=1024)
def tiling_of(scheme: Scheme, shape: Shape) -> Tiling:
    """Return the tiling of a non-empty tensor of ``shape`` under a scheme."""
    extents = scheme.block_shape(shape)
    view: Shape
    if scheme.per_tensor:
        view = tile = (1, 1, math.prod(shape))
    elif scheme.axis is not None:
        axis = scheme.axis % len(shape)
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        if after == 1:
            view, tile = (1, before, shape[axis]), (1, before, 1)
        else:
            view, tile = (before, shape[axis], after), (before, 1, after)
    else:
        rows, columns = (1, 1, *shape)[-2:]
        height, width = (1, 1, *extents)[-2:]
        view = (math.prod(shape[:-2]), rows, columns)
        tile = (1, min(height or rows, rows), min(width or columns, columns))
    return Tiling(shape, scheme.scale_shape(shape), view, tile)
