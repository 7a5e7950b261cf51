"""Searches a Dask array where its chunks are, so that only their best rows travel."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

from anyquant.common.arrays import Array, count_dtype, is_chunked, namespace, replace
from anyquant.dispatch.nested import each_leaf
from anyquant.ops.operands import Operand
from anyquant.search.scan import Found, best
from anyquant.search.vectors import Vectors
from anyquant.tensor import QuantizedTensor

Search = Callable[[Array, Vectors, Array | None, Vectors | None, int], Found]


def by_chunks(
    search: Search, x: Array, among: Vectors, allowed: Array | None, wider: Vectors | None, k: int
) -> Found:
    like = among.array

    def part(start: int, stop: int) -> Found:
        def cut(own: Vectors | None) -> Vectors | None:
            return own and Vectors(own.matrix[start:stop], own.centre)

        mask, count = None if allowed is None else allowed[start:stop], min(k, stop - start)
        found = _lazily(search, (x, cut(among), mask, cut(wider), count), x.shape[0], count, like)
        return Found(found.scores, replace(found.rows + start, found.rows < 0, -1))

    parts = tuple(part(*span) for span in pairwise(_edges(among.matrix)))
    return _lazily(best, (parts, k), x.shape[0], k, like)


def _edges(matrix: Operand) -> list[int]:
    """Return the first row of each chunk, and the end. No block of scales is split."""
    if not isinstance(matrix, QuantizedTensor):
        return sorted({0, *accumulate(matrix.chunks[0])})
    rows, height = matrix.shape[0], matrix.scheme.block_shape(matrix.shape)[0] or 1
    ends = (end * rows // matrix.data.shape[0] for end in accumulate(matrix.data.chunks[0]))
    return sorted({0, rows, *(end - end % height for end in ends)})


def _lazily(call: Callable[..., Found], arguments: Any, count: int, k: int, like: Array) -> Found:
    """Make one task that calls a function on the computed arrays in a tree of arguments."""
    arrays: list[Array] = []

    def taken(leaf: Any) -> Any:
        if not is_chunked(leaf):
            return leaf
        arrays.append(leaf.rechunk(-1))
        return ...  # The task puts the computed array in place of this mark.

    xp, meta = namespace(like), like._meta.reshape(0, 0)
    task = partial(_on_blocks, call, each_leaf(arguments, taken))
    # The axes have no common lengths, so each array gets labels of its own.
    labelled = [
        item
        for at, own in enumerate(arrays)
        for item in (own, [f"{at}.{n}" for n in range(own.ndim)])
    ]
    axes = {"query": count, "place": k}
    both = xp.blockwise(task, list(axes), *labelled, new_axes=axes, concatenate=True, meta=meta)
    dtypes = xp.float32, count_dtype(like)
    return Found(*(both.map_blocks(itemgetter(n), meta=meta.astype(dtypes[n])) for n in (0, 1)))


def _on_blocks(call: Callable[..., Found], arguments: Any, *blocks: Array) -> Found:
    waiting = iter(blocks)
    return call(*each_leaf(arguments, lambda leaf: next(waiting) if leaf is ... else leaf))
