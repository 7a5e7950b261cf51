"""A reshape that also works on Dask arrays."""

from anyquant.common.arrays import flatten
from anyquant.extend import Array, Shape, namespace


def reshaped(x: Array, shape: Shape) -> Array:
    """Reshape by flattening first, because Dask can only merge or split axes."""
    return x if tuple(x.shape) == shape else namespace(x).reshape(flatten(x), shape)
