"""Multiplies by quantized weights."""

import math
from collections.abc import Iterator
from operator import itemgetter

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    Array,
    DType,
    float_dtype_name,
    is_traced,
    namespace,
    size_of,
    widen,
)
from anyquant.dispatch.lookup import kernel_product, kernels_for, place, use_backend, working_on
from anyquant.dispatch.transforms import transformed
from anyquant.errors import DTypeError, ShapeError
from anyquant.formats.packing import packed_size
from anyquant.ops.indexing import row_indices
from anyquant.ops.operands import are_together, numpy_beside_jax, placed_with_gradient
from anyquant.ops.take import values_at
from anyquant.tensor import QuantizedTensor, value_dtype_name

_PANEL = 2**21  # This many weights are decoded at a time.


def matmul(x: SupportsArrayAPI, q: QuantizedTensor, *, backend: str | None = None) -> Array:
    """Compute ``x @ q.dequantize().T``, as a linear layer does, without decoding all of ``q``.

    Sums are accumulated in float32, in an order that depends on the backend.

    Args:
        x: a floating-point array of shape (..., inputs).
        q: the weights, of shape (outputs, inputs), so that their groups run along the sum.
        backend: the backend to compute on. By default it is that of ``x``.

    Returns:
        An array of shape (..., outputs), in the dtype of ``x``.

    Raises:
        DTypeError: ``x`` is not a floating-point array, ``q`` is not a ``QuantizedTensor``, or
            they are in different libraries or on different devices. NumPy goes with JAX.
        ShapeError: ``q`` is not a matrix, or its inputs do not match the last axis of ``x``.
        BackendError: the backend is unknown or unavailable.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> weights = aq.quantize(np.array([[1.0, -7.0], [14.0, 4.0]], np.float32), "int4-row")
        >>> aq.matmul(np.array([[1.0, 2.0]], np.float32), weights).tolist()
        [[-13.0, 22.0]]
    """
    if not isinstance(q, QuantizedTensor):
        raise DTypeError(f"expected a QuantizedTensor as the weights, got {type(q).__name__}")
    with use_backend(backend), working_on(placed_with_gradient(x)) as x:
        q = q._map(lambda part: placed_with_gradient(part) if is_traced(part) else place(part))
        float_dtype_name(x.dtype)
        x, q = numpy_beside_jax(x, q)
        xp = namespace(x)
        if not are_together(x, q.data):
            raise DTypeError("x and q are in different libraries or devices; move q with q.to()")
        if len(q.shape) != 2 or tuple(x.shape[-1:]) != q.shape[1:]:
            raise ShapeError(
                f"cannot multiply {tuple(x.shape)} by weights of shape {q.shape}, "
                "which must be (outputs, inputs)"
            )
        shape = (*x.shape[:-1], q.shape[0])
        if size_of(x) == 0 or q.size == 0:
            return xp.zeros(shape, dtype=x.dtype, device=q.device)
        rows, product = xp.reshape(widen(x), (-1, q.shape[1])), None
        if q.scheme.run_axis != -1:  # The runs cross the outputs, so no row decodes alone.
            product = rows @ q._values("float32").T
        elif q.scheme.transform is not None:
            rows, q = transformed(rows, q.scheme, dual=True), q._plain()
        if product is None and not getattr(x, "requires_grad", False):
            product = kernel_product(rows, q.data, q.shape, q.scheme, q.params)
        if product is None:
            parts = [rows @ panel.T for _, panel in panels_of(q, xp.float32, _PANEL)]
            product = xp.concat(parts, axis=1)
        return xp.reshape(xp.astype(product, x.dtype, copy=False), shape)


def take_rows(q: QuantizedTensor, rows: SupportsArrayAPI, dtype: DType) -> Array:
    """Return ``q.dequantize(dtype)[rows]`` for a matrix, decoding only those rows."""
    if size_of(rows) == 0 or q.size == 0:
        return namespace(q.data).take(q.dequantize(dtype), rows, axis=0)
    return values_at(q, [row_indices(q, rows), range(q.shape[1])], value_dtype_name(dtype))


def panels_of(q: QuantizedTensor, dtype: DType, size: int) -> Iterator[tuple[slice, Array]]:
    """Decode a matrix without a transform, about ``size`` values at a time, with their rows."""
    (rows, columns), scheme, params = q.shape, q.scheme, q.params
    height, bits = scheme.block_shape(q.shape)[0], scheme.element.bits
    unit = math.lcm(8, height or 1)  # Each panel must hold whole bytes and whole blocks.
    step, kernels = max(size // (columns * unit), 1) * unit, kernels_for(q.data, scheme)
    for start in range(0, rows, step):
        stop, own = min(start + step, rows), params
        if params is not None and height is not None:
            own = params.map(itemgetter((slice(start // height, -(-stop // height)), ...)))
        data = q.data[packed_size(start * columns, bits) : packed_size(stop * columns, bits)]
        yield slice(start, stop), kernels.decode(data, (stop - start, columns), scheme, own, dtype)
