"""Reads a model folder whose ``quant_method`` is "fp8"."""

import dataclasses
from typing import Any

import anyquant as aq
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.packed.fields import CODES, SCALE, Field
from anyquant_plugins.models.formats.packed.layers import FLOATS, Layer, checkpoint_of, stored_layer
from anyquant_plugins.models.policy.layers import module_name

_ELEMENTS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_EXPONENTS = ("float8_e8m0fnu", "uint8")
_USUAL_TILE = [128, 128]


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = source.quantization
    if not isinstance(config, dict) or config.get("quant_method") != "fp8":
        return None
    arrays, tile, layers = source.arrays, _tile(source, config), {}
    for name, scale in _scale_names(source).items():
        with naming(f"{source.name}: {name}"):
            layers[name] = fp8_layer(source, name, scale, tile)
    checkpoint = checkpoint_of(source, "block-fp8", layers)

    static = config.get("activation_scheme") == "static"
    inputs = {module_name(n): _input_scheme(layers[n].info, static, config) for n in layers}
    for module in inputs if static else ():
        if f"{module}.input_scale" not in arrays:
            inputs[module] = None
    cached = [name.removesuffix(".k_scale") for name in arrays if name.endswith(".k_scale")]
    kv_cache = dict.fromkeys(cached, aq.get_scheme("fp8_e4m3"))
    return dataclasses.replace(checkpoint, activations=inputs, kv_cache=dict(kv_cache))


def fp8_layer(source: Source, name: str, scale: str, tile: tuple[int, int]) -> Layer:
    """Return a weight of FP8 codes, whose scales are per tile, row, expert or tensor."""
    codes, scales = source.stored(name), source.stored(scale)
    info = TensorInfo(name, codes.shape, source.model_dtype, _scheme(codes, scales, tile))
    layout = [Field(name, CODES, codes.dtype), Field(scale, SCALE, scales.dtype)]
    return stored_layer(source, "", info, layout, is_checked=True)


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
    if scale.dtype not in FLOATS + _EXPONENTS:
        raise aq.FileFormatError(f"anyquant cannot read scales of dtype {scale.dtype}")
    storage = "e8m0" if scale.dtype in _EXPONENTS else scale.dtype
    tiled = aq.get_scheme(aq.Scheme(aq.get_format(weight.dtype), tile), scale_dtype=storage)
    *stack, rows, _ = weight.shape
    if stack and scale.shape in ((*stack,), (*stack, 1, 1)):  # Each expert has one scale.
        return dataclasses.replace(tiled, block=(rows, None))
    grid = tiled.scale_shape(weight.shape)
    if scale.shape == grid or (not stack and scale.shape == (grid[0], 1, grid[1], 1)):
        return tiled
    if scale.size == 1:
        return dataclasses.replace(tiled, block=None)
    if scale.shape in ((*stack, rows), (*stack, rows, 1)):
        return dataclasses.replace(tiled, block=(None,))
    raise aq.FileFormatError(
        f"{scale.name} has shape {scale.shape}, but tiles of {tile[0]}x{tile[1]} on "
        f"{weight.shape} imply {grid}"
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
