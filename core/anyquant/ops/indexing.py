"""Indexes a quantized tensor as NumPy indexes an array."""

import math
import operator
from contextlib import suppress
from typing import Any

from anyquant.common.arrays import (
    Array,
    Shape,
    clamp,
    count_dtype,
    device_of,
    dtype_name,
    flatten,
    namespace,
    size_of,
)
from anyquant.common.options import is_integer
from anyquant.common.waits import is_unreadable
from anyquant.dispatch.lookup import beside, host, resolve_dtype, working_on
from anyquant.errors import IndexingError, ShapeError
from anyquant.ops.reshape import block_size, empty_like, reshaped
from anyquant.ops.take import Pick, keeps_runs, length_of, select, values_at
from anyquant.tensor import QuantizedTensor

# After parsing, an entry of an index is None, an int, a range or an integer array.
IndexEntry = Any


def index(q: QuantizedTensor, key: Any) -> QuantizedTensor | Array:
    """Return ``q[key]``, as a quantized tensor if its blocks allow it and otherwise as floats."""
    with working_on(q.data):
        entries, adjacent = _parse(q, key)
        if sum(map(_is_array, entries)) > 1 or not adjacent:
            return _by_library(q, entries, adjacent)
        shape = tuple(length for entry in entries for length in _lengths(entry))
        if math.prod(shape) == 0:
            with suppress(ShapeError):  # The shape may lack the scheme's axis.
                return empty_like(q, shape)
            return _floats(q, [range(0)], shape)
        picks = [_pick(entry) for entry in entries if entry is not None]
        if not keeps_runs(q, picks):
            return namespace(q.data).reshape(values_at(q, picks, q.dtype), shape)
        chosen, kept = select(q, picks)
        if kept and shape:
            with suppress(ShapeError):  # No scheme may have these blocks in the new shape.
                result = reshaped(chosen, shape)
                size = block_size(shape, result.scheme.block_shape(shape))
                if result.scheme == q.scheme or size > 1:
                    return result
        return namespace(q.data).reshape(chosen._values(q.dtype), shape)


def _by_library(q: QuantizedTensor, entries: list[IndexEntry], adjacent: bool) -> Array:
    """Decode the part that holds the indexed values, and let its library pair the index arrays."""
    picks: list[Pick] = []
    key: list[Any] = []
    narrowed = False
    for entry in entries:
        if entry is None:
            key.append(None)
        elif not _is_array(entry):
            picks.append(_pick(entry))
            key.append(slice(None) if isinstance(entry, range) else 0)
        elif narrowed or size_of(entry) >= q.shape[len(picks)]:
            picks.append(range(q.shape[len(picks)]))
            key.append(entry)
        else:
            xp, narrowed = namespace(entry), True
            positions = xp.arange(size_of(entry), dtype=entry.dtype, device=device_of(entry))
            picks.append(flatten(entry))
            key.append(xp.reshape(positions, entry.shape))
    if not adjacent and not _apart(key):
        raise IndexingError("an ellipsis between index arrays stands for no axis; remove it")
    values = _floats(q, picks, tuple(map(length_of, picks)))
    try:
        return values[tuple(key)]
    except (IndexError, ValueError) as error:
        raise IndexingError(str(error)) from error


def _floats(q: QuantizedTensor, picks: list[Pick], shape: Shape) -> Array:
    if math.prod(shape):
        return values_at(q, picks, q.dtype)
    return namespace(q.data).zeros(shape, dtype=resolve_dtype(q.dtype, q.data), device=q.device)


