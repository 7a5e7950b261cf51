"""Small Array API helpers that behave alike on every library."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeAlias

import array_api_compat

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.errors import DTypeError

Array: TypeAlias = Any
"""An array whose library is known only at run time, such as the result of a backend.

Arguments that take any array are ``SupportsArrayAPI``, and code for one library names its type.
"""
DType: TypeAlias = Any
"""A dtype of any array library."""
Shape: TypeAlias = tuple[int, ...]
"""An array's length along each axis."""

FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127
FLOAT32_SMALLEST_NORMAL = 2.0**-126

LARGEST_VALUE = {
    "float16": 65504.0,
    "bfloat16": (2 - 2.0**-7) * 2.0**127,
    "float32": FLOAT32_MAX,
    "float64": FLOAT32_MAX,
}
"""The dtypes that can be quantized, and the largest value that dequantizing gives in each."""

NAMESPACES: dict[type, Any] = {}
"""The namespace of each array type that was seen. The registry clears it when backends change."""
NAMESPACE_SOURCES: list[Callable[[type], Sequence[Any]]] = []
"""Functions that return the backends which supply a namespace for a type's library."""
_dtype_names: dict[tuple[type, Any], str] = {}
_lazy_kinds: dict[type, str | None] = {}


def namespace(x: Array) -> Any:
    """Return the Array API namespace of ``x``. Raise ``DTypeError`` if it is not an array."""
    if type(x) not in NAMESPACES:
        NAMESPACES[type(x)] = _find_namespace(x)
    return NAMESPACES[type(x)]


def _find_namespace(x: Array) -> Any:
    for source in NAMESPACE_SOURCES:
        for backend in source(type(x)):
            if backend.owns(x):
                return backend.namespace
    try:
        return array_api_compat.array_namespace(x)
    except TypeError:
        remedy = "its dequantize()" if hasattr(x, "dequantize") else "numpy.asarray"
        raise DTypeError(
            f"expected an array, got {type(x).__name__}; convert it with {remedy}"
        ) from None


def device_of(x: Array) -> Any:
    """Return the device that holds ``x``, or None if ``x`` is not bound to one device."""
    # Asking array-api-compat takes longer than a small operation in Torch or NumPy.
    if hasattr(x, "is_cpu") or type(x).__module__ == "numpy":
        return getattr(x, "device", "cpu")
    try:
        device = array_api_compat.device(x)
    except AttributeError:
        return None
    # JAX moves an array without a device to wherever it is used. Binding one to the device of an
    # unbound array would make jit compile again, and a scalar cannot be sharded as a matrix is.
    if device is not None and (sharding := getattr(x, "sharding", None)) is not None:
        return device if getattr(x, "committed", True) and len(sharding.device_set) == 1 else None
    return device


def is_lazy(x: SupportsArrayAPI) -> bool:
    """Return whether ``x`` has no values to read yet: a Dask array, JAX tracer or meta tensor."""
    return _laziness(x) is not None or getattr(x, "is_meta", False) is True


def _laziness(x: SupportsArrayAPI) -> str | None:
    if (kind := type(x)) not in _lazy_kinds:
        is_tracer = any(base.__name__ == "Tracer" for base in kind.__mro__)
        traced = "traced" if is_tracer and array_api_compat.is_jax_array(x) else None
        _lazy_kinds[kind] = "chunked" if array_api_compat.is_dask_array(x) else traced
    return _lazy_kinds[kind]


def is_traced(x: SupportsArrayAPI) -> bool:
    """Return whether ``x`` is a JAX tracer, whose values cannot even be computed on demand."""
    return _laziness(x) == "traced"


def is_on_device(x: Array) -> bool:
    """Return whether ``x`` is a CuPy array, or a Torch tensor in an accelerator's memory."""
    if (is_cpu := getattr(x, "is_cpu", None)) is not None:
        return not is_cpu and not x.is_meta
    return type(x).__module__.startswith("cupy")


