"""Reads the FP8 and NVFP4 checkpoints of NVIDIA's ModelOpt."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

import anyquant as aq
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.low_floats.block_fp8 import fp8_layer
from anyquant_plugins.models.formats.packed.fields import CODES, SCALE, TENSOR_SCALE, Field
from anyquant_plugins.models.formats.packed.layers import (
    Layer,
    checkpoint_of,
    matrix_info,
    read_array,
    stored_layer,
)
from anyquant_plugins.models.policy.layers import module_name

# Each algorithm maps to the scheme of its dynamic inputs, or to None if it has none.
_ALGORITHMS = {
    "FP8": None,
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_e4m3-row",
    "FP8_PB_WO": None,
    "NVFP4": None,
    "W4A16_NVFP4": None,
    "MIXED_PRECISION": None,
}
_NVFP4 = (
    Field("", CODES, "uint8"),
    Field("_scale", SCALE, "float8_e4m3fn"),
    Field("_scale_2", TENSOR_SCALE),
)
_CACHE_SCALE = re.compile(r"(.*)\.[kv]_proj(\.[kv]_scale)")
_TILE = (128, 128)


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = source.quantization
    if not isinstance(config, dict) or not str(config.get("quant_method")).startswith("modelopt"):
        return None
    settings = config.get("quantization", config)
    algorithm = settings.get("quant_algo") if isinstance(settings, dict) else None
    unread = [n for n in source.arrays if n.endswith((".pre_quant_scale", ".k_bias", ".v_bias"))]
    if str(algorithm).upper() not in _ALGORITHMS or unread:
        raise aq.FileFormatError(
            f"{source.name} has ModelOpt's {unread[0] if unread else algorithm!r}, which anyquant "
            f"cannot read; it reads {', '.join(_ALGORITHMS)}"
        )
    layers, inputs, cached = {}, dict[str, aq.Scheme | None](), []
    for name in source.arrays:
        with naming(f"{source.name}: {name}"):
            if match := _CACHE_SCALE.fullmatch(name):
                layers[match[1] + match[2]] = _number(source, name, match[1] + match[2])
                cached.append(match[1])
            elif name.endswith(("_scale", "_scale_2")) and not name.endswith("input_scale"):
                source.stored(name.rpartition("_scale")[0])  # This raises if it has no weight.
            elif f"{name}_scale" in source.arrays or _holds_codes(source.stored(name)):
                layers[name] = _layer(source, name)
    for name, layer in list(layers.items()):
        module, scheme = module_name(name), layer.info.scheme
        if scheme is not None and f"{module}.input_scale" in source.arrays:
            inputs[module] = scheme if scheme.tensor_scale else aq.Scheme(scheme.element)
            if scheme.tensor_scale:  # Other formats store the reciprocal, under this name.
                ours = f"{module}.input_global_scale"
                layers[ours] = _number(source, f"{module}.input_scale", ours, -1)
        elif scheme is not None and (dynamic := _ALGORITHMS[str(algorithm).upper()]):
            inputs[module] = aq.get_scheme(dynamic)
    is_fp8 = str(settings.get("kv_cache_quant_algo") or "FP8").upper() == "FP8"
    kv_cache = {module: aq.get_scheme("fp8_e4m3") if is_fp8 else None for module in cached}
    return replace(checkpoint_of(source, "modelopt", layers), activations=inputs, kv_cache=kv_cache)


def _holds_codes(info: TensorInfo) -> bool:
    return info.name.endswith(".weight") and info.dtype in ("uint8", "float8_e4m3fn")


def _layer(source: Source, name: str) -> Layer:
    codes = matrix_info(source, name, ("uint8", "float8_e4m3fn"))
    if codes.dtype != "uint8":
        return fp8_layer(source, name, f"{name}_scale", _TILE)
    shape = codes.shape[0], 2 * codes.shape[1]
    info = TensorInfo(name, shape, source.model_dtype, aq.get_scheme("nvfp4"))
    return stored_layer(source, name, info, _NVFP4)


def _number(source: Source, stored: str, name: str, power: int = 1) -> Layer:
    """Return a static scale under the name that anyquant reads it by."""
    if source.stored(stored).size != 1:
        raise aq.FileFormatError(f"{source.name}: {stored} must be a single number")

    def read(_: object) -> Any:
        with np.errstate(all="ignore"):
            return read_array(source, stored).astype(np.float32).reshape(1) ** power

    return Layer(TensorInfo(name, (1,), "float32"), [stored], read)
