"""llama.cpp's named mixtures, which give more bits to the tensors that need them most."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from anyquant.common.arrays import Shape

_LAYER = re.compile(r"blk\.(\d+)\.(attn_qkv|attn_kv_b|attn_[qkv]|attn_output|ffn_down|)")
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")


class Place(NamedTuple):
    """Where a tensor is in the model, and what else its type depends on."""

    layer: int
    layers: int
    queries_per_key: int
    experts: int
    has_importances: bool

    def among_first(self, share: int) -> bool:
        return self.layer < self.layers // share

    @property
    def is_favoured(self) -> bool:
        """Whether it is in the first or the last eighth of the layers, or every third between."""
        is_late = self.layer >= 7 * self.layers // 8
        return self.among_first(8) or is_late or (self.layer - self.layers // 8) % 3 == 2


Rule = str | Callable[[Place], str | bool]
"""A type, or a function that gives a type or else False."""


class Mixture(NamedTuple):
    usual: str
    values: Rule = ""
    down: Rule = ""
    attention_output: Rule = ""


def _more_bits(place: Place) -> str | bool:
    return place.is_favoured and "q6_k"


MIXTURES = {
    "q2_k": Mixture("q2_k", lambda p: "q4_k" if p.queries_per_key >= 4 else "q3_k", "q3_k", "q3_k"),
    "q3_k_s": Mixture("q3_k"),
    "q3_k_m": Mixture(
        "q3_k",
        lambda p: "q5_k" if p.layer < 2 else "q4_k",
        lambda p: "q5_k" if p.among_first(16) else "q4_k",
        "q4_k",
    ),
    "q3_k_l": Mixture("q3_k", "q5_k", "q5_k", "q5_k"),
    "iq4_xs": Mixture(
        "iq4_xs",
        lambda p: p.queries_per_key >= 4 and "q5_k",
        lambda p: p.among_first(8) and not p.has_importances and "q5_k",
    ),
    "q4_k_s": Mixture(
        "q4_k", lambda p: p.layer < 4 and "q5_k", lambda p: p.among_first(8) and "q5_k"
    ),
    "q4_k_m": Mixture("q4_k", _more_bits, _more_bits),
    "q5_k_s": Mixture("q5_k"),
    "q5_k_m": Mixture("q5_k", _more_bits, _more_bits),
}


def mixed_types(name: str, shapes: Mapping[str, Shape], has_importances: bool) -> dict[str, str]:
    """Return each tensor's block type, by GGUF name, before any fallback for its width."""
    mixture = MIXTURES[name]
    matches = {tensor: _LAYER.match(tensor) for tensor in shapes}
    layers = 1 + max((int(match[1]) for match in matches.values() if match), default=0)
    experts = max((shape[0] for shape in shapes.values() if len(shape) == 3), default=0)
    around = layers, _queries_per_key(shapes), experts, has_importances
    types = {
        tensor: _type(mixture, match[2], Place(int(match[1]), *around)) if match else mixture.usual
        for tensor, match in matches.items()
    }
    types["output.weight" if "output.weight" in shapes else "token_embd.weight"] = "q6_k"
    return types


def _type(mixture: Mixture, kind: str, place: Place) -> str:
    rules = {"ffn_down": mixture.down, "attn_output": mixture.attention_output}
    rule = mixture.values if kind in _VALUES else rules.get(kind, "")
    chosen = str((rule if isinstance(rule, str) else rule(place)) or mixture.usual)
    if place.experts == 8:  # Attention is a small part of such a model.
        if kind in (*_VALUES, "attn_k"):
            return "q8_0"
        if kind == "attn_output":
            is_raised = mixture is not MIXTURES["q3_k_l"] and mixture.usual != "q5_k"
            return "q5_k" if is_raised else mixture.usual
    is_70b = place.layers == 80 and place.queries_per_key > 1
    return "q5_k" if is_70b and kind in _VALUES and chosen in ("q3_k", "q4_k") else chosen


def _queries_per_key(shapes: Mapping[str, Shape]) -> int:
    def rows(name: str) -> int:
        return shapes.get(f"blk.0.{name}.weight", (0,))[0]

    if rows("attn_k"):
        return rows("attn_q") // rows("attn_k")
    queries = shapes.get("blk.0.attn_output.weight", (0,))[-1]
    return 2 * queries // max(rows("attn_qkv") - queries, 1) if rows("attn_qkv") else 1