def dtype_name(dtype: DType) -> str:
    """Return the usual name of any library's dtype, such as ``"bfloat16"``."""
    key = (type(dtype), dtype)
    if key not in _dtype_names:
        name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
        _dtype_names[key] = name.rpartition(".")[2]
    return _dtype_names[key]


def is_dtype(value: object) -> bool:
    """Return whether ``value`` may be a library's dtype, or a scalar type that stands for one."""
    kinds = type(value).__mro__
    return isinstance(value, type) or any(kind.__name__.lower() == "dtype" for kind in kinds)


def float_dtype_name(dtype: DType) -> str:
    """Return the name of a dtype that can be quantized. Raise ``DTypeError`` for any other."""
    name = dtype_name(dtype)
    if name not in LARGEST_VALUE:
        raise DTypeError(
            f"dtype {name} is not one of {', '.join(LARGEST_VALUE)}; cast the array to one of them"
        )
    return name


def size_of(x: SupportsArrayAPI) -> int:
    return math.prod(x.shape)


def is_chunked(x: SupportsArrayAPI) -> bool:
    return _laziness(x) == "chunked"


def flatten(x: Array) -> Array:
    """Reshape ``x`` to one axis, in C order."""
    if x.ndim == 1:
        return x
    if x.ndim > 1 and is_chunked(x):  # Otherwise Dask would make one chunk per row.
        x = x.rechunk(dict.fromkeys(range(1, x.ndim), -1))
    return namespace(x).reshape(x, (size_of(x),))


def last(x: Array, axis: int) -> Array:
    """Swap an axis, which is -1 or -2, with the last one. Doing it again undoes it."""
    return x if axis == -1 else namespace(x).matrix_transpose(x)


def floats(values: Any, like: SupportsArrayAPI) -> Array:
    """Convert Python numbers to a float32 array on the device of ``like``.

    A tuple counts as a constant, which a GPU gets only once, so never modify its array.
    """
    xp, device = namespace(like), device_of(like)
    if isinstance(values, tuple) and is_on_device(like):
        # CuPy's devices cannot be hashed, but their numbers can.
        return _uploaded(values, xp, getattr(device, "id", device))
    return xp.asarray(values, dtype=xp.float32, device=device)


@cache
def _uploaded(values: tuple[Any, ...], xp: Any, device: Any) -> Array:
    if isinstance(device, int):
        # A new thread would make CuPy a context on GPU 0. Any stream may read the finished copy.
        return xp.asarray(values, dtype=xp.float32, device=device, blocking=True)
    # While Torch warms up a CUDA graph, it forbids the calling thread to keep what it allocates.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(xp.asarray, values, dtype=xp.float32, device=device).result()


def count_dtype(like: SupportsArrayAPI) -> DType:
    """Return the default integer dtype of the library of ``like``: int64, or int32 in JAX."""
    info = namespace(like).__array_namespace_info__()
    return info.default_dtypes(device=device_of(like))["integral"]


def pick(rows: SupportsArrayAPI, indices: SupportsArrayAPI) -> Array:
    """Gather from each row of a matrix: ``result[i, j]`` is ``rows[i, indices[i, j]]``."""
    xp, (count, length) = namespace(rows), rows.shape
    starts = xp.arange(count, dtype=count_dtype(rows), device=device_of(rows)) * length
    return lookup(flatten(rows), starts[:, None] + xp.astype(indices, starts.dtype))


def rank_within(rows: Array, values: Array) -> Array:
    """Run ``searchsorted(side="right")`` on each row of two matrices.

    ``result[i, j]`` counts the entries of the sorted ``rows[i]`` that are at most ``values[i, j]``.
    """
    xp, length = namespace(rows), rows.shape[1]
    if rows.shape[0] == 1:
        return xp.searchsorted(rows[0, :], values[0, :], side="right")[None, :]
    ranks = xp.zeros(values.shape, dtype=count_dtype(rows), device=device_of(rows))
    for power in reversed(range(length.bit_length())):
        tried = clamp(ranks + 2**power, high=length)
        ranks = xp.where(pick(rows, tried - 1) <= values, tried, ranks)
    return ranks


