"""Reads the MXFP4 experts of gpt-oss, whose ``quant_method`` is "mxfp4"."""

import anyquant as aq
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.packed.fields import CODES, SCALE, Field
from anyquant_plugins.models.formats.packed.layers import (
    check_array,
    checkpoint_of,
    matrix_info,
    stored_layer,
    with_inputs_first,
)
from anyquant_plugins.models.policy.layers import Role

_LAYOUT = Field("_blocks", CODES, "uint8"), Field("_scales", SCALE, "uint8")
_BLOCK = 32


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = source.quantization
    if not isinstance(config, dict) or config.get("quant_method") != "mxfp4":
        return None
    layers, suffixes = {}, tuple(field.suffix for field in _LAYOUT)
    for name in dict.fromkeys(n.rpartition("_")[0] for n in source.arrays if n.endswith(suffixes)):
        with naming(f"{source.name}: {name}"):
            grid = matrix_info(source, f"{name}_scales", ["uint8"], axes=3).shape
            check_array(source, f"{name}_blocks", ArraySpec("uint8", (*grid, _BLOCK // 2)))
            shape = (*grid[:-1], grid[-1] * _BLOCK)
            info = TensorInfo(name, shape, source.model_dtype, aq.get_scheme("mxfp4"))
            layers[name] = stored_layer(source, name, info, _LAYOUT, is_checked=True)
    checkpoint = checkpoint_of(source, "mxfp4", layers)
    return with_inputs_first(checkpoint, dict.fromkeys(layers, Role.TRANSPOSED_EXPERTS))
