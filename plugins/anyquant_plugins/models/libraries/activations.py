"""Reads how a checkpoint rounds its layers' inputs and its KV cache, for a Torch model."""

import math
from collections.abc import Mapping, Sequence

import torch

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import Layer
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.frameworks.adapter import Activation
from anyquant_plugins.models.frameworks.torch.layers import attach
from anyquant_plugins.models.frameworks.torch.quantizers import Rounder
from anyquant_plugins.models.libraries.streamed_weights import read_tensor
from anyquant_plugins.models.policy.layers import Site, module_name

Modules = Mapping[str, Sequence[str]]  # The model's layers that each stored layer is loaded into.


def modules_of(layers: Mapping[str, Layer]) -> Modules:
    return {module_name(name): [layer.module] for name, layer in layers.items()}


def round_activations(
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    layers: Mapping[str, Layer],
    device: torch.device,
) -> None:
    for (path, slot), activation in activations_of(checkpoint, modules_of(layers)).items():
        attach(model.get_submodule(path), slot, Rounder.of(activation, device))


def parents_of(modules: Modules) -> dict[str, str]:
    """Map the checkpoint's name for each layer's parent, such as an attention, to the model's."""
    return {
        name.rpartition(".")[0]: own[0].rpartition(".")[0] for name, own in modules.items() if own
    }


def activations_of(checkpoint: Checkpoint, modules: Modules) -> dict[Site, Activation]:
    sites = {
        (module, "input"): _activation(checkpoint, f"{name}.input", scheme)
        for name, scheme in checkpoint.activations.items()
        for module in modules.get(name, ())
    }
    parents = parents_of(modules)
    for name, scheme in checkpoint.kv_cache.items():
        if name not in parents:
            raise aq.CheckpointError(f"{name} has KV-cache scales, but is not an attention module")
        for slot in "kv":
            sites[parents[name], slot] = _activation(checkpoint, f"{name}.{slot}", scheme)
    return sites


def _activation(checkpoint: Checkpoint, stem: str, scheme: aq.Scheme | None) -> Activation:
    """Return how a site is rounded. ``stem`` starts the names of its static scales."""
    if scheme is None:
        raise aq.CheckpointError(
            f"{checkpoint.source.name} quantizes {stem} in a way that anyquant cannot reproduce"
        )
    if scheme.tensor_scale is not None:
        name = f"{stem}_global_scale"
        if not 2.0**-126 <= (reciprocal := _number(checkpoint, name)) < math.inf:
            raise aq.FileFormatError(
                f"{checkpoint.source.name}: {name} is {reciprocal}, not a positive number"
            )
        return Activation(scheme, aq.Params(1 / reciprocal))
    if not scheme.per_tensor:
        return Activation(scheme)
    parts = [_number(checkpoint, f"{stem}_{part}") for part in scheme.parts]
    return Activation(scheme, aq.Params(*parts))


def _number(checkpoint: Checkpoint, name: str) -> float:
    if name not in checkpoint.tensors or checkpoint.tensors[name].size != 1:
        raise aq.FileFormatError(
            f"{checkpoint.source.name} lacks {name}, which must be a single number"
        )
    return read_tensor(checkpoint, name, "cpu").item()
