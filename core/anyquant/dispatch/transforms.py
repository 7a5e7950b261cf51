"""Applies a scheme's transform to values, inputs and gradients, on kernels where there are any."""

import math
from dataclasses import dataclass
from functools import lru_cache, partial

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    LARGEST_VALUE,
    Array,
    DType,
    clamp,
    device_of,
    dtype_name,
    is_chunked,
    last,
    namespace,
    replace,
    size_of,
    widen,
)
from anyquant.common.waits import is_unreadable
from anyquant.dispatch.lookup import accelerated
from anyquant.dispatch.results import checked_array, probe
from anyquant.errors import PluginError
from anyquant.formats.transform import Transform, suffix_of
from anyquant.scheme import Scheme

_COLUMNS_AT_ONCE = 256


def largest_input(size: int, inverse: bool = False) -> float:
    """Return the magnitude that values are clamped to, so that a run's sum cannot overflow.

    A rotation can gather a run into one value, so the limit of its inverse is higher.
    """
    return 2.0 ** (126 - size.bit_length() * (1 if inverse else 2))


def transform_values(x: SupportsArrayAPI, scheme: Scheme) -> tuple[Array, Array]:
    """Return the float32 values that ``scheme.plain`` rounds, and whether ``x`` was finite.

    A NaN or an infinity would spread over its whole run. NaN therefore counts as zero, and an
    infinity as the largest finite magnitude in its run.
    """
    scheme.check_shape(tuple(x.shape))
    if (transform := scheme.transform) is None or size_of(x) == 0:
        return widen(x), True
    check_invertible(transform)
    x = last(x, scheme.run_axis)
    xp, size = namespace(x), transform.size or x.shape[-1]
    values, finite = (None, False) if is_unreadable(x) else _mapped(x, transform, False, True)
    if not bool(finite):
        runs = xp.reshape(widen(_whole_rows(x)), (*x.shape[:-1], -1, size))
        usable = xp.isfinite(runs)
        peaks = xp.max(replace(xp.abs(runs), ~usable, 0), axis=-1, keepdims=True)
        runs = xp.reshape(clamp(replace(runs, xp.isnan(runs), 0), -peaks, peaks), x.shape)
        values, finite = _mapped(runs, transform, False, True)[0], xp.all(usable)
    return last(values, scheme.run_axis), finite


def restore_values(values: Array, scheme: Scheme, dtype: DType) -> Array:
    """Undo ``transform_values``, and convert to ``dtype``. This may overwrite ``values``."""
    assert scheme.transform is not None
    xp, largest = namespace(values), LARGEST_VALUE[dtype_name(dtype)]
    if size_of(values):
        values = last(values, scheme.run_axis)
        values = _mapped(values, scheme.transform, True, True, out=values)[0]
        values = last(values, scheme.run_axis)
    if largest < largest_input(1, inverse=True):
        values = clamp(values, -largest, largest)
    return xp.astype(values, dtype, copy=False)


def transformed(
    x: SupportsArrayAPI, scheme: Scheme, *, inverse: bool = False, dual: bool = False
) -> Array:
    """Apply the scheme's transform to ``x`` as a plain linear map, which has gradients.

    The result is float32. ``dual`` gives the map for whatever multiplies the transformed values,
    such as a layer's inputs or a gradient, so that the product stays the same.
    """
    if (transform := scheme.transform) is None or size_of(x) == 0:
        return widen(x)
    if dual and not transform.orthogonal:
        transform = _Dual(transform)
    return last(_mapped(last(x, scheme.run_axis), transform, inverse, False)[0], scheme.run_axis)


def transformed_importance(importance: Array, scheme: Scheme) -> Array:
    """Return the importance of each transformed column, given that of each original one."""
    if (transform := scheme.transform) is None or scheme.run_axis != -1:
        return importance
    xp, size = namespace(importance), transform.size or importance.shape[0]
    runs, columns = xp.reshape(importance, (-1, size)), []
    for start in range(0, size, _COLUMNS_AT_ONCE):
        count = min(_COLUMNS_AT_ONCE, size - start)
        units = xp.eye(count, size, k=start, dtype=xp.float32, device=device_of(importance))
        columns.append(runs @ (_mapped(units, transform, True, False)[0] ** 2).T)
    return xp.reshape(xp.concat(columns, axis=1), importance.shape)


def _mapped(
    x: Array, transform: Transform, inverse: bool, clamped: bool, out: Array | None = None
) -> tuple[Array, Array]:
    """Map the runs of the last axis. Return the result and, if ``clamped``, ``finite``."""
    xp, size = namespace(x), transform.size or x.shape[-1]
    if is_chunked(x):
        map_chunk = partial(_chunk, transform=transform, inverse=inverse, clamped=clamped)
        return _whole_rows(x).map_blocks(map_chunk, meta=widen(x)._meta), True
    limit = largest_input(size, inverse) if clamped else math.inf
    learns = getattr(x, "requires_grad", False)  # Only the definition has gradients.
    if not learns and (mapped := accelerated("transform", x, transform, inverse, limit, out)):
        return mapped[0], mapped[1]
    runs, finite = xp.reshape(widen(x), (-1, size)), True
    if clamped:
        runs, finite = clamp(runs, -limit, limit), xp.all(xp.isfinite(runs))
    function = transform.inverse if inverse else transform.forward
    subject = f"the transform {suffix_of(transform)}"
    runs = checked_array(function(runs), "float32", runs.shape, subject)
    return xp.reshape(runs, x.shape), finite


def _chunk(x: Array, transform: Transform, inverse: bool, clamped: bool) -> Array:
    return _mapped(x, transform, inverse, clamped)[0] if size_of(x) else widen(x)


def _whole_rows(x: Array) -> Array:
    return x.rechunk({x.ndim - 1: -1}) if is_chunked(x) else x


def _identity(size: int, like: Array) -> Array:
    xp = namespace(like)
    return xp.eye(size, dtype=xp.float32, device=device_of(like))


@dataclass(frozen=True)
class _Dual:
    """The inverse transpose of a transform, which is found by applying that to the identity."""

    primal: Transform
    orthogonal = False

    @property
    def name(self) -> str:
        return self.primal.name

    @property
    def size(self) -> int | None:
        return self.primal.size

    def forward(self, runs: Array) -> Array:
        return runs @ self.primal.inverse(_identity(runs.shape[1], runs)).T

    def inverse(self, runs: Array) -> Array:
        return runs @ self.primal.forward(_identity(runs.shape[1], runs)).T


@lru_cache(maxsize=256)
def check_invertible(transform: Transform) -> None:
    """Raise if the transform would decode or multiply wrongly. One probe shows a linear map."""
    subject, runs = f"the transform {suffix_of(transform)}", probe((2, transform.size or 64))
    xp = namespace(runs)
    mapped = checked_array(transform.forward(runs * 1), "float32", runs.shape, subject)
    if not xp.max(xp.abs(transform.inverse(mapped * 1) - runs)) < 1e-3:
        raise PluginError(f"the inverse of {subject} does not undo it")
    mixed = transform.forward(runs[:1, :] + 2 * runs[1:, :]) - (mapped[:1, :] + 2 * mapped[1:, :])
    if not xp.max(xp.abs(mixed)) < 1e-3 * xp.max(xp.abs(mapped)):
        raise PluginError(f"{subject} is not the same linear map of every run")
    if transform.orthogonal and not xp.all(
        xp.abs(mapped @ mapped.T - runs @ runs.T) < 1e-3 * xp.sum(runs[0, :] ** 2)
    ):
        raise PluginError(f"{subject} says that it is orthogonal, but it changes lengths or angles")
