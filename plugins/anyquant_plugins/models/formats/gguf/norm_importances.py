"""Finds the norm that produces each layer's inputs, by their names in GGUF."""

import re

from anyquant_plugins.models.checkpoint.plan.importances import EstimatedImportances, Inputs
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.gguf.conversion import Naming, gain_shift
from anyquant_plugins.models.policy.layers import Role

_NORMS = {
    r"attn_(q|k|v|qkv)\.weight$": "attn_norm",
    r"ffn_(gate|up)(_exps|_shexp)?\.weight$": "ffn_norm",
    r"^output\.weight$": "output_norm",
}


def norm_importances(plan: Plan, naming: Naming) -> EstimatedImportances:
    """Return the importances by the source's tensor names."""
    source, layers = plan.checkpoint, {}
    for name, (place,) in naming.places.items():
        axis = 0 if name in plan.transposed else -1
        if plan.roles.get(name) in (Role.LINEAR, Role.CONV1D):
            layers[name] = Inputs(axis=axis)
        is_tied_head = place.name == "token_embd.weight" and "output.weight" not in naming.shapes
        for layer, replacement in _NORMS.items():
            norm, count = re.subn(
                layer, replacement, "output.weight" if is_tied_head else place.name
            )
            if count and naming.shapes.get(f"{norm}.weight") == place.shape[-1:]:
                (gain,), biases = (
                    naming.members[f"{norm}.weight"],
                    naming.members.get(f"{norm}.bias"),
                )
                bias = biases[0].name if biases else None
                layers[name] = Inputs(gain.name, bias, gain_shift(source, gain.name), axis)
    return EstimatedImportances(source, layers)
