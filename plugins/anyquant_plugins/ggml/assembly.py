"""Rounds and packs fp16 scales, and assembles tensors from packed codes."""

from anyquant import QuantizedTensor, ScaleError, Scheme
from anyquant.common.arrays import is_lazy
from anyquant.dispatch.lookup import kernels_for
from anyquant.extend import Array, Shape, namespace
from anyquant.formats.floating import FP16
from anyquant.formats.rounding import NEAREST
from anyquant.tensor import unchecked

_HALVES = Scheme(FP16, scale_dtype=None)


def check_half(values: Array, part: str) -> None:
    xp = namespace(values)
    if not is_lazy(values) and bool(xp.any(xp.abs(values) > FP16.max)):
        raise ScaleError(
            f"a block needs a {part} beyond fp16's {FP16.max:g}, in which GGUF stores it; scale "
            "the tensor down, or use a scheme with float32 scales"
        )


def to_half(values: Array) -> Array:
    """Round to the nearest fp16 values, and return them as float32."""
    return kernels_for(values, _HALVES).round_trip(values, _HALVES, None, NEAREST)[0]


def pack_halves(values: Array) -> Array:
    return kernels_for(values, _HALVES).encode(values, _HALVES, None, NEAREST)[0]


def assembled(
    scheme: Scheme, shape: Shape, data: Array, *parts: tuple[Array, ...]
) -> QuantizedTensor:
    """Build a tensor from packed codes and its parts: the scale, then any offset.

    Each part is ``(packed fp16,)`` or, if nested, ``(packed codes, their packed fp16 scales)``.
    A float32 scale is given as it is.
    """
    stored = {}
    for (name, storage), (first, *rest) in zip(scheme.parts.items(), parts, strict=True):
        inner, grid = [(halves,) for halves in rest], scheme.scale_shape(shape)
        stored[name] = first if storage is None else assembled(storage, grid, first, *inner)
    return unchecked(scheme, shape, "float32", data, stored, fits=True)
