"""Lazy arrays a chunk at a time, since statistics cannot wait in a growing graph."""

from collections.abc import Iterator

from anyquant.arrays import Array, is_chunked, size_of
from anyquant.dispatch.selection import computed
from anyquant.scheme import Scheme


def chunks_of(x: Array, scheme: Scheme) -> Iterator[Array]:
    """Computed parts of ``x`` that each have a share of every block of ``scheme``."""
    if x.ndim == 0 or not is_chunked(x):
        yield computed(x)
        return
    extents = scheme.block_shape(tuple(x.shape))
    whole = {axis: -1 for axis, extent in enumerate(extents) if extent is not None}
    for chunk in x.rechunk(whole).blocks.ravel():
        if size_of(chunk):
            yield computed(chunk)
