"""The ``@`` operator, with a quantized tensor on either side or on both."""

from anyquant.common.arrays import Array, float_dtype_name, namespace, size_of, widen
from anyquant.dispatch.lookup import resolve_dtype, working_on
from anyquant.errors import DTypeError, ShapeError
from anyquant.ops import products
from anyquant.ops.operands import (
    Operand,
    are_together,
    data_of,
    map_arrays,
    numpy_beside_jax,
    placed_with_gradient,
)
from anyquant.ops.take import values_at
from anyquant.tensor import QuantizedTensor


def product(left: Operand, right: Operand) -> Array:
    """Return ``left @ right`` in the dtype of the plain array, or else in that of ``left``."""
    summed = max(right.ndim - 2, 0)
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[summed]:
        raise ShapeError(f"cannot multiply shapes {tuple(left.shape)} and {tuple(right.shape)}")
    batches = zip(left.shape[-3::-1], right.shape[-3::-1], strict=False)
    if any(1 not in pair and pair[0] != pair[1] for pair in batches):
        raise ShapeError(f"shapes {tuple(left.shape)} and {tuple(right.shape)} do not broadcast")
    if not isinstance(left, QuantizedTensor):
        # aq.matmul is fastest, and needs the weights' rows to run along the sum.
        if right._transpose_of is not None:
            return products.matmul(left, right._transpose_of)
    elif left.ndim == 2 and not isinstance(right, QuantizedTensor):
        return _swapped(product(_swapped(right), left.T))
    left, right = numpy_beside_jax(*(map_arrays(placed_with_gradient, x) for x in (left, right)))
    return _by_panels(left, right, summed)


def _swapped(x: Array) -> Array:
    return x if x.ndim == 1 else namespace(x).matrix_transpose(x)


def _by_panels(left: Operand, right: Operand, summed: int) -> Array:
    """Add up the products of panels along the summed axis, so that little is decoded at once."""
    a, b = data_of(left), data_of(right)
    xp, length = namespace(a), left.shape[-1]
    if not are_together(a, b):
        raise DTypeError("the operands are in different libraries or devices; use q.to()")
    name = left.dtype if isinstance(right, QuantizedTensor) else right.dtype
    dtype = resolve_dtype(name if isinstance(name, str) else float_dtype_name(name), a)
    largest = max(x.size for x in (left, right) if isinstance(x, QuantizedTensor))
    # A power of two seldom cuts a block or a byte.
    step = 2 ** max((products._PANEL * length // max(largest, 1)).bit_length() - 1, 3)
    with working_on(a):
        total = None
        for start in range(0, max(length, 1), step):
            run = range(start, min(start + step, length))
            term = _panel(left, left.ndim - 1, run) @ _panel(right, summed, run)
            total = term if total is None else total + term
        return xp.astype(total, dtype, copy=False)


def _panel(x: Operand, axis: int, run: range) -> Array:
    if not isinstance(x, QuantizedTensor):
        return widen(x[(*[slice(None)] * axis, slice(run.start, run.stop), ...)])
    picks = [run if at == axis else range(length) for at, length in enumerate(x.shape)]
    if size_of(x.data) == 0:
        xp = namespace(x.data)
        return xp.zeros(tuple(map(len, picks)), dtype=xp.float32, device=x.device)
    return values_at(x, picks, "float32")
