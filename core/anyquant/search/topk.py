"""``topk``, and the checks of its arguments."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    Array,
    count_dtype,
    device_of,
    dtype_name,
    filled,
    float_dtype_name,
    is_chunked,
    is_lazy,
    namespace,
    widen,
)
from anyquant.common.options import check_choice, check_count, is_integer
from anyquant.dispatch.lookup import beside, place, use_backend, working_on
from anyquant.errors import DTypeError, NonFiniteError, OptionError, ShapeError
from anyquant.ops.operands import are_together
from anyquant.search.chunks import Search, by_chunks
from anyquant.search.metrics import METRICS, nearest
from anyquant.search.vectors import Vectors
from anyquant.tensor import QuantizedTensor

Searched = QuantizedTensor | SupportsArrayAPI | Mapping[str, Any]


def topk(
    queries: SupportsArrayAPI | QuantizedTensor,
    q: Searched,
    k: int,
    *,
    metric: str = "dot",
    allowed: SupportsArrayAPI | None = None,
    rescore: Searched | None = None,
    candidates: int | None = None,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Find the best rows of a quantized matrix for each query, without holding all the scores.

    Every row is compared, in float32. Ties go to the lower index, and a NaN score comes first.

    Args:
        queries: floats of shape (..., width), or a quantized tensor of them. They are moved to
            the library and device of ``q``.
        q: a matrix of vectors as rows, quantized or not, or a result of ``quantize_vectors``.
        k: how many rows to return. It is lowered to the number of allowed rows.
        metric: ``"dot"`` for the largest inner products, ``"cosine"`` for the largest cosines, or
            ``"euclidean"`` for the smallest distances.
        allowed: a boolean for each row. A lazy mask cannot lower ``k``, so spare places get the
            index -1.
        rescore: a more accurate copy of the same rows, which gives the final scores and order.
        candidates: how many rows of ``rescore`` to read for each query, by default ``4 * k``.
        backend: the backend to compute on. By default it is that of ``q``.

    Returns:
        The float32 scores and the indices of their rows, best first, both of shape (..., k).

    Raises:
        DTypeError: an argument is not an array of the right dtype, or ``rescore`` is elsewhere.
        ShapeError: ``q`` is not a matrix, or another argument does not match it.
        NonFiniteError: a query holds a NaN or an infinity.
        OptionError: ``k``, ``metric`` or ``candidates`` is invalid.
        BackendError: the backend is unknown or unavailable.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> q = aq.quantize(np.float32([[1, -7], [14, 4], [7, 0]]), "int4-row")
        >>> scores, indices = aq.topk(np.float32([1, 2]), q, 2)
        >>> scores.tolist(), indices.tolist()
        ([22.0, 7.0], [1, 2])
    """
    check_choice("metric", metric, METRICS)
    check_count("k", k)
    if candidates is not None and (rescore is None or not is_integer(candidates) or candidates < k):
        raise OptionError(f"candidates needs rescore, and must be at least k, not {candidates!r}")
    with use_backend(backend), working_on((among := Vectors.of(q, "q")).array) as like:
        xp, count = namespace(like), among.matrix.shape[0]
        x, wider = _queries(queries, among), None if rescore is None else _wider(rescore, among)
        if allowed is not None:
            allowed = _mask(allowed, among)
            count = count if is_lazy(allowed) else int(xp.count_nonzero(allowed))
        shape, k = (*x.shape[:-1], min(int(k), count)), int(k)
        if 0 in shape:
            rows = xp.zeros(shape, dtype=count_dtype(like), device=device_of(like))
            return filled(shape, 0, like), rows
        search: Search = partial(nearest, metric=metric, candidates=int(candidates or 4 * k))
        search = partial(by_chunks, search) if is_chunked(like) else search
        x = namespace(x).reshape(x, (-1, among.width))
        scores, rows = search(x, among, allowed, wider, shape[-1])
        scores = -scores if metric == "euclidean" else scores
        return xp.reshape(scores, shape), xp.reshape(rows, shape)


def _queries(given: SupportsArrayAPI | QuantizedTensor, among: Vectors) -> Array:
    x = given.dequantize("float32") if isinstance(given, QuantizedTensor) else place(given)
    float_dtype_name(x.dtype)
    x = widen(_beside(x, among.array))
    if tuple(x.shape[-1:]) != (among.width,) or not among.width:
        raise ShapeError(f"queries of shape {tuple(x.shape)} do not fit rows of {among.width}")
    if not is_lazy(x) and not bool(namespace(x).all(namespace(x).isfinite(x))):
        raise NonFiniteError("a query holds a NaN or an infinity")
    return x


def _beside(x: Array, like: Array) -> Array:
    """Move an array to the vectors. It does not become a Dask array, so it is checked at once."""
    return beside(x, like._meta if is_chunked(like) and not is_chunked(x) else like)


def _mask(given: SupportsArrayAPI, among: Vectors) -> Array:
    mask = _beside(place(given), among.array)
    if dtype_name(mask.dtype) != "bool":
        raise DTypeError(f"allowed must be a boolean for each row, not {dtype_name(mask.dtype)}")
    if tuple(mask.shape) != tuple(among.matrix.shape[:1]):
        raise ShapeError(f"allowed has shape {tuple(mask.shape)}, for {among.matrix.shape[0]} rows")
    return mask


def _wider(given: Searched, among: Vectors) -> Vectors:
    wider = Vectors.of(given, "rescore")
    shapes = [(own.matrix.shape[0], own.width) for own in (wider, among)]
    if shapes[0] != shapes[1]:
        raise ShapeError(f"rescore has vectors of shape {shapes[0]}, but q has {shapes[1]}")
    if not are_together(wider.array, among.array):
        raise DTypeError("rescore and q are in different libraries or devices")
    return wider
