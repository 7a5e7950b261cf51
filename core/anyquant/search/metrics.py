"""Turns each metric into a search for the largest products. A distance is negated."""

from anyquant.common.arrays import (
    FLOAT32_SMALLEST_NORMAL,
    Array,
    clamp,
    filled,
    flatten,
    namespace,
    widen,
)
from anyquant.dispatch.transforms import transformed
from anyquant.ops.products import take_rows
from anyquant.search.scan import PANEL, Found, Terms, best, largest_products, squared_distances
from anyquant.search.vectors import Vectors, padded
from anyquant.tensor import QuantizedTensor

METRICS = "dot", "cosine", "euclidean"


def nearest(
    x: Array,
    among: Vectors,
    allowed: Array | None,
    wider: Vectors | None,
    k: int,
    *,
    metric: str,
    candidates: int,
) -> Found:
    """Return the ``k`` best rows. If ``wider`` is given, it rescores the best ``candidates``."""
    xp = namespace(x)
    if metric == "cosine":
        x = x / clamp(xp.max(xp.abs(x), axis=1, keepdims=True), low=FLOAT32_SMALLEST_NORMAL)
        x = x * _inverse_root(xp.sum(x * x, axis=1, keepdims=True))
    if wider is None:
        return _scanned(x, among, allowed, k, metric)
    rows = _scanned(x, among, allowed, min(candidates, among.matrix.shape[0]), metric).rows
    step, rows = PANEL // (rows.shape[1] * x.shape[1]) + 1, xp.sort(rows, axis=1)
    spans = (slice(at, min(at + step, x.shape[0])) for at in range(0, x.shape[0], step))
    scores = xp.concat([_rescored(x[span, :], wider, rows[span, :], metric) for span in spans])
    return best([Found(scores, rows)], k)


def _scanned(x: Array, among: Vectors, allowed: Array | None, k: int, metric: str) -> Found:
    xp, matrix, (x, centre) = namespace(x), among.matrix, _with_centre(x, among)
    x = x - centre if metric == "euclidean" else x
    shifts = xp.sum(x * (x * -0.5 if metric == "euclidean" else centre), axis=1)
    if isinstance(matrix, QuantizedTensor) and matrix.scheme.has_runs:
        scheme = matrix.scheme
        if scheme.run_axis != -1 or (scheme.transform and not scheme.transform.orthogonal):
            matrix = matrix.dequantize("float32")
        else:  # A rotation keeps products and lengths, so the rows need not be rotated back.
            x, centre, matrix = transformed(x, scheme), transformed(centre, scheme), matrix._plain()
    factors = offsets = None
    if metric == "cosine":
        factors = _inverse_root(squared_distances(-centre[0, :], matrix))
    elif metric == "euclidean":
        offsets = squared_distances(centre[0, :] * 0, matrix) * -0.5
    scores, rows = largest_products(x, matrix, k, Terms(shifts, factors, offsets, allowed))
    return Found(-xp.sqrt(clamp(scores * -2, low=0)) if metric == "euclidean" else scores, rows)


def _rescored(x: Array, wider: Vectors, rows: Array, metric: str) -> Array:
    xp, matrix, (x, centre) = namespace(x), wider.matrix, _with_centre(x, wider)
    indices = flatten(clamp(rows, low=0))
    if isinstance(matrix, QuantizedTensor):
        values = take_rows(matrix, indices, xp.float32)
    else:
        values = widen(xp.take(matrix, indices, axis=0))
    values = xp.reshape(values + centre, (*rows.shape, -1))
    if metric == "euclidean":
        return -xp.sqrt(xp.sum((values - x[:, None, :]) ** 2, axis=2))
    scores = xp.sum(values * x[:, None, :], axis=2)
    return scores * _inverse_root(xp.sum(values**2, axis=2)) if metric == "cosine" else scores


def _with_centre(x: Array, vectors: Vectors) -> tuple[Array, Array]:
    """Return the queries, and the centre as one row, both as wide as the stored vectors."""
    width, centre = vectors.matrix.shape[1], vectors.centre
    centre = filled((1, width), 0, x) if centre is None else padded(centre[None, :], width)
    return padded(x, width), centre


def _inverse_root(squares: Array) -> Array:
    return 1 / namespace(squares).sqrt(clamp(squares, low=FLOAT32_SMALLEST_NORMAL))
