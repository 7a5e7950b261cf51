"""Finds the norm that produces each layer's inputs, by their names in GGUF."""

import re

from anyquant_plugins.models.checkpoint.plan.importances import EstimatedImportances, Inputs
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.gguf.conversion import Naming
from anyquant_plugins.models.formats.gguf.tensor_names import HEAD
from anyquant_plugins.models.formats.rearranging import PLUS_ONE
from anyquant_plugins.models.policy.layers import ORDINARY_LAYERS

# The first of each layer's norms that the model has is the one before it.
_NORMS = {
    r"(attn_(q|k|v|qkv|gate|q_a|kv_a_mqa)|ssm_(alpha|beta|ba)|shortconv\.in_proj)": ["attn_norm"],
    "attn_q_b": ["attn_q_a_norm"],
    "ffn_(gate|up)(_shexp)?": ["ffn_norm", "post_attention_norm"],
    "ffn_(gate|up|gate_up)_exps": ["pre_ffw_norm_2", "ffn_norm", "post_attention_norm"],
    "output": ["output_norm"],
}


def norm_importances(plan: Plan, naming: Naming) -> EstimatedImportances:
    """Return the importances by the source's tensor names."""
    layers = {}
    for name, (place, *_) in naming.places.items():
        axis = -2 if name in plan.transposed else -1
        if plan.roles.get(name) in ORDINARY_LAYERS:
            layers[name] = Inputs(axis=axis)
        is_tied_head = place.name == "token_embd.weight" and HEAD not in naming.shapes
        norm = _norm_before(HEAD if is_tied_head else place.name, naming)
        if naming.shapes.get(f"{norm}.weight") == place.shape[-1:]:
            (gain,), biases = naming.members[f"{norm}.weight"], naming.members.get(f"{norm}.bias")
            shift = int(naming.places[gain.name][0].change is PLUS_ONE)
            layers[name] = Inputs(gain.name, biases[0].name if biases else None, shift, axis)
    return EstimatedImportances(plan.checkpoint, layers)


def _norm_before(name: str, naming: Naming) -> str | None:
    block, module = re.sub(r"^(blk\.\d+\.|)(.*)\.\w+$", r"\1 \2", name).partition(" ")[::2]
    # A block without a first norm, such as OLMo 2's, has its norms after the layers.
    if block and not any(f"{block}{x}_norm.weight" in naming.shapes for x in ("attn", "ffn")):
        return None
    norms = (
        block + own for layer in _NORMS if re.fullmatch(layer, module) for own in _NORMS[layer]
    )
    return next((norm for norm in norms if f"{norm}.weight" in naming.shapes), None)
