"""Finds the norm before each layer, by the names that most of transformers' decoders use."""

import re

from anyquant_plugins.models.checkpoint.plan.importances import EstimatedImportances, Inputs
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.mlx.families import Family
from anyquant_plugins.models.policy.layers import Role

# Each kind of layer follows the first of these norms that its block has.
_NORMS = {
    re.compile(r"(.*\.\d+\.)self_attn\.(q|k|v|qkv)_proj\.weight"): ["input_layernorm"],
    re.compile(r"(.*\.\d+\.)\w+\.(\w*experts?\.(\d+\.)?)?(gate|up|gate_up)_proj(\.weight)?"): [
        "pre_feedforward_layernorm",
        "post_attention_layernorm",
    ],
}
_ONE_PLUS_WEIGHT = ("gemma", "gemma2", "gemma3", "gemma3_text", "nemotron")


def importances_of(plan: Plan, family: Family) -> EstimatedImportances:
    source, layers = plan.checkpoint, {}
    shift = family.shifts_norms or (source.config or {}).get("model_type") in _ONE_PLUS_WEIGHT
    last = [name for name in source.tensors if name.endswith("model.norm.weight")]
    has_head = any(plan.roles[info.name] is Role.HEAD for info in plan.tensors)
    for info in plan.quantized:
        role, names = plan.roles[info.name], []
        if role is Role.TRANSPOSED_EXPERTS or (role is Role.EMBEDDING and has_head):
            continue
        for layer, norms in _NORMS.items():
            match = layer.fullmatch(info.name)
            # A block without an input norm applies its norms after its layers.
            if match and f"{match[1]}input_layernorm.weight" in source.tensors:
                names = [f"{match[1]}{norm}.weight" for norm in norms]
        names = last if role in (Role.EMBEDDING, Role.HEAD) else names
        fitting = (
            n for n in names if n in source.tensors and source.tensors[n].shape == info.shape[-1:]
        )
        axis = 0 if info.name in plan.transposed else -1
        layers[info.name] = Inputs(next(fitting, None), None, int(shift), axis)
    return EstimatedImportances(source, layers)
