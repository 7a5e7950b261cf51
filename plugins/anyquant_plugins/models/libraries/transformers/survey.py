"""Describes an architecture by building it on the meta device, where it takes no memory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers as hf
from torch import nn

from anyquant_plugins.models.frameworks.adapter import role_of_kind
from anyquant_plugins.models.frameworks.torch.kinds import kind_of
from anyquant_plugins.models.libraries import failing_as
from anyquant_plugins.models.libraries.transformers import internals
from anyquant_plugins.models.libraries.transformers.description import Description, pattern_of
from anyquant_plugins.models.libraries.transformers.empty_model import (
    build_empty,
    model_class,
    parse_config,
)
from anyquant_plugins.models.libraries.transformers.placement import Placement, Placer
from anyquant_plugins.models.policy.layers import Role

_ROUTER_CLASS = re.compile(r"Router|Gating$|MoE?Gate$", re.IGNORECASE)
_SIDE_ENTRANCE = re.compile(r"get_\w+_features|encode|decode")
# Earlier versions of transformers saved these buffers, which follow from the config.
_MASKS = (
    *(f"{module}.bias" for module in ("attn", "attention", "crossattention")),
    *(f"{module}.masked_bias" for module in ("attn", "attention")),
    "attn.causal_mask",
)
_POSITIONS = ("rotary_emb.inv_freq", "position_ids", "relative_position_index")


def describe_config(config: Mapping[str, Any], names: Iterable[str]) -> Description:
    model = build_empty(model_class(config), parse_config(config))
    with failing_as(f"transformers cannot place the tensors of {type(model).__name__}"):
        return describe(model, names)


def describe(model: hf.PreTrainedModel, names: Iterable[str]) -> Description:
    """Describe how an empty model loads the tensors with these names. This damages the model."""
    placer, state, ties = Placer(model), model.state_dict(), model.all_tied_weights_keys
    heads, prefix = _heads(model), f"{model.base_model_prefix}."

    def short(name: str) -> str:
        return pattern_of(name).removeprefix(prefix)

    placed = placer.placements(names)
    placements = [placement for placement in placed if state[placement.target].ndim > 1]
    roles = {placement.target: _role(model, placement, heads) for placement in placements}
    tied = [name for name in ties if isinstance(_owner(model, name), nn.Linear)]
    tied = [name for name in tied if name.endswith(".weight")]
    description = Description(
        tied=sorted(set(map(short, tied))),
        rebuilt=rebuilt_buffers(model),
        classes={type(model).__name__: any(_is_tied_head(model, *tie) for tie in ties.items())},
        ties_by_default=bool(getattr(model.config, "tie_word_embeddings", False)),
        bypasses_forward=_bypasses_forward(model),
        misreads_compressed=placer.misreads_compressed(placed),
        has_weight_buffers=any(
            n.endswith("weight") and n in state for n, _ in model.named_buffers()
        ),
        replaces_experts=any(map(internals.is_replaced_when_compressed, model.modules())),
    )
    # A head that is tied to the embedding is never quantized, but layers tied to each other are.
    shared = [name for tie in ties.items() if not _is_tied_head(model, *tie) for name in tie]
    read = _read_while_loading(model) | set(map(pattern_of, shared))
    for placement in placements:
        for stored, name in {short(name): name for name in placement.sources}.items():
            role = roles[placement.target]
            description.roles[stored] = role.name
            if role is Role.OTHER:
                continue
            if placement.merges_experts:
                description.merged.append(stored)
                continue
            if placement.converter is not None or not placer.renames_parts_alike(name):
                description.rearranged.append(stored)
            if (modules := list(map(short, placement.targets))) != [stored]:
                description.modules[stored] = modules
            if pattern_of(placement.target) in read:
                description.read.append(stored)
    return description


def rebuilt_buffers(model: hf.PreTrainedModel) -> list[str]:
    """Return the endings of the buffers that the model makes itself or ignores, and never loads."""
    state, buffers = model.state_dict(), dict(model.named_buffers())

    def has(names: Iterable[str], ending: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for name in names)

    # Models also ignore weights that other runtimes use, so only masks are taken on that ground.
    ignored = [mask for mask in _MASKS if internals.ignores_on_load(model, mask)]
    made = [ending for ending in (*_MASKS, *_POSITIONS) if has(buffers, ending)]
    return sorted(ending for ending in {*ignored, *made} if not has(state, ending))


def _owner(model: nn.Module, parameter: str) -> nn.Module:
    return model.get_submodule(parameter.rpartition(".")[0])


def _is_tied_head(model: nn.Module, *pair: str) -> bool:
    return sum(isinstance(_owner(model, name), nn.Embedding) for name in pair) == 1


def _heads(model: hf.PreTrainedModel) -> list[nn.Module]:
    """Return the layers that give logits or scores, which sit beside the base model."""
    beside = [] if model.base_model is model else list(model.children())
    return [*beside, getattr(model, "lm_head", model)]


def _role(model: hf.PreTrainedModel, placement: Placement, heads: list[nn.Module]) -> Role:
    path, _, own = placement.target.rpartition(".")
    module, parent = model.get_submodule(path), _owner(model, path)
    if placement.merges_experts:
        return Role.LINEAR
    if any(_ROUTER_CLASS.search(type(owner).__name__) for owner in (module, parent)):
        return Role.ROUTER if own == "weight" and module.weight.ndim == 2 else Role.OTHER
    if getattr(module, own).ndim == 3 and "Experts" in type(module).__name__:
        # Llama 4's experts hold (inputs, outputs), but have no attribute that says so.
        holds_transposed = getattr(module, "is_transposed", "Llama4" in type(module).__name__)
        transposes = "Transpose" in repr(placement.converter and placement.converter.operations)
        return Role.TRANSPOSED_EXPERTS if holds_transposed != transposes else Role.FUSED_EXPERTS
    if own != "weight" or (kind := kind_of(module)) is None:
        return Role.OTHER
    return Role.HEAD if kind == "linear" and module in heads else role_of_kind(kind)


def _bypasses_forward(model: hf.PreTrainedModel) -> bool:
    """compressed-tensors decodes the weights in a hook on the outermost ``forward``."""
    cls = type(model)
    generates_itself = getattr(cls, "generate", None) not in (None, hf.GenerationMixin.generate)
    encodes_first = model.config.is_encoder_decoder and model.can_generate()
    return bool(generates_itself or encodes_first or any(map(_SIDE_ENTRANCE.fullmatch, dir(cls))))


def _read_while_loading(model: hf.PreTrainedModel) -> set[str]:
    """Return the linear layers whose ``weight`` must exist when the model is initialized.

    A packed layer has no such parameter. This removes every layer's weight, and restores those
    whose absence makes the initialization fail.
    """
    patterns, removed = {}, defaultdict(list)
    internals.mark_as_loaded(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and "weight" in dict(module.named_parameters()):
            patterns[id(module)] = pattern_of(name)
            removed[pattern_of(name)].append((module, module.weight))
            del module.weight
    while True:
        try:
            with torch.device("meta"):
                model.initialize_weights()  # type: ignore[no-untyped-call]
        except AttributeError as error:
            if patterns.get(id(error.obj)) not in removed:
                raise
            for module, weight in removed.pop(patterns[id(error.obj)]):
                module.weight = weight
        else:
            return set(patterns.values()) - removed.keys()
