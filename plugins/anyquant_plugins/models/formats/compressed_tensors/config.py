"""Builds the ``quantization_config`` entry of config.json from a plan."""

import json
import re
from collections.abc import Iterable
from typing import Any

from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.compressed_tensors import (
    arguments,
    in_transformers,
    transforms,
)
from anyquant_plugins.models.libraries.transformers.description import pattern_of
from anyquant_plugins.models.policy.layers import Role, module_name

# These linear layers may share the embedding's weight, and so be absent from the checkpoint.
_TIED_HEADS = (
    r"re:(.*\.)?(lm_head|lm_head\.decoder|predictions\.decoder|vocab_projector"
    r"|generator_lm_head|output_projection)$"
)
_ROOT_TIED_HEADS = ("lm_head", "proj_out", "decoder")


def quantization_config(plan: Plan) -> dict[str, Any]:
    groups = layer_groups(plan)
    described = [
        {"targets": _targets(plan, layers, len(groups) == 1), **_description(plan, layers[0])}
        for layers in groups
    ]
    storages = {group["format"] for group in described}
    rotations = {
        transforms.group_name(transform): transforms.described(
            transform, _named_targets(plan, layers)
        )
        for transform, layers in transforms.layer_groups(plan).items()
    }
    # With several groups, transformers would decode every layer by the first one's scheme.
    decodes = len(groups) == 1 and in_transformers.needs_decoding(plan)
    return {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(described)},
        "ignore": _ignored(plan),
        "kv_cache_scheme": plan.kv_cache and arguments.kv_cache_arguments(plan.kv_cache),
        **({"dequantize": True} if decodes else {}),
        **({"transform_config": {"config_groups": rotations}} if rotations else {}),
    }


def is_our_config(config: object) -> bool:
    """Return whether the config has the keys, in order, that anyquant writes.

    This identifies the output of version 0.1.0. Other tools add a ``version`` and sort the keys.
    """
    keys = "quant_method format quantization_status config_groups ignore kv_cache_scheme"
    return isinstance(config, dict) and list(config) == keys.split()


def layer_groups(plan: Plan) -> list[list[TensorInfo]]:
    """Group the quantized layers that share one entry of ``config_groups``."""
    groups: dict[str, list[TensorInfo]] = {}
    for info in plan.quantized:
        groups.setdefault(json.dumps(_description(plan, info)), []).append(info)
    return list(groups.values())


def _description(plan: Plan, info: TensorInfo) -> dict[str, Any]:
    scheme = arguments.scheme_of(info).plain
    inputs = plan.activations and arguments.activation_arguments(plan.activations.plain, scheme)
    return {
        "weights": arguments.weight_arguments(scheme),
        "input_activations": inputs,
        "output_activations": None,
        "format": arguments.storage_of(scheme, plan.activations),
    }


def _targets(plan: Plan, layers: list[TensorInfo], only_group: bool) -> list[str]:
    """Return the class names and patterns by which a config group selects its layers."""
    if only_group:
        embeddings = [info.name for info in layers if plan.roles[info.name] is Role.EMBEDDING]
        # vLLM's output head is not one of its linear layers, so "Linear" misses it.
        heads = _named_targets(plan, [i for i in layers if plan.roles[i.name] is Role.HEAD])
        return ["Linear", *(_suffix_pattern(module_name(name)) for name in embeddings), *heads]
    # No group targets "Linear" here, because a runtime could apply that group to its fused layers.
    return _named_targets(plan, layers)


def _named_targets(plan: Plan, layers: list[TensorInfo]) -> list[str]:
    """Return patterns for the layers, each by the shortest suffix that no other module has."""
    if not layers:
        return []
    own = {info.name for info in layers}
    others = _module_names(plan, (info.name for info in plan.tensors if info.name not in own))
    taken = {suffix for name in others for suffix in _suffixes(name)}
    targets = [
        next((_suffix_pattern(suffix) for suffix in _suffixes(name) if suffix not in taken), name)
        for name in _module_names(plan, (info.name for info in layers))
    ]
    return list(dict.fromkeys(targets))


def _module_names(plan: Plan, tensors: Iterable[str]) -> list[str]:
    """Return the tensors' modules by their stored names, and by those that transformers gives."""
    known, names = in_transformers.architecture(plan).tensors, []
    for tensor in tensors:
        names += [module_name(tensor), *(known[tensor].modules if tensor in known else ())]
    return names


def _ignored(plan: Plan) -> list[str]:
    """Return patterns for the unquantized modules that a runtime might treat as Linear layers."""
    kept = [
        name
        for name, info in plan.checkpoint.tensors.items()
        if name in plan.kept and name.endswith("weight") and len(info.shape) == 2
    ]
    quantized = _module_names(plan, (info.name for info in plan.quantized))
    taken = {suffix for name in quantized for suffix in _suffixes(name)}
    heads = [name for name in _ROOT_TIED_HEADS if name not in quantized]
    if not any(re.match(_TIED_HEADS[3:], name) for name in quantized):
        heads.append(_TIED_HEADS)
    tied = [
        name
        for part in in_transformers.architecture(plan).parts
        for name in part.tied
        if name not in heads and not re.match(_TIED_HEADS[3:], name)
    ]
    taken |= set(map(pattern_of, taken))
    patterns = []
    for name in [*_module_names(plan, kept), *tied]:
        # Runtimes rename module prefixes, so the shortest unambiguous suffix is listed too.
        distinct = [suffix for suffix in _suffixes(name) if suffix not in taken]
        patterns += [_suffix_pattern(suffix) for suffix in distinct[:1]]
    return list(dict.fromkeys([*heads, *map(module_name, kept), *patterns]))


def _suffixes(name: str) -> list[str]:
    """Return the dotted suffixes of a module name, shortest first.

    A bare index is left out, because it would match whole transformer blocks.
    """
    parts = name.split(".")
    suffixes = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return [suffix for suffix in suffixes if not suffix.isdecimal() and suffix != "*"]


def _suffix_pattern(suffix: str) -> str:
    """A ``*`` in the suffix stands for any index."""
    return rf"re:(.*\.)?{re.escape(suffix)}$".replace(r"\*", r"\d+")
