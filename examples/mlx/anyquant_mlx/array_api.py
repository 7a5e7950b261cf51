"""``mlx.core``, with the Array API's form of the functions that anyquant needs.

Any name that is not defined here is MLX's own. It is not a complete Array API namespace.
"""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np


def __getattr__(name: str) -> Any:
    return getattr(mx, name)


def _without_device(create: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """Accept ``device=``, which is always None because MLX's arrays have no device."""
    return lambda *arguments, device=None, **options: create(*arguments, **options)


arange, empty, eye, full, ones, zeros = map(
    _without_device, (mx.arange, mx.zeros, mx.eye, mx.full, mx.ones, mx.zeros)
)


def asarray(
    values: Any, dtype: mx.Dtype | None = None, device: None = None, copy: bool | None = None
) -> mx.array:
    return mx.array(values, dtype)  # This shares memory until either array is assigned to.


def astype(x: mx.array, dtype: mx.Dtype, copy: bool = True) -> mx.array:
    return x.astype(dtype)


def sort(x: mx.array, axis: int = -1, stable: bool = True) -> mx.array:
    return mx.sort(x, axis)  # MLX's sort is always stable.


# MLX gives unsigned indices, which wrap around when something is subtracted from them.
def argsort(x: mx.array, axis: int = -1, stable: bool = True) -> mx.array:
    return mx.argsort(x, axis).astype(mx.int32)


def _signed(find: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return lambda *arguments, **options: find(*arguments, **options).astype(mx.int32)


argmax, argmin, searchsorted = map(_signed, (mx.argmax, mx.argmin, mx.searchsorted))


def nonzero(x: mx.array) -> tuple[mx.array, ...]:
    """Use NumPy, because MLX has no operation whose shape depends on the values."""
    return tuple(mx.array(indices, mx.int32) for indices in np.nonzero(np.array(x != 0)))


def signbit(x: mx.array) -> mx.array:
    return x.astype(mx.float32).view(mx.int32) < 0


def copysign(x: mx.array, sign: mx.array) -> mx.array:
    return mx.where(signbit(sign), -mx.abs(x), mx.abs(x))


def sum(x: mx.array, axis: int | tuple[int, ...] | None = None, keepdims: bool = False) -> mx.array:
    """Sum floats in float64, because MLX's running float32 sum drifts over long axes."""
    if x.dtype != mx.float32:
        return mx.sum(x, axis, keepdims)
    with mx.stream(mx.cpu):
        return mx.sum(x.astype(mx.float64), axis, keepdims).astype(mx.float32)


def _cholesky(x: mx.array) -> mx.array:
    """Give NaN if ``x`` is not positive definite. MLX would return a half-finished factor."""
    lower = mx.linalg.cholesky(x, stream=mx.cpu)
    return mx.where(mx.all(mx.diagonal(lower) > 0), lower, math.nan)


linalg = SimpleNamespace(
    cholesky=_cholesky,
    inv=partial(mx.linalg.inv, stream=mx.cpu),
    solve=partial(mx.linalg.solve, stream=mx.cpu),
    diagonal=partial(mx.diagonal, axis1=-2, axis2=-1),
)
