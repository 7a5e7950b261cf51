"""Gives existing codes and scales a new shape, and finds the scheme that describes their blocks.

Nothing here computes a code or a scale, so the values stay exactly as they were.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from anyquant.common.arrays import Array, Shape, namespace
from anyquant.errors import SchemeError, ShapeError
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor, assemble, no_data, unit_params

Extents: TypeAlias = Sequence[int | None]
"""The block size along each axis, where None means the whole axis."""
Part: TypeAlias = Array | QuantizedTensor


def regrouped(
    q: QuantizedTensor, data: Array, shape: Shape, extents: Extents, parts: Mapping[str, Part]
) -> QuantizedTensor:
    """Build a tensor in the formats of ``q`` from packed codes and the parts of their blocks.

    Raise ``ShapeError`` if no scheme has blocks of these extents.
    """
    scheme = _with_blocks(q.scheme, shape, extents)
    parts = {name: reshaped(part, scheme.scale_shape(shape)) for name, part in parts.items()}
    nested = {name: x.scheme for name, x in parts.items() if isinstance(x, QuantizedTensor)}
    return QuantizedTensor(with_part_schemes(scheme, nested), shape, q.dtype, data, parts)


def with_part_schemes(scheme: Scheme, nested: Mapping[str, Scheme]) -> Scheme:
    """Return ``scheme`` with its scale and offset stored in these schemes."""
    changed: dict[str, Any] = {
        f"{name}_dtype": own for name, own in nested.items() if own != scheme.parts[name]
    }
    return dataclasses.replace(scheme, **changed) if changed else scheme


def reshaped(value: Part, shape: Shape) -> Part:
    """Add or remove axes of length 1, or split an axis whose blocks span 1 index or all."""
    if tuple(value.shape) == shape:
        return value
    if not isinstance(value, QuantizedTensor):
        return namespace(value).reshape(value, shape)
    axis = value.scheme.run_axis
    if value.scheme.has_runs and shape[axis:] != value.shape[axis:]:
        raise ShapeError(f"shape {shape} would move the runs of {value.scheme}")
    old = zip(value.shape, value.scheme.block_shape(value.shape), strict=True)
    waiting = [(length, size) for length, size in old if length != 1]
    extents: list[int | None] = []
    left, size = 1, None
    for length in shape:
        if length != 1 and left == 1:
            left, size = waiting.pop(0)
        extents.append(1 if length == 1 else size)
        left //= length
    return regrouped(value, value.data, shape, extents, value.parts)


def empty_like(q: QuantizedTensor, shape: Shape) -> QuantizedTensor:
    """Return a tensor without values, in the scheme of ``q``."""
    q.scheme.check_shape(shape)
    params = unit_params(q.scheme, shape, q.data) if q.scheme.scaled else None
    return assemble(no_data(q.data), shape, q.scheme, params, q.dtype)


def block_size(shape: Shape, extents: Extents) -> int:
    """Return the number of values in a full block."""
    return math.prod(_clipped(shape, extents))


def _clipped(shape: Shape, extents: Extents) -> Shape:
    return tuple(min(size or length, length) for length, size in zip(shape, extents, strict=True))


def _with_blocks(scheme: Scheme, shape: Shape, extents: Extents) -> Scheme:
    for changes in _candidates(extents):
        # The shape may lack the candidate's axis, and a codec may not allow its blocks.
        with suppress(ShapeError, SchemeError):
            candidate = dataclasses.replace(scheme, **changes) if changes else scheme
            if _clipped(shape, candidate.block_shape(shape)) == _clipped(shape, extents):
                return candidate
    raise ShapeError(f"no scheme has blocks of {_clipped(shape, extents)} in shape {shape}")


def _candidates(extents: Extents) -> Iterator[dict[str, Any]]:
    yield {}
    yield {"block": tuple(extents[-1:]) or None, "axis": None}
    for axis in (None, *range(len(extents))):
        yield {"block": None, "axis": axis}
    yield {"block": tuple(extents[-2:]), "axis": None}
