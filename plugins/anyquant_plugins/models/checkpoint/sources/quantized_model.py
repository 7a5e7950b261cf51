"""Presenting a quantized model in memory as a ``Checkpoint``, so that exporters can write it."""

from pathlib import Path

from anyquant.common.arrays import Array
from anyquant.storage.saving import tensor_info
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.checkpoint.sources.static_scales import scale_tensors
from anyquant_plugins.models.frameworks.adapter import (
    LayerInfo,
    ModelAdapter,
    Quantization,
    Tied,
    role_of_kind,
)
from anyquant_plugins.models.frameworks.layer_choice import BARE_KINDS


def _exported(adapter: ModelAdapter) -> tuple[dict[str, LayerInfo], Quantization]:
    """Leave out the layers that stand for bare matrices, which runtimes need decoded."""
    layers = {name: own for name, own in adapter.layers().items() if own.kind not in BARE_KINDS}
    held = adapter.quantization()
    weights = {tied: q for tied, q in held.weights.items() if tied[0] in layers}
    sites = {at: own for at, own in held.activations.items() if at[0] in layers or at[1] != "input"}
    return layers, Quantization(weights, sites)


def packed_weights(adapter: ModelAdapter) -> dict[Tied, QuantizedTensor]:
    """Return the weights that are exported packed.

    Runtimes need floats for an embedding that is also the head, so that one is exported decoded.
    """
    layers, held = _exported(adapter)

    def is_decoded(tied: Tied) -> bool:
        rounds_inputs = any((name, "input") in held.activations for name in tied)
        return len(tied) > 1 and layers[tied[0]].kind == "embedding" and not rounds_inputs

    return {tied: q for tied, q in held.weights.items() if not is_decoded(tied)}


def read_model(adapter: ModelAdapter, name: str, folder: Path) -> tuple[Checkpoint, set[str]]:
    """Return the model's tensors, and the names of those that only repeat a tied one.

    The model's config files are written to ``folder``, which must outlive the result.
    """
    layers, quantization = _exported(adapter)
    values: dict[str, Array | QuantizedTensor] = dict(adapter.float_tensors())
    packed = packed_weights(adapter)
    for tied, q in quantization.weights.items():
        values[f"{tied[0]}.weight"] = q if tied in packed else q.dequantize(layers[tied[0]].dtype)
    for site, activation in quantization.activations.items():
        if activation.params is not None:
            values |= scale_tensors(site, activation.scheme, activation.params)
    repeated = {
        f"{module}.weight": (
            values[f"{layer.tied[0]}.weight"]
            if layer.tied in quantization.weights
            else adapter.matrix(module)
        )
        for module, layer in layers.items()
        if len(layer.tied) > 1 and f"{module}.weight" not in values
    }
    values |= repeated
    tensors = {key: tensor_info(key, value) for key, value in values.items()}
    sites = quantization.activations.items()
    adapter.write_config(folder)
    checkpoint = Checkpoint(
        Source(name, folder),
        "anyquant",
        tensors,
        values.__getitem__,
        nbytes=sum(info.nbytes for key, info in tensors.items() if key not in repeated),
        activations={module: own.scheme for (module, slot), own in sites if slot == "input"},
        kv_cache={module: own.scheme for (module, slot), own in sites if slot != "input"},
        roles={f"{module}.weight": role_of_kind(layers[module].kind) for module, *_ in packed},
    )
    return checkpoint, set(repeated)
