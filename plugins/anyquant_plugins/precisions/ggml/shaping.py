"""Reshaping that chunked arrays can follow."""

from anyquant.extend import Array, Shape, flatten, namespace


def reshaped(x: Array, shape: Shape) -> Array:
    """By way of a vector: Dask only merges or splits axes."""
    return x if tuple(x.shape) == shape else namespace(x).reshape(flatten(x), shape)