def _parse(q: QuantizedTensor, key: Any) -> tuple[list[IndexEntry], bool]:
    """Return an entry per axis and new axis, and whether an index array's axes stay in place."""
    given = [_plain(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    used = sum(entry.ndim if _is_mask(entry) else 1 for entry in given if not _adds_no_index(entry))
    ellipses = sum(entry is ... for entry in given)
    if used > q.ndim:
        raise IndexingError(f"{used} indices are too many for shape {q.shape}")
    if ellipses > 1:
        raise IndexingError("an index can have only one ellipsis")
    entries: list[IndexEntry] = []
    axis = 0
    for entry in given if ellipses else (*given, ...):
        if entry is None:
            entries.append(None)
            continue
        new: list[IndexEntry]
        if entry is ...:
            new = [range(length) for length in q.shape[axis : axis + q.ndim - used]]
        elif isinstance(entry, slice):
            new = [_range(entry, q.shape[axis])]
        elif _is_mask(entry):
            if entry.shape != q.shape[axis : axis + entry.ndim]:
                raise IndexingError(f"a mask of shape {entry.shape} does not fit shape {q.shape}")
            positions = namespace(entry).nonzero(entry)
            new = [_checked(q, indices, axis + step) for step, indices in enumerate(positions)]
        else:
            new = [_checked(q, entry, axis)]
        entries += new
        axis += len(new)
    return entries, not (any(map(_is_array, entries)) and _apart(given))


def _plain(entry: Any) -> Any:
    """Return an entry as an int or a host array, unless it is lazy, a slice, None or ``...``."""
    if _adds_no_index(entry) or isinstance(entry, slice):
        return entry
    if is_integer(entry):
        return int(entry)
    xp = namespace(host().from_buffer(bytearray(), "uint8", (0,)))
    if isinstance(entry, list | tuple | range):
        with suppress(ValueError):  # A ragged list is refused below.
            entry = xp.asarray(entry, dtype=None if len(entry) else xp.int64)
    name = dtype_name(entry.dtype) if hasattr(entry, "dtype") else ""
    if name.startswith("bool") and entry.ndim:
        return host().adopt(entry)
    if not name.startswith(("int", "uint")):
        raise IndexingError(
            "an index is an integer, a slice, None, an ellipsis, or an array of integers or "
            f"booleans, not {name or type(entry).__name__}"
        )
    if is_unreadable(entry):
        return entry
    return host().adopt(entry) if entry.ndim else int(entry)


def _range(entry: slice, length: int) -> range:
    try:
        return range(length)[entry]
    except (TypeError, ValueError) as error:
        raise IndexingError(f"cannot slice with {entry}: {error}") from error


def row_indices(q: QuantizedTensor, rows: Any) -> Array:
    """Return a vector of indices of the first axis, checked as they are in ``q[rows]``."""
    return _checked(q, _plain(rows), 0)


def _checked(q: QuantizedTensor, entry: int | Array, axis: int) -> int | Array:
    """Check indices against an axis, and count negative ones from its end."""
    length = q.shape[axis]
    if isinstance(entry, int):
        ends = [entry]
    elif is_unreadable(entry) or size_of(entry) == 0:
        ends = []
    else:
        ends = [operator.index(entry.min()), operator.index(entry.max())]
    for end in ends:
        if not -length <= end < length:
            raise IndexingError(f"index {end} is outside axis {axis} of shape {q.shape}")
    if isinstance(entry, int):
        return entry % length
    xp = namespace(q.data)
    entry = xp.astype(beside(entry, q.data), count_dtype(q.data))
    # Lazy indices cannot be checked, so they are clamped, as JAX does.
    return clamp(xp.where(entry < 0, entry + length, entry), 0, length - 1)


def _apart(key: list[Any]) -> bool:
    """Return whether anything stands between the integers and arrays of an index.

    NumPy then moves the arrays' axes to the front of the result.
    """
    places = [at for at, entry in enumerate(key) if isinstance(entry, int) or _is_array(entry)]
    return places[-1] - places[0] >= len(places)


def _pick(entry: IndexEntry) -> Pick:
    if isinstance(entry, int):
        return range(entry, entry + 1)
    return entry if isinstance(entry, range) else flatten(entry)


def _lengths(entry: IndexEntry) -> Shape:
    """Return the lengths of the axes that an entry gives the result."""
    if entry is None:
        return (1,)
    return (len(entry),) if isinstance(entry, range) else tuple(getattr(entry, "shape", ()))


def _adds_no_index(entry: Any) -> bool:
    return entry is None or entry is ...


def _is_array(entry: Any) -> bool:
    return hasattr(entry, "dtype")


def _is_mask(entry: Any) -> bool:
    return _is_array(entry) and dtype_name(entry.dtype).startswith("bool")
