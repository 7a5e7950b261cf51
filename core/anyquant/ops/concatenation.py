"""Joins quantized tensors along an axis, without changing any value."""

import math
from collections.abc import Sequence

from anyquant.common.arrays import Array, count_dtype, device_of, flatten, is_lazy, namespace
from anyquant.common.options import is_integer
from anyquant.dispatch.lookup import working_on
from anyquant.errors import DTypeError, OptionError, SchemeError, ShapeError, naming
from anyquant.ops.operands import are_together
from anyquant.ops.packing import pack_codes
from anyquant.ops.reshape import Part, block_size, empty_like, regrouped, reshaped
from anyquant.ops.take import Pick, select_part
from anyquant.scheme import are_alike
from anyquant.tensor import QuantizedTensor

_REMEDY = "dequantize the tensors and join the arrays instead"


def concat(tensors: Sequence[QuantizedTensor], axis: int = 0) -> QuantizedTensor:
    """Join quantized tensors along an existing axis. Every code and scale is kept.

    If a scale spans that whole axis and the tensors' scales differ, the result has smaller blocks
    that hold them all. For example, joining the rows of ``"int8"`` matrices gives ``"int8-row"``.

    Args:
        tensors: tensors of one scheme, dtype, library and device, whose other axes match.
        axis: the axis to join along.

    Returns:
        A tensor that decodes to the joined values of the tensors.

    Raises:
        DTypeError: an item is not a ``QuantizedTensor``, or the dtypes or devices differ.
        OptionError: there are no tensors.
        SchemeError: the schemes differ.
        ShapeError: the shapes do not match, or a block would span two of the tensors.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> q = aq.quantize(np.float32([[1, -7], [14, 4]]), "int4-row")
        >>> joined = aq.concat([q[1:], q])
        >>> joined.scheme, np.asarray(joined).tolist()
        (<Scheme int4-row>, [[14.0, 4.0], [1.0, -7.0], [14.0, 4.0]])
    """
    _check(tensors, axis)
    first = tensors[0]
    axis %= first.ndim
    with working_on(first.data):
        if filled := [q for q in tensors if q.size]:
            return _joined(filled, axis)
        return empty_like(first, _joined_shape(tensors, axis))


def _check(tensors: Sequence[QuantizedTensor], axis: int) -> None:
    if not isinstance(tensors, Sequence):
        raise DTypeError(f"expected a list of quantized tensors, got {type(tensors).__name__}")
    if not tensors:
        raise OptionError("there are no tensors to join")
    first = tensors[0]
    for q in tensors:
        if not isinstance(q, QuantizedTensor):
            raise DTypeError(f"expected a QuantizedTensor, got {type(q).__name__}")
        q._check_before_use()
        if not is_integer(axis) or not -q.ndim <= axis < q.ndim:
            raise ShapeError(f"shape {q.shape} has no axis {axis!r}")
        if not are_alike(q.scheme, first.scheme):
            raise SchemeError(f"cannot join {first.scheme} and {q.scheme}; {_REMEDY}")
        if q.dtype != first.dtype:
            raise DTypeError(f"cannot join tensors that decode to {first.dtype} and {q.dtype}")
        if not are_together(q.data, first.data):
            raise DTypeError("the tensors are in different libraries or devices; use q.to()")
        others = [[n for at, n in enumerate(x.shape) if at != axis % x.ndim] for x in (first, q)]
        if others[0] != others[1]:
            raise ShapeError(f"cannot join shapes {first.shape} and {q.shape} along axis {axis}")


def _joined_shape(tensors: Sequence[QuantizedTensor], axis: int) -> tuple[int, ...]:
    shape = tensors[0].shape
    return (*shape[:axis], sum(q.shape[axis] for q in tensors), *shape[axis + 1 :])


def _joined(tensors: Sequence[QuantizedTensor], axis: int) -> QuantizedTensor:
    first, shape = tensors[0], _joined_shape(tensors, axis)
    extents, lengths = list(first.scheme.block_shape(first.shape)), [q.shape[axis] for q in tensors]
    size, parts, scheme = extents[axis], first.parts, first.scheme
    along_runs = scheme.has_runs and axis == first.ndim + scheme.run_axis and len(tensors) > 1
    if along_runs and scheme.transform is not None and scheme.transform.size is None:
        raise ShapeError(f"{scheme} transforms whole rows, so they cannot be lengthened; {_REMEDY}")
    if size is not None or not all(_same_parts(first, q) for q in tensors):
        if size is None:
            # Each index gets its tensor's scale, unless that would mean a scale for every value.
            extents[axis] = 1
            is_fine = block_size(shape, extents) > 1 and not (along_runs and scheme.codec)
            size = extents[axis] = 1 if is_fine else lengths[0]
        if any(length % size for length in lengths[:-1]):
            raise ShapeError(
                f"along axis {axis}, blocks of {size} in {first.scheme} would span tensors of "
                f"lengths {lengths}; {_REMEDY}"
            )
        parts = {name: _joined_part(tensors, name, axis, size) for name in parts}
    return regrouped(first, _joined_codes(tensors, axis), shape, extents, parts)


def _joined_part(tensors: Sequence[QuantizedTensor], name: str, axis: int, size: int) -> Part:
    parts = [_per_block(q, name, axis, size) for q in tensors]
    if isinstance(parts[0], QuantizedTensor):
        with naming(f"the {name}s of {tensors[0].scheme}"):
            return _joined(parts, axis)
    return namespace(parts[0]).concat(parts, axis=axis)


def _per_block(q: QuantizedTensor, name: str, axis: int, size: int) -> Part:
    """Return a part of ``q`` with one entry for each run of ``size`` indices of the axis."""
    grid, count = q.scheme.scale_shape(q.shape) or (1,) * q.ndim, -(-q.shape[axis] // size)
    part = reshaped(q.parts[name], grid)
    if grid[axis] == count:
        return part
    picks: list[Pick] = [range(length) for length in grid]
    picks[axis] = namespace(q.data).zeros(
        count, dtype=count_dtype(q.data), device=device_of(q.data)
    )
    return select_part(part, picks)[0]


def _same_parts(first: QuantizedTensor, other: QuantizedTensor) -> bool:
    return all(_same(part, other.parts[name]) for name, part in first.parts.items())


def _same(first: Part, other: Part) -> bool:
    """Return whether two parts are known to be equal. Lazy ones are not computed."""
    if first is other:
        return True
    if isinstance(first, QuantizedTensor):
        return _same(first.data, other.data) and _same_parts(first, other)
    assert not isinstance(other, QuantizedTensor)  # Both parts belong to one scheme.
    return not (is_lazy(first) or is_lazy(other)) and bool(namespace(first).all(first == other))


def _joined_codes(tensors: Sequence[QuantizedTensor], axis: int) -> Array:
    first = tensors[0]
    xp, element, outer = namespace(first.data), first.scheme.element, math.prod(first.shape[:axis])
    if first.scheme.codec is not None:
        return flatten(xp.concat([q.codes for q in tensors], axis=axis))
    aligned = [q.size // outer * element.bits % 8 == 0 for q in tensors]
    if outer == 1 and all(aligned[:-1]):
        return xp.concat([q.data for q in tensors])
    if all(aligned):
        return flatten(xp.concat([xp.reshape(q.data, (outer, -1)) for q in tensors], axis=1))
    return pack_codes(xp.concat([q.codes for q in tensors], axis=axis), element)
