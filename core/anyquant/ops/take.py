"""Takes some indices of each axis of a quantized tensor, and reads only the bytes that it needs."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from anyquant.common.arrays import (
    Array,
    Shape,
    clamp,
    count_dtype,
    device_of,
    flatten,
    namespace,
    size_of,
)
from anyquant.formats.packing import packed_size
from anyquant.formats.protocol import Format
from anyquant.ops.packing import pack_codes, unpack_codes
from anyquant.ops.reshape import Part, regrouped
from anyquant.tensor import QuantizedTensor

Pick: TypeAlias = range | Array
"""The indices to take from one axis: a range, or a vector in the tensor's library."""


def select(q: QuantizedTensor, picks: Sequence[Pick]) -> tuple[QuantizedTensor, bool]:
    """Take at least one index of each axis. Return the result, and whether it kept its blocks.

    Along an axis where the indices cut across blocks, each index gets a copy of its block's
    params. The result then decodes to the right values, but may be larger than they are. The
    indices must not cut a run; see ``keeps_runs``.
    """
    q._check_before_use()
    shape, extents = tuple(map(length_of, picks)), list(q.scheme.block_shape(q.shape))
    parts, kept = dict(q.parts), True
    if not q.scheme.per_tensor:
        blocks = []
        for axis, pick in enumerate(picks):
            size = extents[axis]
            if size is None:
                blocks.append(range(1))
            elif (whole := _whole_blocks(pick, size)) is not None:
                blocks.append(whole)
            else:
                blocks.append(_vector(pick, q.data) // size)
                extents[axis], kept = 1, False
        for name, part in q.parts.items():
            parts[name], part_kept = select_part(part, blocks)
            kept = kept and part_kept
    if q.scheme.codec is None:
        data = _packed(q.data, q.shape, q.scheme.element, picks)
    else:
        data = _blocks(q, picks)
    return regrouped(q, data, shape, extents, parts), kept


def keeps_runs(q: QuantizedTensor, picks: Sequence[Pick]) -> bool:
    """Return whether the indices take only whole runs of a transform or a codec."""
    if not q.scheme.has_runs:
        return True
    pick, around = picks[q.scheme.run_axis], _runs_around(q, picks)
    return isinstance(pick, range) and pick == around


def values_at(q: QuantizedTensor, picks: Sequence[Pick], dtype: str) -> Array:
    """Return the values at these indices, and decode as few others as possible."""
    if keeps_runs(q, picks):
        return select(q, picks)[0]._values(dtype)
    axis, around = q.scheme.run_axis, _runs_around(q, picks)
    wider, within = list(picks), [range(length_of(pick)) for pick in picks]
    wider[axis], within[axis] = around, _vector(picks[axis], q.data) - around.start
    return _take(select(q, wider)[0]._values(dtype), within)


def _runs_around(q: QuantizedTensor, picks: Sequence[Pick]) -> range:
    pick, width = picks[q.scheme.run_axis], q.shape[q.scheme.run_axis]
    if not isinstance(pick, range):
        return range(width)
    run, (first, last) = q.scheme.run_length(width), sorted((pick[0], pick[-1]))
    return range(first - first % run, last - last % run + run)


def _blocks(q: QuantizedTensor, picks: Sequence[Pick]) -> Array:
    """Return the bytes of a codec's blocks at these indices."""
    codec, axis, picks = q.scheme.codec, q.scheme.run_axis, list(picks)
    assert codec is not None
    ends = (picks[axis][0], picks[axis][-1] + 1)
    picks[axis] = range(*(end // codec.size * codec.nbytes for end in ends))
    return flatten(_take(namespace(q.data).reshape(q.data, q.scheme.code_shape(q.shape)), picks))


def select_part(part: Part, picks: Sequence[Pick]) -> tuple[Part, bool]:
    """Do what ``select`` does, for a scale, zero point or offset in either of its stored forms."""
    if all(
        isinstance(pick, range) and pick == range(length)
        for pick, length in zip(picks, part.shape, strict=True)
    ):
        return part, True  # The part is not copied, so that aq.concat sees that slices share it.
    return select(part, picks) if isinstance(part, QuantizedTensor) else (_take(part, picks), True)


def length_of(pick: Pick) -> int:
    return len(pick) if isinstance(pick, range) else int(pick.shape[0])


def _whole_blocks(pick: Pick, size: int) -> Pick | None:
    """Return the block that each run of ``size`` picked indices lies in, or None if it has none."""
    if size == 1:
        return pick
    if not isinstance(pick, range):
        return None
    first, last = pick[0] // size, pick[-1] // size
    if first == last:
        return range(first, first + 1)
    if (pick.step, pick[0] % size) in ((1, 0), (-1, size - 1)):
        return range(first, last + pick.step, pick.step)
    return None


def _vector(pick: Pick, like: Array) -> Array:
    if not isinstance(pick, range):
        return pick
    steps = namespace(like).arange(len(pick), dtype=count_dtype(like), device=device_of(like))
    return steps * pick.step + pick.start if len(pick) > 1 else steps + pick.start


def _take(x: Array, picks: Sequence[Pick]) -> Array:
    """Take indices of each axis. A proper part is a contiguous copy, so that ``x`` can be freed."""
    xp, whole, slices, gathered = namespace(x), x.shape, [], {}
    for axis, pick in enumerate(picks):
        if isinstance(pick, range) and pick.step > 0:
            slices.append(slice(pick.start, pick[-1] + 1, min(pick.step, whole[axis])))
        else:
            slices.append(slice(None))
            gathered[axis] = _vector(pick, x)
    x = x[(*slices, ...)]
    for axis, indices in gathered.items():
        x = xp.take(x, indices, axis=axis)
    if x.shape == whole and not gathered:
        return x
    return xp.reshape(xp.asarray(flatten(x), copy=True), x.shape)


def _packed(data: Array, shape: Shape, element: Format, picks: Sequence[Pick]) -> Array:
    """Return the packed codes at these indices."""
    xp, bits = namespace(data), element.bits
    if not shape:
        return data
    if len(shape) == 1 and not isinstance(picks[0], range):
        shape, picks = (*shape, 1), (*picks, range(1))
    *leading, last = picks
    width, rows = shape[-1], tuple(map(length_of, leading))
    if leading and width * bits % 8:
        codes = _unaligned_rows(data, shape, element, leading)
        return pack_codes(_take(codes, (range(codes.shape[0]), last)), element)

    # Each row starts a byte, so the bytes are sliced first. Eight codes always end a byte.
    start, stop, exact = 0, width, False
    if isinstance(last, range):
        start, stop = min(last[0], last[-1]), max(last[0], last[-1]) + 1
        exact = last.step == 1 and start * bits % 8 == 0 and stop * bits % 8 == 0
        if not exact:
            start, stop = start - start % 8, min(stop + -stop % 8, width)
        last = range(last.start - start, last.stop - start, last.step)
    span = range(packed_size(start, bits), packed_size(stop, bits))
    data = xp.reshape(data, (*shape[:-1], packed_size(width, bits)))
    data = flatten(_take(data, (*leading, span)))
    if exact:
        return data
    count = math.prod(rows)
    codes = xp.reshape(_signed(unpack_codes(data, element, count * (stop - start))), (count, -1))
    return pack_codes(_take(codes, (range(count), last)), element)


def _unaligned_rows(data: Array, shape: Shape, element: Format, leading: Sequence[Pick]) -> Array:
    """Return the codes of some rows as a matrix, where a row may start inside a byte."""
    xp, width, total = namespace(data), shape[-1], math.prod(shape)
    rows = _vector(leading[0], data)
    for length, pick in zip(shape[1:], leading[1:], strict=False):
        rows = flatten(rows[:, None] * length + _vector(pick, data))
    group = 8 // math.gcd(width * element.bits, 8)  # This many rows fill whole bytes.
    size, count = group * width * element.bits // 8, size_of(rows)
    starts = rows // group * size
    if count * group >= total // width:  # The groups would hold more codes than the tensor.
        codes, chosen = unpack_codes(data, element, total), rows
    else:
        positions = flatten(starts[:, None] + _vector(range(size), data))
        data = xp.take(data, clamp(positions, high=size_of(data) - 1))
        codes = unpack_codes(data, element, count * group * width)
        chosen = _vector(range(count), data) * group + rows % group
    return xp.take(xp.reshape(_signed(codes), (-1, width)), chosen, axis=0)


def _signed(codes: Array) -> Array:
    """Widen uint16 codes, which Torch cannot gather."""
    xp = namespace(codes)
    return xp.astype(codes, xp.int32) if codes.dtype == xp.uint16 else codes