def long_axes(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def same_blocks(first: Shape, second: Shape) -> bool:
    """Return whether two scale shapes match. If their ranks differ, axes of 1 are ignored."""
    return first == second if len(first) == len(second) else long_axes(first) == long_axes(second)


def filled(shape: Shape, value: float, like: SupportsArrayAPI) -> Array:
    xp = namespace(like)
    return xp.full(shape, value, dtype=xp.float32, device=device_of(like))


def divide(x: SupportsArrayAPI, divisor: SupportsArrayAPI | float) -> Array:
    """Divide with correct rounding. Some libraries would multiply by a scalar's reciprocal."""
    xp = namespace(x)
    is_number = isinstance(divisor, int | float)
    whole = xp.full_like(x, divisor) if is_number else xp.broadcast_to(divisor, x.shape)
    # A tracing compiler would turn the broadcast back into a scalar, unless it depends on x.
    return x / (xp.where(xp.isnan(x), x, whole) if is_lazy(x) and not is_chunked(x) else whole)


def clamp(
    x: SupportsArrayAPI,
    low: SupportsArrayAPI | float | None = None,
    high: SupportsArrayAPI | float | None = None,
) -> Array:
    """Clamp ``x`` between ``low`` and ``high``. Each is an array, a number or None for no bound."""
    xp = namespace(x)
    for bound, pick in ((low, xp.maximum), (high, xp.minimum)):
        if isinstance(bound, int | float):
            x = pick(x, _scalar(bound, x))
        elif bound is not None:
            x = pick(x, bound)
    return x


def replace(x: SupportsArrayAPI, where: SupportsArrayAPI, value: float) -> Array:
    """Return a copy of ``x`` that has ``value`` wherever the mask ``where`` is true."""
    return choose(where, _scalar(value, x), x)


def choose(where: SupportsArrayAPI, chosen: Array, other: Array) -> Array:
    """Run ``where`` and keep the bits, which CuPy does not do for bfloat16."""
    xp = namespace(other)
    result = xp.where(where, chosen, other)
    if result.dtype == other.dtype or dtype_name(other.dtype) != "bfloat16":
        return result
    return xp.where(where, chosen.view(xp.int16), other.view(xp.int16)).view(other.dtype)


def _scalar(value: float, like: SupportsArrayAPI) -> Array:
    xp = namespace(like)
    if is_on_device(like):  # The host would have to wait for an upload, but not for a fill.
        return xp.full((), value, dtype=like.dtype, device=device_of(like))
    return xp.asarray(value, dtype=like.dtype, device=device_of(like))


def lookup(table: SupportsArrayAPI, indices: SupportsArrayAPI) -> Array:
    """Return ``table[indices]``, for indices of any shape."""
    xp = namespace(indices)
    return xp.reshape(xp.take(table, flatten(indices)), indices.shape)


def widen(x: SupportsArrayAPI) -> Array:
    """Convert ``x`` to float32. A float64 beyond that range becomes infinite, without a warning."""
    xp = namespace(x)
    if dtype_name(x.dtype) == "float64":
        x = replace(replace(x, x > FLOAT32_MAX, math.inf), x < -FLOAT32_MAX, -math.inf)
    return xp.astype(x, xp.float32, copy=False)


def summary(x: Array) -> str:
    """Describe an array's shape and range for a ``repr``, without computing a lazy array."""
    if not hasattr(x, "dtype"):
        return repr(x)
    shape = f"shape {tuple(x.shape)}"
    if is_lazy(x) or size_of(x) == 0:
        return f"<{shape}>"
    if is_on_device(x) and hasattr(x, "get"):  # CuPy computes only on the current device.
        x = x.get()
    xp, values = namespace(x), widen(x.detach() if hasattr(x, "detach") else x)
    low, high = float(xp.min(values)), float(xp.max(values))
    return f"{low:.6g}" if x.ndim == 0 else f"<{shape}, {low:.4g} to {high:.4g}>"
