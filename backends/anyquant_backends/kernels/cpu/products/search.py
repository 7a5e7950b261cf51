"""The two operations of ``aq.topk`` on NumPy arrays, as ``anyquant.search.scan`` defines them."""

from collections.abc import Sequence

import numpy as np

from anyquant import Scheme
from anyquant.extend import Shape
from anyquant_backends.kernels.cpu.products.float_kernels import codes_per_lane
from anyquant_backends.kernels.cpu.products.product import plan_product
from anyquant_backends.kernels.cpu.products.registers import LANES
from anyquant_backends.kernels.cpu.products.rows import MatrixLayout
from anyquant_backends.kernels.cpu.products.search_kernels import LAST_ROW, measuring, searching
from anyquant_backends.kernels.cpu.products.search_sums import FloatSums, fastest_sums
from anyquant_backends.kernels.cpu.products.teams import Kernel, Team

_QUERY_VALUES = 2**17  # The queries of one pass must stay in a core's own cache.
_EMPTY, _FULL = -(2**63), 2**63 - 1
_Terms = tuple[np.ndarray, np.ndarray | None, np.ndarray | None, np.ndarray | None]


def largest_products(
    x: np.ndarray,
    stored: Sequence[np.ndarray],
    shape: Shape,
    scheme: Scheme,
    k: int,
    terms: _Terms,
) -> tuple[np.ndarray, np.ndarray] | None:
    if (product := plan_product(scheme, shape)) is None or shape[0] > LAST_ROW:
        return None
    layout, arrays = product.layout, [np.ascontiguousarray(array) for array in stored]
    scales, (shifts, factors, offsets, allowed) = _row_scales(layout), terms
    per_row = [_per_row(*pair) for pair in ((None, 1), (factors, 1), (offsets, 0))]
    if scales:  # A row's own scale can wait for its sum, so the levels may stay integers.
        layout, codes = layout._replace(parts=()), arrays.pop().reshape(-1)
        per_row[0] = _per_row(codes.view(kind := f"u{scales.bits // 8}"), 0, kind)
    per_row.append(_per_row(allowed, True, np.bool_))
    by_rows = [number for own, stride in per_row for number in (own.ctypes.data, stride)]
    by_rows += [array.ctypes.data for array in arrays]
    sums = fastest_sums(layout, x)(layout, codes_per_lane(layout, shape[1]))
    kernel = searching(sums, scales or MatrixLayout(), len(x) > 1)
    keys, step = np.empty((len(x), k), np.int64), max(_QUERY_VALUES // shape[1], 1)
    for start in range(0, len(x), step):
        own = slice(start, start + step)
        vectors, *numbers_of_each = sums.queries(x[own])
        numbers = np.stack(np.broadcast_arrays(*numbers_of_each, shifts[own]), 1, dtype=np.float32)
        floats = FloatSums(layout, sums.per_lane).queries(x[own]).vectors
        threads = Team().threads_for(shape[0] * shape[1] * len(numbers))
        heaps = np.full((threads, len(numbers), 2 * k + 1), _FULL, np.int64)
        heaps[..., :k] = _EMPTY
        arguments = [heaps.ctypes.data, heaps[0, 0].nbytes, len(numbers)]
        for array in (vectors, floats):
            arguments += [array.ctypes.data, array[0].nbytes]
        _run(kernel, shape, threads, *arguments, numbers.ctypes.data, *by_rows)
        keys[own] = np.sort(np.concatenate(heaps[..., :k], axis=1), axis=1)[:, : -k - 1 : -1]
    ranks, is_found = (keys >> 32).astype(np.int32), keys != _EMPTY
    scores = (ranks ^ (ranks >> 31 & 2**31 - 1)).view(np.float32)
    return np.where(is_found, scores, -np.inf), np.where(is_found, ~keys & LAST_ROW, -1)


def squared_distances(
    point: np.ndarray, stored: Sequence[np.ndarray], shape: Shape, scheme: Scheme
) -> np.ndarray | None:
    if (product := plan_product(scheme, shape)) is None:
        return None
    per_lane, out = codes_per_lane(product.layout, shape[1]), np.empty(shape[0], np.float32)
    given = FloatSums(product.layout, per_lane).queries(np.stack([point, np.ones_like(point)]))
    arrays = [out, *given.vectors, *map(np.ascontiguousarray, stored)]
    kernel, threads = measuring(product.layout, per_lane), Team().threads_for(shape[0] * shape[1])
    _run(kernel, shape, threads, *(array.ctypes.data for array in arrays))
    return out


def _row_scales(layout: MatrixLayout) -> MatrixLayout | None:
    """Return the layout of the scales, if a row has nothing else and they are whole bytes."""
    scales = dict(layout.parts).get("scale")
    if not scales or len(layout.parts) > 1 or layout.width or layout.height not in (1, None):
        return None
    return scales if scales.bits in (8, 16, 32) and not scales.parts else None


def _per_row(
    values: np.ndarray | None, default: float, dtype: type | str = np.float32
) -> tuple[np.ndarray, int]:
    if values is None or values.size == 1:
        return np.full(LANES, default if values is None else values.item(), dtype), 0
    return np.ascontiguousarray(values, dtype), np.dtype(dtype).itemsize


def _run(kernel: Kernel, shape: Shape, threads: int, *arguments: int) -> None:
    chunk = max(min(shape[0] // (4 * threads), 2**21 // shape[1]) // LANES, 1) * LANES
    Team().run(kernel, range(shape[0]), chunk, threads, (*shape, *arguments))
