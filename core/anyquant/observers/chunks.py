"""Measures each chunk of a Dask array where it lives, and merges the results in a tree."""

from functools import partial, reduce

from anyquant.common.arrays import Array, is_chunked, size_of
from anyquant.methods.blocks import Blocks
from anyquant.observers.calibrator import Calibrator, Statistics
from anyquant.observers.traced_state import settled
from anyquant.scheme import Scheme

_MERGED_AT_ONCE = 4


def statistics_of(x: Array, calibrator: Calibrator, scheme: Scheme, nonfinite: str) -> Statistics:
    """Return the statistics of ``x``, computed now so that no graph grows across batches."""
    measure = partial(_measure, calibrator, scheme, nonfinite)
    if x.ndim == 0 or not is_chunked(x):
        return measure(settled(x))
    from dask import delayed

    # Statistics are merged row by row, so each chunk must hold a part of every block.
    extents = scheme.block_shape(tuple(x.shape))
    whole = [axis for axis, extent in enumerate(extents) if extent is not None]
    x = x.rechunk(dict.fromkeys([*whole, *[x.ndim + scheme.run_axis] * scheme.has_runs], -1))
    chunks = zip(x.to_delayed().ravel(), x.blocks.ravel(), strict=True)
    parts = [delayed(measure)(chunk) for chunk, block in chunks if size_of(block)]
    while len(parts) > 1:
        starts = range(0, len(parts), _MERGED_AT_ONCE)
        parts = [delayed(reduce)(calibrator.join, parts[i : i + _MERGED_AT_ONCE]) for i in starts]
    statistics: Statistics = parts[0].compute()
    return statistics


def _measure(calibrator: Calibrator, scheme: Scheme, nonfinite: str, chunk: Array) -> Statistics:
    blocks = Blocks(chunk, scheme, nonfinite)
    statistics = calibrator.measure(blocks)
    blocks.check()
    return statistics
