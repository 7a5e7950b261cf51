"""Rounds and packs fp16 scales, and assembles tensors from packed codes."""

from anyquant import QuantizedTensor, ScaleError, Scheme
from anyquant.common.arrays import is_lazy
from anyquant.extend import Array, Rounding, Shape, accelerated, namespace, pack_codes
from anyquant_plugins.ggml.schemes import FP16


def check_half(values: Array, part: str) -> None:
    xp = namespace(values)
    if not is_lazy(values) and bool(xp.any(xp.abs(values) > FP16.max)):
        raise ScaleError(
            f"a block needs a {part} beyond fp16's {FP16.max:g}, in which GGUF stores it; scale "
            "the tensor down, or use a scheme with float32 scales"
        )


def to_half(values: Array, mode: str = "nearest_even") -> Array:
    """Round to fp16, and return the values as float32."""
    if mode == "nearest_even" and (rounded := accelerated("ggml.to_half", values)) is not None:
        return rounded
    return FP16.decode(FP16.encode(values, Rounding(mode)))


def pack_halves(values: Array) -> Array:
    packed = accelerated("ggml.pack_halves", values)
    return pack_codes(FP16.encode(values, Rounding()), FP16) if packed is None else packed


def assembled(
    scheme: Scheme, shape: Shape, data: Array, *parts: tuple[Array, ...]
) -> QuantizedTensor:
    """Build a tensor from packed codes and its parts: the scale, then any offset.

    Each part is ``(packed fp16,)`` or, if nested, ``(packed codes, their packed fp16 scales)``.
    """
    stored = {}
    for (name, storage), (first, *rest) in zip(scheme.parts.items(), parts, strict=True):
        assert storage is not None
        inner = [(halves,) for halves in rest]
        stored[name] = assembled(storage, scheme.scale_shape(shape), first, *inner)
    return QuantizedTensor(scheme, shape, "float32", data, stored)
