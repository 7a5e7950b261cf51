"""llama.cpp's named mixtures, which give more bits to the tensors that need them most."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from anyquant.common.arrays import Shape

_KINDS = {
    "head": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "values": r"attn_(qkv|kv_b|v)\.weight",
    "keys": r"attn_k\.weight",
    "queries": r"attn_q\.weight",
    "output": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "down": "ffn_down",
    "other": "",
}
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


class Traits(NamedTuple):
    """What a mixture depends on, other than the tensors."""

    architecture: str
    layers: int
    queries_per_key: int
    experts: int


class Place(NamedTuple):
    """A tensor's position among ``total`` of its kind, and what else its type depends on."""

    position: int
    total: int
    shape: Shape
    model: Traits
    has_importances: bool

    def among_first(self, share: int) -> bool:
        return self.position < self.total // share

    @property
    def is_outer(self) -> bool:
        return self.among_first(8) or self.position >= 7 * self.total // 8

    @property
    def is_favoured(self) -> bool:
        return self.is_outer or (self.position - self.total // 8) % 3 == 2

    @property
    def is_shared(self) -> bool:
        """Whether many queries share each value, so that the values are a small part."""
        return self.model.queries_per_key >= 4


Rule = str | Callable[[Place], str | bool]
"""A type, or a function that gives a type or else False, which stands for the usual type."""


class Mixture(NamedTuple):
    """The rules for each kind of tensor, and those that replace them in two sorts of model."""

    usual: str
    rules: Mapping[str, Rule]
    with_eight_experts: Mapping[str, Rule]
    in_falcon: Mapping[str, Rule]


def _mixture(
    usual: str, raises_output: bool = True, falcon: Mapping[str, Rule] = {}, **rules: Rule
) -> Mixture:
    """``raises_output`` says whether attention's output gets more bits beside eight experts."""

    def values(place: Place) -> str:
        chosen = _applied(rules.get("values", ""), place) or usual
        is_70b = place.model.layers == 80 and place.model.queries_per_key > 1
        return "q5_k" if is_70b and chosen in ("q3_k", "q4_k") else chosen

    eight = {"values": "q8_0", "keys": "q8_0", "output": "q5_k" * raises_output}
    own = {"head": "q6_k", **rules, "values": values}
    return Mixture(usual, own, eight, {"head": "q8_0", "output": "", **falcon})


def _smallest(usual: str, better: str, output: str = "") -> Mixture:
    rules: dict[str, Rule] = {
        "head": _small_head,
        "embedding": better,
        "values": lambda p: "q4_k" if p.is_shared or p.model.experts >= 4 else better,
        "down": lambda p: p.among_first(8) and better,
        "output": output,
    }
    return Mixture(usual, rules, {"keys": "q4_k", "output": "q5_k"}, {"head": "q8_0"})


def _small_head(place: Place) -> str:
    return "q8_0" if place.shape[-1] % 256 else "q5_k"


def _more_bits(place: Place) -> str | bool:
    return place.is_favoured and "q6_k"


def _inner(place: Place) -> str | bool:
    return not place.is_outer and "iq3_xxs"


def _shared(better: str, otherwise: str = "") -> Rule:
    return lambda place: better if place.is_shared else otherwise


def _first(share: int, better: str, otherwise: Rule = "") -> Rule:
    return lambda place: better if place.among_first(share) else _applied(otherwise, place)


def _without_imatrix(rule: Rule) -> Rule:
    return lambda place: not place.has_importances and _applied(rule, place)


MIXTURES = {
    **{name: _mixture(name, False, embedding="q4_k") for name in ("tq1_0", "tq2_0")},
    "q1_0": _mixture("q1_0", False),
    "iq1_s": _smallest("iq1_s", "q2_k", "iq2_xxs"),
    "iq1_m": _smallest("iq1_m", "q2_k", "iq2_xxs"),
    "iq2_xxs": _smallest("iq2_xxs", "q2_k"),
    "iq2_xs": _smallest("iq2_xs", "q2_k"),
    "iq2_s": _smallest("iq2_xs", "iq3_s", "iq3_s"),
    "iq2_m": _smallest("iq2_s", "iq3_s", "iq3_s"),
    "q2_k_s": _mixture("q2_k", False, values=_shared("q4_k"), down=_first(8, "q4_k")),
    "q2_k": _mixture("q2_k", values=_shared("q4_k", "q3_k"), down="q3_k", output="q3_k"),
    "iq3_xxs": _mixture(
        "iq3_xxs",
        head=_small_head,
        values=lambda p: "q4_k" if p.is_shared else not p.has_importances and "iq3_s",
        down=_without_imatrix(_first(8, "q4_k", "q3_k")),
        embedding="iq3_s",
        output="iq3_s",
        queries="iq2_s",
        keys="iq2_s",
    ),
    "iq3_xs": _mixture(
        "iq3_s", values=_shared("q4_k"), queries="iq3_xxs", keys="iq3_xxs", gate=_inner, up=_inner
    ),
    "iq3_s": _mixture("iq3_s", values=_shared("q4_k")),
    "iq3_m": _mixture(
        "iq3_s",
        values="q4_k",
        down=_first(8, "q4_k", lambda p: p.model.experts == 8 and p.is_favoured and "q4_k"),
        output="q4_k",
    ),
    "q3_k_s": _mixture("q3_k"),
    "q3_k_m": _mixture(
        "q3_k",
        values=lambda p: "q5_k" if p.position < 2 else "q4_k",
        down=_first(16, "q5_k", "q4_k"),
        output="q4_k",
        falcon={"down": _first(16, "q5_k", lambda p: p.is_favoured and "q4_k")},
    ),
    "q3_k_l": _mixture(
        "q3_k", False, {"down": "q4_k", "output": "q4_k"}, values="q5_k", down="q5_k", output="q5_k"
    ),
    "iq4_xs": _mixture("iq4_xs", values=_shared("q5_k"), down=_without_imatrix(_first(8, "q5_k"))),
    "q4_k_s": _mixture(
        "q4_k",
        values=lambda p: p.position < 4 and "q5_k",
        down=_first(8, "q5_k"),
        falcon={"down": ""},
    ),
    "q4_k_m": _mixture(
        "q4_k",
        values=_more_bits,
        down=_more_bits,
        falcon={"down": _first(16, "q6_k", lambda p: p.is_favoured and "q5_k")},
    ),
    "q5_k_s": _mixture("q5_k"),
    "q5_k_m": _mixture("q5_k", values=_more_bits, down=_more_bits),
    "mxfp4_moe": Mixture(
        "q8_0", dict.fromkeys(_KINDS, lambda p: (1, 1, *p.shape)[-3] > 1 and "mxfp4"), {}, {}
    ),
}


def mixed_types(
    name: str,
    shapes: Mapping[str, Shape],
    matrices: Collection[str],
    model: Traits,
    has_importances: bool,
) -> dict[str, str]:
    """Return the block type of each of ``matrices``, before any fallback for its width.

    Both those and ``shapes``, which has every tensor, go by GGUF's names.
    """
    mixture, rules = MIXTURES[name], dict(MIXTURES[name].rules)
    rules |= mixture.with_eight_experts if model.experts == 8 else {}
    rules |= mixture.in_falcon if model.architecture == "falcon" else {}
    if "output.weight" not in shapes:
        rules["embedding"] = rules["head"]
    kinds = {own: next(k for k in _KINDS if re.search(_KINDS[k], own)) for own in shapes}
    # The smallest mixtures count tensors even where a layer has several of a kind.
    by_layer = model.experts > 1 and not name.startswith(("iq1", "iq2"))
    counts, seen, types = Counter(kinds.values()), Counter[str](), {}
    for layer, tensor in sorted((_layer_of(own), own) for own in matrices):
        kind = kinds[tensor]
        position = layer if by_layer and kind != "values" else seen[kind]
        count = counts[kind] if kind == "values" else model.layers
        place = Place(position, count, shapes[tensor], model, has_importances)
        types[tensor] = _applied(rules.get(kind, ""), place) or mixture.usual
        seen[kind] += 1
    return types


def _applied(rule: Rule, place: Place) -> str:
    return str((rule if isinstance(rule, str) else rule(place)) or "")


def _layer_of(name: str) -> int:
    return int(match[1]) if (match := _LAYER.match(name)) else -1
