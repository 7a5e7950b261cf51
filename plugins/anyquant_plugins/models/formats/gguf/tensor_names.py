"""Maps a model's tensors to their names in GGUF, by its family's row and the gguf package."""

import re
from collections.abc import Container, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from gguf import MODEL_ARCH_NAMES, TensorNameMap

from anyquant import CheckpointError, PluginError
from anyquant.common.arrays import Shape
from anyquant_plugins.models.formats.gguf.family import GgufFamily, ModelSpec
from anyquant_plugins.models.formats.gguf.operations import OPERATIONS
from anyquant_plugins.models.formats.gguf.tensor_shapes import shape_of
from anyquant_plugins.models.formats.rearranging import Place

HEAD = "output.weight"

_TOWERS = (
    "vision_tower|vision_model|visual|audio_tower|multi_modal_projector|connector|embed_vision"
    "|embed_audio"
)
_FURTHER_TOKENS = "the file predicts one token at a time"
_LEFT_OUT = {
    "llama.cpp computes it": r"\.(att(entio)?n\.(masked_)?bias|inv_freq|position_ids)$",
    "embeddings do not use it": r"(^|\.)(pooler\.dense|cls\.(predictions|seq_relationship))\.",
    "the file holds only the language model": rf"(^|\.)({_TOWERS})\.",
    _FURTHER_TOKENS: r"(^|\.)mtp\.",
}
# Some releases of transformers save these other names.
_SPELLINGS = {
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"\.block_sparse_moe\.": ".mlp.",
    r"^embed_out\.": "lm_head.",
}
_MEMBER = re.compile(r"\.(\d+|\*)(?=\.)")
# A source with fused experts has these tensors instead. One holds the gate and up projections.
_FUSED = {
    "ffn_gate_exps.weight": ("gate_up_proj", "ffn_gate_up_exps.weight"),
    "ffn_down_exps.weight": ("down_proj", "ffn_down_exps.weight"),
}


class Entry(NamedTuple):
    """A tensor that a config calls for. ``name`` lacks the prefix of the model's class."""

    name: str
    gguf_name: str
    layer: ModelSpec
    member: int | None = None  # This is its position, if GGUF stacks it with others.
    is_fused: bool = False

    @property
    def shape(self) -> Shape | None:
        shape = shape_of(self.gguf_name, self.layer)
        return shape if shape is None or self.member is None else shape[1:]

    def places(self, shape: Shape, is_flipped: bool = False) -> list[Place]:
        """Return where it goes, given its shape as (outputs, inputs)."""
        places = [Place(self.gguf_name, shape, self.member, is_flipped)]
        own = {"split_halves": "gate_up"} if self.is_fused else {}
        for name, pattern in {**own, **self.layer.family.operations}.items():
            if name not in OPERATIONS:
                raise PluginError(f"{name!r} is none of the operations {', '.join(OPERATIONS)}")
            if re.search(pattern, self.gguf_name):
                places = [new for old in places for new in OPERATIONS[name](old, self.layer)]
        return places


class Names:
    """What becomes of each of a source's tensors. The constructor raises if one is missing.

    Attributes:
        entries: the entry of each tensor that the config calls for, by its name in the source.
        left_out: the reason for each tensor that the file is to lack.
    """

    def __init__(self, model: ModelSpec, tensors: list[str], source: str) -> None:
        family, outer = model.family, _listed(model.family.outer, model)
        whole = "|".join(re.escape(name.rpartition(".")[0]) for name in outer)
        # Whatever comes before this is the prefix of the class or the wrapper that saved the model.
        start = re.compile(rf"(^|(?<=\.))({family.stack}\.(\d+)\.|({whole}|lm_head)\.\w+$)")
        layers, usual = cache(model.layer), dict[str, str]()
        self.left_out: dict[str, str] = {}
        for name in tensors:
            match = start.search(spelt := _spelt(name))
            index = int(match[3][:9]) if match and match[3] else None
            layer = model if index is None or index >= model.layers else layers(index)
            if reason := why_left_out(name) or _why_unused(name, index, layer):
                self.left_out[name] = reason
            elif usual.setdefault(spelt[match.start() if match else 0 :], name) != name:
                raise CheckpointError(
                    f"{source} has tensors both with and without the model's prefix"
                )
        head, is_tied = _spelt(family.head), model.config.flag("tie_word_embeddings")
        if is_tied and outer[0] not in usual and head in usual:
            usual[outer[0]] = usual.pop(head)
        self.entries: dict[str, Entry] = {}
        for entry in entries_of(model, head in usual or not (is_tied or model.pooling), usual):
            if (key := _spelt(entry.name)) not in usual:
                raise CheckpointError(
                    f"{source} lacks the tensor {entry.name}, which its config calls for"
                )
            self.entries[usual[key]] = entry


