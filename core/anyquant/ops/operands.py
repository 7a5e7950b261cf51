"""Treats arrays and quantized tensors alike as operands, and brings two of them together."""

from collections.abc import Callable
from typing import Any, TypeAlias

from array_api_compat import is_jax_array, is_numpy_array

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, device_of, is_traced, namespace
from anyquant.dispatch.lookup import move, place
from anyquant.tensor import QuantizedTensor

Operand: TypeAlias = Array | QuantizedTensor


def data_of(x: Operand) -> Array:
    """Return an array in the library and on the device of ``x``: its packed codes, or itself."""
    return x.data if isinstance(x, QuantizedTensor) else x


def map_arrays(convert: Callable[[Array], Array], x: Operand) -> Operand:
    """Convert an array, or each array that stores a quantized tensor."""
    return x._map(convert) if isinstance(x, QuantizedTensor) else convert(x)


def placed_with_gradient(x: SupportsArrayAPI) -> Array:
    """Place ``x``, and keep its gradient unless it has to move to another library."""
    placed = place(x)
    learning = getattr(x, "requires_grad", False) or is_traced(x)
    return x if learning and namespace(placed) is namespace(x) else placed


def numpy_beside_jax(left: Operand, right: Operand) -> tuple[Any, Any]:
    """Move a NumPy operand to JAX if the other one is there, as JAX's own functions do."""
    if is_jax_array(data_of(left)) == is_jax_array(data_of(right)):
        return left, right
    return map_arrays(_in_jax, left), map_arrays(_in_jax, right)


def _in_jax(x: Array) -> Array:
    return move(x, "jax") if is_numpy_array(x) else x


def are_together(a: Array, b: Array) -> bool:
    """Return whether two arrays are in one library, and not bound to different devices."""
    first, second = device_of(a), device_of(b)
    return namespace(a) is namespace(b) and (first is None or second is None or first == second)
