"""The reference search of a table for the words nearest to some runs.

``x`` and ``weights`` have a run in each column. Every word is tried. Sums go from first to last,
as the kernels' do, so that ties break the same way.
"""

from collections.abc import Iterator

from anyquant.common.arrays import is_lazy
from anyquant.extend import Array, namespace

_PAIRS = 2**18  # So many pairs of a run and a word are scored at once.


def least_errors(x: Array, weights: Array, table: Array, multipliers: tuple[float, ...]) -> Array:
    """Return each run's least squared error under each multiplier, less the error of zeros."""
    xp = namespace(x)
    pieces = [
        xp.stack([xp.min(own * squares - products, axis=1) * own for own in multipliers])
        for squares, products in _terms(x, weights, table)
    ]
    return xp.concat(pieces, axis=1)


def nearest_words(x: Array, weights: Array, table: Array) -> Array:
    """Return the number of each run's nearest word, as int32."""
    xp, terms = namespace(x), _terms(x, weights, table)
    numbers = [xp.argmin(squares - products, axis=1) for squares, products in terms]
    return xp.astype(xp.concat(numbers), xp.int32)


def _terms(x: Array, weights: Array, table: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the two terms of the error that depend on the word, for some runs at a time."""
    (length, count), doubled = x.shape, 2 * weights * x
    step = count if is_lazy(x) else _PAIRS // table.shape[0]
    for start in range(0, count, step):
        runs = slice(start, min(start + step, count))
        squares: Array = 0.0
        products: Array = 0.0
        for at in range(length):
            entries = table[:, at]
            squares = squares + weights[at, runs, None] * (entries * entries)
            products = products + doubled[at, runs, None] * entries
        yield squares, products
