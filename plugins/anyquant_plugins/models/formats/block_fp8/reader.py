"""Reads a model folder whose ``quant_method`` is "fp8"."""

import dataclasses
import math
from typing import Any

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.policy.layers import module_name

_ELEMENTS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_FLOATS = ("float32", "bfloat16", "float16")
_EXPONENTS = ("float8_e8m0fnu", "uint8")
_USUAL_TILE = [128, 128]


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = source.quantization
    if not isinstance(config, dict) or config.get("quant_method") != "fp8":
        return None
    arrays, tile = source.arrays, _tile(source, config)
    tensors = {name: source.stored(name) for name in arrays}
    scales = _scale_names(source)
    for name, scale in scales.items():
        with naming(f"{source.name}: {name}"):
            scheme = _scheme(tensors[name], tensors.pop(scale), tile)
        tensors[name] = TensorInfo(name, tensors[name].shape, source.model_dtype, scheme)

    def read(name: str, rows: range | None = None) -> Array | aq.QuantizedTensor:
        values = arrays[name].read(name, rows)
        if name not in scales:
            return values
        with naming(f"{source.name}: {name}"):
            return _tensor(tensors[name], values, arrays[scales[name]].read(scales[name]), rows)

    static = config.get("activation_scheme") == "static"
    inputs = {module_name(name): _input_scheme(tensors[name], static, config) for name in scales}
    for module in inputs if static else ():
        if f"{module}.input_scale" not in tensors:
            inputs[module] = None
    cached = [name.removesuffix(".k_scale") for name in arrays if name.endswith(".k_scale")]
    return Checkpoint(
        source,
        "block-fp8",
        tensors,
        read,
        sum(shard.size for shard in source.shards),
        inputs,
        dict.fromkeys(cached, aq.get_scheme("fp8_e4m3")),
        read if all(_can_read_by_rows(tensors[name]) for name in scales) else None,
    )


def _tile(source: Source, config: dict[str, Any]) -> tuple[int, int]:
    match config.get("weight_block_size") or _USUAL_TILE:
        case [int(height), int(width)] if min(height, width) > 0:
            return height, width
        case other:
            raise aq.FileFormatError(
                f"{source.name}: weight_block_size is {other!r}, not two positive integers"
            )


def _scale_names(source: Source) -> dict[str, str]:
    """Map each quantized weight to the name of its scale.

    Every scale multiplies the codes, even one whose name ends in ``_inv``.
    """
    scales = {}
    for name in source.arrays:
        spellings = [f"{name}_scale_inv", f"{name}_scale", f"{module_name(name)}.scale"]
        scale = next((spelling for spelling in spellings if spelling in source.arrays), None)
        dtype = source.stored(name).dtype
        if scale and (dtype in _ELEMENTS or dtype.endswith("int8") or scale == spellings[0]):
            scales[name] = scale
        elif dtype in _ELEMENTS:
            raise aq.FileFormatError(f"{source.name}: {name} is FP8, but {spellings[0]} is missing")
        elif name.endswith("_scale_inv") and name.removesuffix("_scale_inv") not in source.arrays:
            raise aq.FileFormatError(f"{source.name}: {name} is the scale of a missing weight")
    return {name: scale for name, scale in scales.items() if name not in scales.values()}


def _scheme(weight: TensorInfo, scale: TensorInfo, tile: tuple[int, int]) -> aq.Scheme:
    if weight.dtype not in _ELEMENTS or len(weight.shape) < 2 or not weight.size:
        raise aq.FileFormatError(f"expected an FP8 matrix, not {weight.dtype} {weight.shape}")
    if scale.dtype not in _FLOATS + _EXPONENTS:
        raise aq.FileFormatError(f"anyquant cannot read scales of dtype {scale.dtype}")
    storage = "e8m0" if scale.dtype in _EXPONENTS else scale.dtype
    tiled = aq.get_scheme(aq.Scheme(aq.get_format(weight.dtype), tile), scale_dtype=storage)
    *stack, rows, _ = weight.shape
    if stack and scale.shape in ((*stack,), (*stack, 1, 1)):  # Each expert has one scale.
        return dataclasses.replace(tiled, block=(rows, None))
    if scale.shape == tiled.scale_shape(weight.shape):
        return tiled
    if scale.size == 1:
        return dataclasses.replace(tiled, block=None)
    if scale.shape in ((*stack, rows), (*stack, rows, 1)):
        return dataclasses.replace(tiled, block=(None,))
    raise aq.FileFormatError(
        f"{scale.name} has shape {scale.shape}, but tiles of {tile[0]}x{tile[1]} on "
        f"{weight.shape} imply {tiled.scale_shape(weight.shape)}"
    )


def _input_scheme(info: TensorInfo, static: bool, config: dict[str, Any]) -> aq.Scheme | None:
    """Return the scheme of a layer's input, or None if anyquant cannot reproduce it.

    Static inputs have one scale. Dynamic inputs have one per token and per column of tiles.
    """
    assert info.scheme is not None
    if static:
        return aq.Scheme(info.scheme.element)
    if config.get("scale_fmt") == "ue8m0":  # Runtimes round these scales up by their own rule.
        return None
    return aq.Scheme(info.scheme.element, info.scheme.block_shape(info.shape)[-1:])


def _can_read_by_rows(info: TensorInfo) -> bool:
    """Return whether the tiles stay whole when the leading axes are flattened into rows."""
    assert info.scheme is not None
    height = info.scheme.block_shape(info.shape)[-2]
    return math.prod(info.shape[:-2]) == 1 or info.shape[-2] % (height or 1) == 0


def _tensor(
    info: TensorInfo, values: Array, scale: Array, rows: range | None
) -> aq.QuantizedTensor:
    scheme = info.scheme
    assert scheme is not None
    if isinstance(scheme.scale_dtype, aq.PowerOfTwo):
        scale = aq.decode(scale.view("uint8"), scheme.scale_dtype)
    scale = scale.reshape(scheme.scale_shape(info.shape))
    if rows is not None and (height := scheme.block_shape(info.shape)[-2]):
        scale = scale.reshape(-1, scale.shape[-1])[rows.start // height : -(-rows.stop // height)]
    return aq.QuantizedTensor.from_codes(values.view("uint8"), scheme, aq.Params(scale), info.dtype)
