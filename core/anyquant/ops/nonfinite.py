"""Carries NaN and infinity into a result whose codes may have no value for them."""

import math
from dataclasses import replace as changed

from anyquant.common.arrays import (
    FLOAT32_MAX,
    Array,
    choose,
    is_lazy,
    namespace,
    replace,
    size_of,
    widen,
)
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.lookup import kernels_for
from anyquant.dispatch.transforms import transform_values
from anyquant.errors import OptionError
from anyquant.formats.lookup import holds_nan
from anyquant.formats.power import PowerOfTwo
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor

_UNBOUNDED = 2.0**100  # A scheme that reaches this far is not worth a pass over the values.


def treatment_of(x: Array, nonfinite: str) -> str:
    """Return how to treat NaN and infinity in ``x``. A call that cannot raise propagates them."""
    return "propagate" if nonfinite == "raise" and is_lazy(x) else nonfinite


def check_stores_nan(scheme: Scheme) -> None:
    """Raise unless the codes of a scheme, or its scales at some depth, can be NaN."""
    storage: Scheme | None = scheme
    while storage is not None and not holds_nan(storage.element):
        if not storage.scaled:
            raise OptionError(
                f"{scheme} cannot propagate a NaN or an infinity, as a traced or lazy call must by "
                f"default, because {storage.element.name} has neither; pass nonfinite='saturate'"
            )
        storage = storage.parts["scale"]


def overflowed(x: Array, scheme: Scheme) -> Array:
    """Return ``x`` with infinity for each value that no storable scale or offset reaches.

    This stands for the ``ScaleError`` that a traced or lazy call cannot raise. With a transform,
    the infinity takes the place of the transformed value that is out of reach.
    """
    low, high = _reach(scheme)
    if not scheme.scaled or min(-low, high) >= _UNBOUNDED or size_of(x) == 0:
        return x
    wide = widen(x) if scheme.transform is None else transform_values(x, scheme)[0]
    return replace(replace(x, wide > min(high, FLOAT32_MAX), math.inf), wide < low, -math.inf)


def _reach(scheme: Scheme | None) -> tuple[float, float]:
    """Return bounds on the values of a scheme, where None stands for float32."""
    # A scale that is a power of two stops at its largest, as MX's does, and raises no error.
    if scheme is None or isinstance(scheme.scale_dtype, PowerOfTwo):
        return -FLOAT32_MAX, FLOAT32_MAX
    lowest, highest = scheme.element.min, scheme.element.max
    top = highest - lowest if scheme.asymmetric else max(highest, -lowest)
    scale = _reach(scheme.parts["scale"])[1] if scheme.scaled else 1
    if not scheme.has_offset:
        return -top * scale, top * scale
    offset = _reach(scheme.parts["offset"])[1]
    return max(lowest * scale - offset, -FLOAT32_MAX), top * scale + offset


def _nonfinite(x: Array) -> Array:
    """Return a mask of the values that are NaN or infinite in float32."""
    return ~namespace(x).isfinite(widen(x))


def spoiled(x: Array, scheme: Scheme, blocks: Array) -> Array:
    """Return ``x`` with NaN throughout each block that is true in the flat mask ``blocks``."""
    xp, tiling = namespace(x), tiling_of(scheme, tuple(x.shape))
    return xp.reshape(replace(xp.reshape(x, tiling.view), tiling.spread(blocks), math.nan), x.shape)


def with_nonfinite_of(x: Array, rounded: Array) -> Array:
    """Return ``rounded``, with each NaN and infinity of ``x`` back in its place."""
    return choose(_nonfinite(x), namespace(x).astype(widen(x), x.dtype), rounded)


def with_nan_for(x: Array, q: QuantizedTensor, finite: Array = False) -> QuantizedTensor:
    """Return a tensor like ``q`` that decodes to NaN wherever ``x`` is NaN or infinite.

    If the format has no NaN, the scale becomes NaN, and so does every value that shares it.
    A kernel's ``finite`` saves a pass over ``x``, if it has a flag for each block.
    """
    has_flags = getattr(finite, "shape", None) == q.scheme.scale_shape(q.shape)
    if has_flags and not holds_nan(q.scheme.element):
        return _with_nan_scales(q, ~finite)
    return _with_nan(q, _nonfinite(x))


def _with_nan(q: QuantizedTensor, mask: Array) -> QuantizedTensor:
    xp, element = namespace(mask), q.scheme.element
    if not holds_nan(element):
        rows = tiling_of(q.scheme, q.shape).rows(xp.astype(mask, xp.float32))
        return _with_nan_scales(q, xp.any(rows == 1, axis=1))
    codes = replace(xp.astype(q.codes, xp.int32), mask, element.nan_code)  # type: ignore[attr-defined]
    return changed(q, data=kernels_for(codes, q.scheme.plain).pack(codes, element))


def _with_nan_scales(q: QuantizedTensor, blocks: Array) -> QuantizedTensor:
    scale = q.parts["scale"]
    blocks = namespace(blocks).reshape(blocks, scale.shape)
    if isinstance(scale, QuantizedTensor):
        return changed(q, parts={**q.parts, "scale": _with_nan(scale, blocks)})
    return changed(q, parts={**q.parts, "scale": replace(scale, blocks, math.nan)})
