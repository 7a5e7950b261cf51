"""The reference search of a table for the words nearest to some runs.

``x`` and ``weights`` have a run in each column. Every word is tried, but a table has few distinct
half words, so each half's error is computed once. Sums have the kernels' order, so that ties break
the same way.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyquant.common.arrays import floats, is_lazy, is_on_device
from anyquant.extend import Array, device_of, namespace
from anyquant_plugins.ggml.iq.types import tables_of

# So many pairs of a run and a word are scored at once: what fits a cache, or keeps a GPU busy.
_PAIRS, _PAIRS_ON_DEVICE = 2**18, 2**26


class Words(NamedTuple):
    """A table, as its distinct ``halves`` and the numbers of each word's two."""

    halves: NDArray[np.float32]
    heads: NDArray[np.uint32]
    tails: NDArray[np.uint32]
    # The tails that follow head ``h`` are ``followers[starts[h] : starts[h + 1]]``.
    followers: NDArray[np.uint32]
    starts: NDArray[np.uint32]


@cache
def words_of(name: str) -> list[Words]:
    found = []
    for table in tables_of(name):
        halves, numbers = np.unique(table.reshape(2 * len(table), -1), axis=0, return_inverse=True)
        heads, tails = numbers.reshape(-1, 2).T
        starts = np.searchsorted(np.sort(heads), range(len(halves) + 1))
        parts = heads, tails, tails[np.argsort(heads)], starts
        found.append(Words(halves, *(part.astype(np.uint32) for part in parts)))
    return found


def least_errors(x: Array, weights: Array, words: Words, multipliers: tuple[float, ...]) -> Array:
    """Return each run's least squared error under each multiplier, less the error of zeros."""
    xp = namespace(x)
    pieces = [
        xp.stack([xp.min(_errors(terms, own), axis=0) * own for own in multipliers])
        for terms in _terms(x, weights, words)
    ]
    return xp.concat(pieces, axis=1)


def nearest_words(x: Array, weights: Array, words: Words) -> Array:
    """Return the number of each run's nearest word, as int32."""
    xp = namespace(x)
    numbers = [xp.argmin(_errors(terms, 1.0), axis=0) for terms in _terms(x, weights, words)]
    return xp.astype(xp.concat(numbers), xp.int32)


def _errors(terms: list[tuple[Array, Array, Array]], multiplier: float) -> Array:
    xp = namespace(terms[0][0])
    head, tail = (
        xp.take(multiplier * squares - products, numbers, axis=0)
        for squares, products, numbers in terms
    )
    return head + tail


def _terms(x: Array, weights: Array, words: Words) -> Iterator[list[tuple[Array, Array, Array]]]:
    """Yield each half's two terms that depend on the word, and its numbers, for some runs."""
    xp, count, doubled = namespace(x), x.shape[1], 2 * weights * x
    halves, length = floats(words.halves, x), words.halves.shape[1]
    sides = [xp.asarray(own.astype(np.int32), device=device_of(x)) for own in words[1:3]]
    pairs = _PAIRS_ON_DEVICE if is_on_device(x) else _PAIRS
    step = count if is_lazy(x) else pairs // len(words.heads)
    for start in range(0, count, step):
        runs, terms = slice(start, min(start + step, count)), []
        for side, numbers in enumerate(sides):
            squares: Array = 0.0
            products: Array = 0.0
            for at in range(length):
                entries = halves[:, at, None]
                squares = squares + weights[side * length + at, runs] * (entries * entries)
                products = products + doubled[side * length + at, runs] * entries
            terms.append((squares, products, numbers))
        yield terms
