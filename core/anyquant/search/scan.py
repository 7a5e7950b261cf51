"""Finds the best rows of a matrix on the Array API, a panel at a time, or by a kernel."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from anyquant.common.arrays import (
    FLOAT32_MAX,
    Array,
    clamp,
    count_dtype,
    device_of,
    filled,
    namespace,
    pick,
    replace,
    widen,
)
from anyquant.dispatch.lookup import accelerated
from anyquant.ops.operands import Operand
from anyquant.ops.products import panels_of
from anyquant.storage.layout import arrays_of
from anyquant.tensor import QuantizedTensor

PANEL = 2**21  # No array of values or scores is much larger than this.
_LEAST_COMPILED = 2**16  # Fewer values than this do not repay the wait for a kernel.


class Found(NamedTuple):
    """The scores and the rows for each query. A row of -1 marks an empty place."""

    scores: Array
    rows: Array


class Terms(NamedTuple):
    """A score is ``(product + shift) * factor + offset``. A factor is not negative."""

    shifts: Array  # There is a shift for each query. The other terms have a value for each row.
    factors: Array | None
    offsets: Array | None
    allowed: Array | None


def largest_products(x: Array, matrix: Operand, k: int, terms: Terms) -> Found:
    """Return the ``k`` best scores of each row of ``x``, for a matrix without a transform."""
    if (result := _by_kernel("largest_products", x, matrix, k, terms)) is not None:
        return Found(*result)
    xp = namespace(x)
    found: list[Found] = []
    for span, panel in _panels(matrix, max(PANEL // max(x.shape), k)):
        scores = x @ panel.T + terms.shifts[:, None]
        scores = scores if terms.factors is None else scores * terms.factors[span]
        scores = scores if terms.offsets is None else scores + terms.offsets[span]
        rows = xp.arange(span.start, span.stop, dtype=count_dtype(x), device=device_of(x))
        rows = rows if terms.allowed is None else replace(rows, ~terms.allowed[span], -1)
        found = [best([*found, Found(scores, xp.broadcast_to(rows, scores.shape))], k)]
    return found[0]


def squared_distances(point: Array, matrix: Operand) -> Array:
    """Return the squared distance of each row from a vector."""
    if (result := _by_kernel("squared_distances", point, matrix)) is not None:
        return result
    xp, panels = namespace(point), _panels(matrix, PANEL // point.shape[0] + 1)
    return xp.concat([xp.sum((panel - point) ** 2, axis=1) for _, panel in panels])


def best(parts: Sequence[Found], k: int) -> Found:
    """Return the ``k`` best of the parts, in order. NaN comes first, and ties keep their order."""
    xp = namespace(parts[0].scores)
    scores, rows = (xp.concat(arrays, axis=1) for arrays in zip(*parts, strict=True))
    keys = replace(clamp(scores, -FLOAT32_MAX, FLOAT32_MAX), xp.isnan(scores), math.inf)
    places = _places_of_largest(replace(keys, rows < 0, -math.inf), k)
    scores, rows = pick(scores, places), pick(rows, places)
    return Found(replace(scores, rows < 0, -math.inf), rows)


def _places_of_largest(keys: Array, k: int) -> Array:
    """Return the places of the ``k`` largest keys in each row, largest first.

    The Array API has no partial sort, so only the ``k`` groups with the largest peaks are sorted.
    """
    xp, (count, length) = namespace(keys), keys.shape
    if (size := math.isqrt(length // k)) < 4:
        return xp.argsort(-keys, axis=1, stable=True)[:, : min(k, length)]
    keys = xp.concat([keys, filled((count, -length % size), -math.inf, keys)], axis=1)
    peaks = xp.max(xp.reshape(keys, (count, -1, size)), axis=2)
    groups = xp.sort(_places_of_largest(peaks, k), axis=1)
    within = xp.arange(size, dtype=groups.dtype, device=device_of(keys))
    places = xp.reshape(groups[:, :, None] * size + within, (count, -1))
    return pick(places, _places_of_largest(pick(keys, places), k))


def _by_kernel(operation: str, x: Array, matrix: Operand, *more: Any) -> Any:
    if not isinstance(matrix, QuantizedTensor) or matrix.size < _LEAST_COMPILED:
        return None
    stored = tuple(array for _, array in arrays_of("", matrix))
    return accelerated(operation, x, stored, matrix.shape, matrix.scheme, *more)


def _panels(matrix: Operand, height: int) -> Iterator[tuple[slice, Array]]:
    rows, columns = matrix.shape
    if isinstance(matrix, QuantizedTensor):
        return panels_of(matrix, namespace(matrix.data).float32, height * columns)
    spans = (slice(start, min(start + height, rows)) for start in range(0, rows, height))
    return ((span, widen(matrix[span, :])) for span in spans)