def why_left_out(name: str) -> str | None:
    """Return why no model's file holds a tensor of this name."""
    reasons = (why for why, pattern in _LEFT_OUT.items() if re.search(pattern, name))
    return next((f"left out, as {why}" for why in reasons), None)


def _why_unused(name: str, index: int | None, layer: ModelSpec) -> str | None:
    further = layer.config.count("num_nextn_predict_layers", 0, least=0)
    if index is not None and 0 <= index - layer.layers < further:
        return f"left out, as {_FURTHER_TOKENS}"
    patterns = (
        pattern for condition, pattern in layer.family.unused.items() if layer.meets(condition)
    )
    is_unused = any(re.search(pattern, name) for pattern in patterns)
    return "left out, as llama.cpp does not use it" if is_unused else None


def entries_of(model: ModelSpec, has_head: bool, present: Container[str] = ()) -> Iterator[Entry]:
    """Yield the tensors that the config calls for. Experts are fused if those are ``present``.

    This is lazy, so a config with an absurd number of layers fails at the first missing one.
    """
    family = model.family
    for name in _listed(family.outer, model):
        number = _MEMBER.search(name)
        yield Entry(name, _gguf_name(family, name, ""), model, int(number[1]) if number else None)
    if has_head:
        yield Entry(family.head, HEAD, model)
    for index in range(model.layers):
        layer, block = model.layer(index), f"blk.{index}."
        for own in _listed(family.block, layer):
            name, theirs = f"{family.stack}.{index}.{own}", _gguf_name(family, own, family.stack)
            experts, is_stack, _ = name.partition("*")
            if not is_stack:
                yield Entry(name, block + theirs, layer)
            elif _spelt(f"{experts}down_proj") not in present:
                for expert in range(layer["num_experts"]):
                    yield Entry(name.replace("*", str(expert)), block + theirs, layer, expert)
            elif theirs in _FUSED:
                ours, theirs = _FUSED[theirs]
                yield Entry(experts + ours, block + theirs, layer, is_fused=True)


def _listed(tensors: Mapping[str, str], model: ModelSpec) -> list[str]:
    lists = (names for condition, names in tensors.items() if model.meets(condition))
    return [name for names in lists for word in names.split() for name in _expanded(word)]


def _expanded(word: str) -> list[str]:
    if not (match := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", word)):
        return [word]
    return [name for own in match[2].split(",") for name in _expanded(match[1] + own + match[3])]


def _spelt(name: str) -> str:
    for other, usual in _SPELLINGS.items():
        name = re.sub(other, usual, name)
    return name


def _gguf_name(family: GgufFamily, name: str, stack: str) -> str:
    """Return GGUF's name, without that of the block, for a tensor in the stack or outside it."""
    if name in family.names:
        return family.names[name]
    key = f"{stack}.0." * bool(stack) + _MEMBER.sub("", name)
    key += "" if key.endswith((".weight", ".bias")) else ".weight"
    if table := _table(family.architecture):
        for prefix in (family.prefix, ""):
            if theirs := table.get_name(prefix + key, (".weight", ".bias")):
                return str(theirs).removeprefix("blk.0.")
    raise PluginError(
        f"the gguf package has no name for {name} in {family.architecture}; give it in the "
        "family's names"
    )


@cache
def _table(architecture: str) -> TensorNameMap | None:
    known = (arch for arch, name in MODEL_ARCH_NAMES.items() if name == architecture)
    return next((TensorNameMap(arch, 1) for arch in known), None)
