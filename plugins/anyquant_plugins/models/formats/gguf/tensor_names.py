"""Maps a model's tensors to the names and shapes that llama.cpp expects."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from anyquant import CheckpointError
from anyquant.common.arrays import Shape
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.gguf.families import ModelSpec
from anyquant_plugins.models.formats.gguf.modules import Modules, architecture_of

# Whatever comes before one of these is the prefix of the class or the wrapper that saved the model.
_START = re.compile(
    r"(^|(?<=\.))(embed_(tokens|in|out)|lm_head|wte|wpe|ln_f|final_layer_norm|embeddings"
    r"|encoder\.layer|(layers|h)\.\d+|norm(?=\.weight$))\."
)
_OLD_ENDS = {"gamma": "weight", "beta": "bias"}
_LEFT_OUT = {
    "llama.cpp computes it": r"\.(att(entio)?n\.(masked_)?bias|inv_freq|position_ids)$",
    "embeddings do not use it": r"(^|\.)(pooler\.dense|cls\.(predictions|seq_relationship))\.",
    "the file holds only the language model": r"(^|\.)(vision_tower|multi_modal_projector)\.",
}
_ROTATED = re.compile(r"\.[qk]_proj\.(weight|bias)$")
_HEAD = "lm_head.weight"


class Placed(NamedTuple):
    """A tensor's name in GGUF and, if it is one of a stack of experts, its position there."""

    name: str
    expert: int | None = None


def why_left_out(name: str) -> str | None:
    reasons = (why for why, pattern in _LEFT_OUT.items() if re.search(pattern, name))
    return next((f"left out, as {why}" for why in reasons), None)


def is_rotated(name: str) -> bool:
    """Return whether the tensor belongs to a query or key projection, which RoPE follows."""
    return _ROTATED.search(name) is not None


def places_of(tensors: Iterable[TensorInfo], model: ModelSpec, source: str) -> dict[str, Placed]:
    """Return the place of each tensor. Raise if the tensors do not match the config."""
    infos = list(tensors)
    unplaced = {_usual_name(info.name): info for info in infos}
    if len(unplaced) < len(infos):
        raise CheckpointError(f"{source} has tensors both with and without the model's prefix")
    architecture, is_tied = architecture_of(model), model.config.flag("tie_word_embeddings")
    embedding, table = next(iter(architecture.outer.items()))
    if is_tied and f"{embedding}.weight" not in unplaced and _HEAD in unplaced:
        unplaced[f"{embedding}.weight"] = unplaced.pop(_HEAD)
    outer = dict(architecture.outer)
    if _HEAD in unplaced or not (is_tied or model.pooling):
        outer["lm_head"] = table._replace(gguf_name="output")
    places = {}
    for hf_name, place, shape in _tensors(model, outer, architecture.stack, architecture.block):
        info = unplaced.pop(hf_name, None)
        if info is None:
            raise CheckpointError(
                f"{source} lacks the tensor {hf_name}, which its config calls for"
            )
        if info.shape != shape:
            raise CheckpointError(
                f"{source}: {info.name} has shape {info.shape}, but its config calls for {shape}"
            )
        places[info.name] = place
    for info in unplaced.values():
        raise CheckpointError(
            f"{source} has the tensor {info.name}, for which llama.cpp's {model.architecture} "
            "with this config has no place"
        )
    return places


def model_tensors(model: ModelSpec) -> Iterator[tuple[str, Placed, Shape]]:
    """Yield each tensor's name as transformers saves it, its place, and its shape in GGUF."""
    outer, stack, block, prefix = architecture_of(model)
    for name, placed, shape in _tensors(model, outer, stack, block):
        yield prefix + name, placed, shape
    if not (model.config.flag("tie_word_embeddings") or model.architecture == "bert"):
        yield (
            f"{model.family.head}.weight",
            Placed("output.weight"),
            (model.vocabulary, model.width),
        )


def _usual_name(name: str) -> str:
    start = _START.search(name)
    module, _, end = name[start.start() if start else 0 :].rpartition(".")
    return f"{'lm_head' if module == 'embed_out' else module}.{_OLD_ENDS.get(end, end)}"


def _tensors(
    model: ModelSpec, outer: Modules, stack: str, block: Modules
) -> Iterator[tuple[str, Placed, Shape]]:
    """Yield the Hugging Face name, the place and the shape of each tensor that the config implies.

    This is lazy, so a config with an absurd number of layers fails at the first missing one.
    """
    yield from _parameters(outer, "", "", 0)
    for layer in range(model.layers):
        yield from _parameters(block, f"{stack}.{layer}.", f"blk.{layer}.", model.experts)


def _parameters(
    modules: Modules, hf_prefix: str, gguf_prefix: str, experts: int
) -> Iterator[tuple[str, Placed, Shape]]:
    for name, (theirs, shape, biased) in modules.items():
        for expert in range(experts) if "{}" in name else (None,):
            ours = hf_prefix + name.format(expert)
            yield f"{ours}.weight", Placed(f"{gguf_prefix}{theirs}.weight", expert), shape
            if biased:
                yield f"{ours}.bias", Placed(f"{gguf_prefix}{theirs}.bias"), shape[:1]
