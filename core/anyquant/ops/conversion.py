"""Converts a quantized tensor to a compatible scheme, without quantizing it again."""

import dataclasses

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, Shape, count_dtype, device_of, namespace, replace
from anyquant.definition.ranges import block_range
from anyquant.definition.scales import Storage
from anyquant.dispatch.lookup import kernels_for
from anyquant.errors import ScaleError, SchemeError, ShapeError
from anyquant.formats.floating import BF16, Float
from anyquant.formats.integer import Int
from anyquant.formats.rounding import NEAREST
from anyquant.ops.packing import flip_signs, pack_codes
from anyquant.scheme import Params, Scheme, are_alike
from anyquant.tensor import QuantizedTensor, assemble, unit_params

_MATRIX = (1, 1)


def holds(source: Scheme, target: Scheme) -> bool:
    """Return whether ``target`` can keep a matrix's codes and scales, up to rounded scales."""
    if are_alike(source, target):
        return True
    return (
        source.scaled
        and target.scaled
        and (source.transform, source.run_axis) == (target.transform, target.run_axis)
        and _code_shift(source, target) is not None
        and _refines(source, target, _MATRIX)
        and _stores_params(source, target)
    )


def convert(q: QuantizedTensor, target: Scheme) -> tuple[QuantizedTensor, bool]:
    """Return ``q`` in a scheme that ``holds`` it, and whether a scale or offset was rounded."""
    source, shift = q.scheme, _code_shift(q.scheme, target)
    if are_alike(source, target):
        return dataclasses.replace(q, scheme=target), False
    if shift is None or not holds(source, target):
        raise SchemeError(f"{target} cannot hold the codes and scales of {source}")
    if not _refines(source, target, q.shape):
        raise ShapeError(f"in shape {q.shape}, blocks of {target} straddle those of {source}")
    if q.size == 0:
        params = unit_params(target, q.shape, q.data)
        return assemble(q.data, q.shape, target, params, q.dtype), False

    xp, data, bits = namespace(q.data), q.data, target.element.bits
    if source.element.bits == bits and abs(shift) == 2 ** (bits - 1) and q.size % 8 == 0:
        data = flip_signs(data, bits)
    elif shift or source.element.bits != bits:
        data = pack_codes(xp.astype(q.codes, xp.int32) + shift, target.element)
    exact = _exact_params(q, target, shift)
    stored, rounded = _stored_params(exact, q, target)
    return assemble(data, q.shape, target, stored, q.dtype), rounded


def _code_shift(source: Scheme, target: Scheme) -> int | None:
    """Return the number to add to each code and zero point, or None if the codes cannot fit."""
    if (source.two_sided and not target.two_sided) or (source.has_offset and not target.has_offset):
        return None
    old, new = source.element, target.element
    if not isinstance(old, Int) or not isinstance(new, Int):
        needs_zero = target.asymmetric and not source.asymmetric  # A codebook may have no zero.
        return 0 if old == new and (isinstance(old, Float) or not needs_zero) else None
    if target.two_sided:
        shift = max(new.min - old.min, min(new.max - old.max, 0))
    else:
        shift = (target.zero_point or 0) - (source.zero_point or 0)
    return shift if new.min <= old.min + shift and old.max + shift <= new.max else None


def _refines(source: Scheme, target: Scheme, shape: Shape) -> bool:
    """Return whether each block of the target lies within one block of the source."""
    if source.per_tensor or (source.block, source.axis) == (target.block, target.axis):
        return True
    try:
        extents = zip(source.block_shape(shape), target.block_shape(shape), strict=True)
    except ShapeError:
        return False
    return all(old is None or (new is not None and old % new == 0) for old, new in extents)


def _stores_params(source: Scheme, target: Scheme) -> bool:
    """Return whether the target stores scales and offsets precisely enough.

    Rounding them more coarsely than bfloat16, or under a shared scale, would be quantizing again.
    """

    def fine(storage: object) -> bool:
        return isinstance(storage, Float) and storage.mantissa_bits >= BF16.mantissa_bits

    same = source.scale_dtype == target.scale_dtype and not isinstance(target.scale_dtype, Scheme)
    return (same or fine(target.scale_dtype)) and (
        not target.has_offset or fine(target.offset_dtype)
    )


def _exact_params(q: QuantizedTensor, target: Scheme, shift: int) -> Params:
    """Return the params for the target's blocks and codes, not yet rounded for storage."""
    given = q.params
    assert given is not None
    given = given.map(lambda values: _repeated(values, q, target))
    xp, scale = namespace(q.data), given.scale
    zero_point = (xp.zeros_like(scale) if given.zero_point is None else given.zero_point) + shift
    offset = None
    if target.has_offset:
        offset = xp.zeros_like(scale) if given.offset is None else given.offset
        offset = offset - zero_point * scale
    return Params(scale, zero_point if target.asymmetric else None, offset)


def _repeated(values: SupportsArrayAPI, q: QuantizedTensor, target: Scheme) -> Array:
    """Repeat one number per block of ``q`` to give one per block of the target."""
    xp, grid = namespace(values), target.scale_shape(q.shape)
    if q.scheme.per_tensor or target.per_tensor:
        return xp.broadcast_to(xp.reshape(values, ()), grid) * 1  # Kernels need a copy, not a view.
    extents = zip(q.scheme.block_shape(q.shape), target.block_shape(q.shape), strict=True)
    for axis, (old, new) in enumerate(extents):
        if values.shape[axis] != grid[axis]:
            blocks = xp.arange(grid[axis], dtype=count_dtype(values), device=device_of(values))
            repeats = old // new if old and new else grid[axis]
            values = xp.take(values, blocks // repeats, axis=axis)
    return values


def _stored_params(exact: Params, q: QuantizedTensor, target: Scheme) -> tuple[Params, bool]:
    xp, stored, changed = namespace(q.data), {}, []
    for part in ("scale", "offset"):
        values, storage = getattr(exact, part), Storage(target.parts.get(part))
        is_same = part == "scale" and q.scheme.scale_dtype == target.scale_dtype
        if values is None or storage.scheme is None or is_same:
            continue
        storage.check(values, part)
        kernels = kernels_for(values, storage.scheme)
        rounded = kernels.round_trip(values, storage.scheme, None, NEAREST)[0]
        differs = rounded != values
        if bool(xp.any(lost := differs & (rounded == 0))):
            # An all-zero block has a tiny scale, and decodes to zeros under any other scale too.
            low, high = block_range(q._plain().dequantize("float32"), target)
            differs = differs & ~(lost & xp.reshape((low == 0) & (high == 0), values.shape))
            if part == "scale":
                _refuse_vanishing(replace(values, ~(lost & differs), 0), storage.scheme)
                rounded = xp.where(lost, storage.round_scale(values), rounded)
        stored[part] = rounded
        changed.append(bool(xp.any(differs)))
    return dataclasses.replace(exact, **stored), any(changed)


def _refuse_vanishing(scales: SupportsArrayAPI, storage: Scheme) -> None:
    xp = namespace(scales)
    if largest := float(xp.max(xp.abs(scales))):
        raise ScaleError(
            f"a block's scale of magnitude {largest:g} would be zero in {storage.element.name}; "
            "store the scale as float32"
        )
