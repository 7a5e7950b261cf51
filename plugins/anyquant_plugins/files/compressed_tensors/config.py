"""The ``quantization_config``, derived from the tensors that are written."""

import json
import re
from typing import Any

from anyquant.extend import Plan, Role, TensorInfo, module_name
from anyquant_plugins.files.compressed_tensors import arguments

# Linear layers that share the embedding's weight, and so may be in no file.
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
    return {
        "quant_method": "compressed-tensors",
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(described)},
        "ignore": _ignored(plan, [module_name(info.name) for info in plan.quantized]),
        "kv_cache_scheme": plan.kv_cache and arguments.kv_cache_arguments(plan.kv_cache),
    }


def is_our_config(config: object) -> bool:
    """Whether version 0.1.0 wrote this. Other tools add a ``version``, and sort the keys."""
    keys = "quant_method format quantization_status config_groups ignore kv_cache_scheme"
    return isinstance(config, dict) and list(config) == keys.split()


def layer_groups(plan: Plan) -> list[list[TensorInfo]]:
    """The quantized layers, gathered by what the config says of them."""
    groups: dict[str, list[TensorInfo]] = {}
    for info in plan.quantized:
        groups.setdefault(json.dumps(_description(plan, info)), []).append(info)
    return list(groups.values())


def _description(plan: Plan, info: TensorInfo) -> dict[str, Any]:
    assert info.scheme is not None
    inputs = plan.activations and arguments.activation_arguments(plan.activations, info.scheme)
    return {
        "weights": arguments.weight_arguments(info.scheme),
        "input_activations": inputs,
        "output_activations": None,
        "format": arguments.storage_of(info.scheme, plan.activations),
    }


def _targets(plan: Plan, layers: list[TensorInfo], only_group: bool) -> list[str]:
    if only_group:
        embeddings = [info.name for info in layers if plan.roles[info.name] is Role.EMBEDDING]
        return ["Linear", *(_ending(module_name(name)) for name in embeddings)]
    # No group may target the class: a runtime could give that one to the layers it has fused.
    own = {info.name for info in layers}
    others = [module_name(info.name) for info in plan.tensors if info.name not in own]
    taken = {ending for name in others for ending in _endings(name)}
    targets = [
        next((_ending(ending) for ending in _endings(name) if ending not in taken), name)
        for name in (module_name(info.name) for info in layers)
    ]
    return list(dict.fromkeys(targets))


def _ignored(plan: Plan, quantized: list[str]) -> list[str]:
    """Every module that a runtime might take for a Linear, and that was not quantized."""
    kept = [
        module_name(name)
        for name, info in plan.checkpoint.tensors.items()
        if name in plan.kept and name.endswith(".weight") and len(info.shape) == 2
    ]
    taken = {ending for name in quantized for ending in _endings(name)}
    patterns = []
    for name in kept:
        # Runtimes rename the front of a path, so the shortest distinct ending is given too.
        distinct = [ending for ending in _endings(name) if ending not in taken]
        patterns += [_ending(ending) for ending in distinct[:1]]
    heads = [name for name in _ROOT_TIED_HEADS if name not in quantized]
    if not any(re.match(_TIED_HEADS[3:], name) for name in quantized):
        heads.append(_TIED_HEADS)
    return list(dict.fromkeys([*heads, *kept, *patterns]))


def _endings(name: str) -> list[str]:
    """Shortest first; a bare index would match whole blocks."""
    parts = name.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return [ending for ending in endings if not ending.isdecimal()]


def _ending(ending: str) -> str:
    return rf"re:(.*\.)?{re.escape(ending)}$"
