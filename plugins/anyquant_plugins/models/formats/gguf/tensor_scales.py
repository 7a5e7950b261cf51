"""NVFP4's tensor scale, which llama.cpp keeps in a tensor of its own beside the weight."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anyquant import FileFormatError, QuantizedTensor, SchemeError, get_scheme
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.gguf.header import GgufTensor
from anyquant_plugins.models.formats.rearranging import Place

NVFP4 = "nvfp4"
# llama.cpp loads the scales in any architecture, but multiplies by them only in some.
_ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe")


def scale_name(name: str) -> str:
    return f"{name.removesuffix('.weight')}.scale"


def with_scale(name: str, stored: GgufTensor) -> dict[str, GgufTensor]:
    """Return the tensors that store a weight. A stack of experts has a scale for each."""
    scale = GgufTensor("f32", (math.prod(stored.shape[:-2]),))
    return {name: stored, scale_name(name): scale} if stored.type == NVFP4 else {name: stored}


def check_scales(tensors: Mapping[str, GgufTensor], architecture: Callable[[], str]) -> None:
    """Raise if llama.cpp would not apply a weight's scale, or would apply it to a bias too."""
    weights = [name for name, stored in tensors.items() if stored.type == NVFP4]
    if weights and (own := architecture()) not in _ARCHITECTURES:
        raise SchemeError(
            f"llama.cpp is known to apply the tensor scales of nvfp4 in {', '.join(_ARCHITECTURES)}"
            f", but not in {own}; give another scheme"
        )
    for name in weights:
        others = scale_name(name), name.removesuffix("weight") + "bias"
        if "token_embd" in name or any(other in tensors for other in others):
            raise SchemeError(
                f"llama.cpp cannot apply the tensor scale of nvfp4 to {name}, which is an "
                "embedding or has a bias or a scale already; give it another scheme"
            )


def followed_by_scales(arrays: list[Any], places: Sequence[Place], value: Any) -> list[Any]:
    """Return the bytes for each of a weight's places, with any tensor scales after each."""
    if not (isinstance(value, QuantizedTensor) and value.scheme.tensor_scale):
        return arrays
    scale = value.parts["scale"].scale
    scales = (np.full(math.prod(place.shape[:-2]), scale, np.float32) for place in places)
    return [array for pair in zip(arrays, scales, strict=True) for array in pair]


def without_scales(
    stored: Mapping[str, TensorInfo], source: str
) -> tuple[dict[str, TensorInfo], dict[str, str]]:
    """Return a file's tensors without the tensor scales, and the name of each weight's scale."""
    tensors, scales = dict(stored), {}
    for name, info in stored.items():
        if info.scheme is None or info.scheme.preset != NVFP4:
            continue
        if (scale := tensors.pop(scale_name(name), None)) is None:
            continue
        scales[name], count = scale.name, math.prod(info.shape[:-2])
        if scale.scheme or scale.size != count:
            raise FileFormatError(f"{source} is damaged: {scale.name} must hold {count} floats")
        if count > 1:  # Each row gets the scale of its expert.
            scheme = get_scheme("fp4_e2m1-g16", scale_dtype=get_scheme("fp8_e4m3-row"))
            tensors[name] = replace(info, scheme=scheme)
    return tensors, scales


def scaled(
    q: QuantizedTensor, info: TensorInfo, scales: NDArray[Any], rows: range | None
) -> QuantizedTensor:
    """Put the stored scales in a weight, or in these rows of it."""
    assert info.scheme is not None
    blocks, storage = q.parts["scale"], info.scheme.parts["scale"]
    assert storage is not None
    own = scales.astype(np.float32).ravel()
    if own.size > 1:
        rows = range(info.rows) if rows is None else rows
        own = own[np.arange(rows.start, rows.stop) // info.shape[-2]]
    parts = {"scale": own.reshape(storage.scale_shape(blocks.shape))}
    blocks = replace(blocks, scheme=storage, parts=parts)
    return replace(q, scheme=info.scheme, parts={"scale": blocks})
