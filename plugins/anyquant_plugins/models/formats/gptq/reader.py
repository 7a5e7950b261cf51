"""Reads a model folder whose ``quant_method`` is "gptq" or "awq"."""

from collections.abc import Iterable
from typing import Any

import anyquant as aq
from anyquant.common.options import is_integer
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.gptq.layout import (
    AWQ,
    PLANAR,
    VERSIONS,
    gptq_layout,
)
from anyquant_plugins.models.formats.packed.layers import (
    FLOATS,
    Layer,
    checkpoint_of,
    matrix_info,
    ordered_layer,
    read_array,
    with_inputs_first,
)
from anyquant_plugins.models.policy.layers import module_name

_PARTS = (".qweight", ".qzeros", ".g_idx")
_UNBIASED, _BIAS_KEYS = ("llama", "mistral", "mixtral"), ("attention_bias", "mlp_bias")


def read_checkpoint(source: Source) -> Checkpoint | None:
    config = source.quantization
    method = str(config.get("quant_method")).lower() if isinstance(config, dict) else None
    if method not in ("gptq", "awq"):
        return None
    keys = ("checkpoint_format", "format") if method == "gptq" else ("version", "format")
    known = VERSIONS if method == "gptq" else ("gemm",)
    version = str(next(filter(None, map(config.get, keys)), known[0])).lower()
    version = "marlin" if config.get("is_marlin_format") else version
    if version not in known:
        raise aq.FileFormatError(
            f"{source.name} is {method} in the layout {version!r}, and anyquant reads only "
            + ", ".join(known)
        )
    layers = {}
    for module in dict.fromkeys(n.rpartition(".")[0] for n in source.arrays if n.endswith(_PARTS)):
        with naming(f"{source.name}: {module}"):
            layers[f"{module}.weight"] = _layer(source, module, config, version)
    checkpoint = checkpoint_of(source, method, layers)
    for name in _idle_biases(source, layers):
        del checkpoint.tensors[name]
    return with_inputs_first(checkpoint)


def _idle_biases(source: Source, layers: Iterable[str]) -> list[str]:
    """Return the biases of zeros that AutoGPTQ gave to layers which have none."""
    config = source.config or {}
    if config.get("model_type") not in _UNBIASED or any(map(config.get, _BIAS_KEYS)):
        return []
    names = (f"{module_name(name)}.bias" for name in layers)
    return [name for name in names if name in source.arrays and not read_array(source, name).any()]


def _layer(source: Source, module: str, config: dict[str, Any], version: str) -> Layer:
    """A model may mix widths and groups, so each layer's come from the shapes of its arrays."""
    scales = matrix_info(source, f"{module}.scales", FLOATS)
    (groups, outputs), is_awq = scales.shape, version not in VERSIONS
    rows, zero_words = (matrix_info(source, module + end, ["int32"]).shape for end in _PARTS[:2])
    stated, is_mixed = config.get("bits", config.get("w_bit")), bool(config.get("dynamic"))
    bits = 32 * zero_words[1] // outputs if is_mixed else stated
    if not is_integer(bits) or bits not in ((4,) if is_awq else range(2, 9)):
        raise aq.FileFormatError(f"anyquant cannot read codes of {bits!r} bits in this format")
    inputs = rows[0] if is_awq else 32 * rows[0] // bits
    if f"{module}.g_idx" in source.arrays:
        inputs = source.stored(f"{module}.g_idx").size
    size = config.get("group_size", config.get("q_group_size"))
    if is_mixed and not (is_integer(size) and size > 0 and -(-inputs // size) == groups):
        size = -1 if groups == 1 else inputs // groups
    if not is_integer(size) or not (size > 0 or size == -1):
        raise aq.FileFormatError(f"the config's group_size is {size!r}")
    if (is_awq and outputs % 8) or (
        (bits in (5, 6, 7) or version == PLANAR) and (inputs % 32 or outputs % 32)
    ):
        raise aq.FileFormatError(f"{outputs} outputs of {inputs} inputs do not fill whole words")
    is_symmetric = (
        not is_awq and config.get("sym", True) and "'sym'" not in str(config.get("dynamic"))
    )
    element = aq.Int(bits, signed=bool(is_symmetric))
    scheme = aq.get_scheme(
        aq.Scheme(element, (None if size == -1 else size,)), scale_dtype=scales.dtype
    )
    dtype = (
        source.model_dtype if {"dtype", "torch_dtype"} & {*(source.config or ())} else scales.dtype
    )
    info = TensorInfo(f"{module}.weight", (outputs, inputs), dtype, scheme)
    layout = AWQ if is_awq else gptq_layout(bits, version)
    return ordered_layer(source, module, info, layout, f"{module}.g_idx")
