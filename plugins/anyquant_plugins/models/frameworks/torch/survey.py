"""Finds a model's layers, their tied weights, and the reasons why some cannot be quantized."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

import anyquant as aq
from anyquant.common.arrays import LARGEST_VALUE, dtype_name
from anyquant_backends.torch.internals import parameters_of
from anyquant_plugins.models.frameworks.adapter import LayerInfo
from anyquant_plugins.models.frameworks.torch.forwards import is_bypassed
from anyquant_plugins.models.frameworks.torch.kinds import kind_of, weight_of
from anyquant_plugins.models.frameworks.torch.layers import cache_argument, quantizer_of
from anyquant_plugins.models.frameworks.torch.projections import Projection, matrices_of, modules_of
from anyquant_plugins.models.frameworks.torch.structure import by_parent


def check_built(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise aq.DTypeError(f"{name} has no values; run a model with lazy modules once first")


def check_loaded(model: nn.Module) -> None:
    check_built(model)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise aq.DTypeError(f"{name} has no values; load all of the model's weights first")


def address_of(tensor: Tensor) -> int:
    """Return the address of a tensor's data or, on the meta device, its identity."""
    return id(tensor) if tensor.is_meta else tensor.data_ptr()


def untie(model: nn.Module, head: str) -> ExitStack:
    """Give a head a weight apart from the embedding's. Closing the result ties them again."""
    layer, undo = model.get_submodule(head), ExitStack()
    undo.callback(setattr, layer, "weight", weight := weight_of(layer))
    layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    for module in model.modules():  # transformers would tie them again from these two records.
        config: Any = getattr(module, "config", None)
        if getattr(config, "tie_word_embeddings", False):
            undo.callback(setattr, config, "tie_word_embeddings", True)
            config.tie_word_embeddings = False
        ties = getattr(module, "all_tied_weights_keys", None) or {}
        for name in [name for name in ties if f".{head}.weight".endswith(f".{name}")]:
            undo.callback(ties.update, {name: ties.pop(name)})
    return undo


def find_layers(model: nn.Module) -> dict[str, LayerInfo]:
    modules = modules_of(model)
    kinds = {name: kind for name, module in modules.items() if (kind := kind_of(module))}
    owners, users, heads = defaultdict(list), defaultdict(list), set()
    adapters = {id(part) for module in modules.values() for part in _adapters_of(module)}
    for name, module in modules.items():
        if name in kinds:
            owners[_weight_key(module)].append(name)
        for own, parameter in module.named_parameters(recurse=False):
            if own not in (["weight"] if name in kinds else matrices_of(module).values()):
                users[address_of(parameter)].append(f"{name}.{own}".lstrip("."))
        for getter in ("get_output_embeddings", "get_classifier"):  # The second is timm's.
            if hasattr(module, getter):
                heads.add(id(getattr(module, getter)()))

    ties = {key: tuple(names) for key, names in owners.items()}
    obstacles = {
        key: _shared_obstacle([modules[name] for name in names], users.get(key))
        for key, names in owners.items()
    }
    layers = {}
    for name, kind in kinds.items():
        module, key = modules[name], _weight_key(modules[name])
        weight, packed = parameters_of(module).get("weight"), quantizer_of(module, "weight")
        like = getattr(packed, "like", weight)
        parent, _, own = name.rpartition(".")
        if isinstance(module, Projection):
            kind = "recurrent" if module.is_recurrent else "projection"
        layers[name] = LayerInfo(
            kind,
            "float32" if like is None else dtype_name(like.dtype),
            ties[key],
            head=id(module) in heads,
            bypassed=is_bypassed(modules[parent], own),
            obstacle=obstacles[key],
            adapter=id(module) in adapters,
        )
    return layers


def find_other_weights(model: nn.Module) -> list[str]:
    return [
        f"{name}.{own}".lstrip(".")
        for name, module in model.named_modules()
        if not kind_of(module) and not isinstance(module, nn.LayerNorm | nn.RMSNorm)
        for own, parameter in module.named_parameters(recurse=False)
        if ("weight" in own or "proj" in own) and sum(size > 1 for size in parameter.shape) > 1
        if own not in matrices_of(module).values()
    ]


def find_attention(model: nn.Module) -> list[str]:
    config = getattr(model, "config", None)
    if any(getattr(config, flag, False) for flag in ("is_encoder_decoder", "add_cross_attention")):
        return []  # Their attention modules unpack a pair of caches, which bypasses our wrapper.
    names = [
        name
        for name, module in model.named_modules()
        if "attention" in type(module).__name__.lower() and cache_argument(module)
    ]
    inside = by_parent(names)
    return [name for name in names if inside[name] == [name]]


def _adapters_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules that peft has added to this one in order to train them."""
    for name in getattr(type(module), "adapter_layer_names", ()):
        if isinstance(holder := getattr(module, name, None), nn.Module):
            yield from holder.modules()


def _weight_key(module: nn.Module) -> int:
    """Return a key that tied layers share, even if they are two parameters over one memory."""
    weight = parameters_of(module).get("weight")
    if weight is not None and weight.numel():
        return address_of(weight)
    packed = quantizer_of(module, "weight")
    return id(module if packed is None else packed)


def _view(module: nn.Module) -> object:
    weight = parameters_of(module).get("weight")
    return weight is not None and (weight.shape, weight.stride(), kind_of(module) == "conv1d")


def _shared_obstacle(tied: list[nn.Module], other_uses: list[str] | None) -> str | None:
    if obstacle := next(filter(None, map(_obstacle, tied)), None):
        return obstacle
    if other_uses:
        return f"its weight is also used as {other_uses[0]}"
    if len(set(map(_view, tied))) > 1:
        return "it shares its weight with a layer that reads it in another shape"
    return None


def _obstacle(module: nn.Module) -> str | None:
    weight = parameters_of(module).get("weight")
    if weight is None:
        return "its weight is computed, for example by a parametrization; remove that first"
    if type(weight) is not nn.Parameter or dtype_name(weight.dtype) not in LARGEST_VALUE:
        kind = type(weight).__name__
        return f"its weight is a {kind} of {weight.dtype}, not a plain float Parameter"
    if weight.numel() == 0:
        return "its weight is empty"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites its weight at every call"
    return None
