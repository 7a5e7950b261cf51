"""Finds the family of a model's config, or of a GGUF file's architecture."""

from anyquant import CheckpointError
from anyquant.registry.entries import registry
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.architectures import (
    bert,
    deepseek,
    gemma,
    gpt,
    lfm2,
    llama,
    qwen,
)
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.family import GgufFamily, ModelSpec
from anyquant_plugins.models.formats.gguf.pooling import pooling_of

FAMILIES = {
    kind: family
    for module in (llama, qwen, gemma, gpt, deepseek, lfm2, bert)
    for kind, family in module.FAMILIES.items()
}
# These hold a language model beside a vision tower. It has this type unless its config names one.
WRAPPERS = {
    **{kind.removesuffix("_text"): kind for kind in FAMILIES if kind.endswith("_text")},
    "mistral3": "mistral",
    "idefics3": "llama",
    "smolvlm": "llama",
}


def family_for(architecture: object, has_experts: bool) -> tuple[str, GgufFamily]:
    """Return the first model type that a file of this architecture is read as, and its family."""
    readable = {kind: family for kind, family in FAMILIES.items() if family.model_class}
    for kind, family in readable.items():
        is_sparse = "num_experts" in family.counts.values()
        if (family.architecture, is_sparse) == (architecture, has_experts):
            return kind, family
    known = ", ".join(dict.fromkeys(family.architecture for family in readable.values()))
    raise CheckpointError(f"its architecture is {architecture!r:.80}, and only {known} are read")


def model_of(checkpoint: Checkpoint) -> ModelSpec:
    source, values = checkpoint.source, checkpoint.config
    if values is None:
        raise CheckpointError(
            f"{source.name} has no config.json; GGUF is written from a model's folder, "
            "a Hub id or a GGUF file"
        )
    kind, path = values.get("model_type"), source.path / "config.json"
    added = registry().find("gguf_families", kind)
    if isinstance(kind, str) and (kind in WRAPPERS or (added and "text_config" in values)):
        tied = {key: values[key] for key in ("tie_word_embeddings",) if values.get(key)}
        # Older configs of Qwen's have the language model's settings at the top.
        text = JsonValues(path, values).section("text_config").values or values
        own = text.get("model_type", kind)
        kind = WRAPPERS.get(kind, kind) if own == kind else own
        values = {**text, **tied, "model_type": kind, "vision_config": values.get("vision_config")}
        added = added or registry().find("gguf_families", kind)
    family = added.value if added else FAMILIES.get(kind) if isinstance(kind, str) else None
    if family is None:
        known = ", ".join([*FAMILIES, *WRAPPERS, *registry().names("gguf_families")])
        raise CheckpointError(
            f"{source.name} is a model of type {kind!r}, and GGUF is written from {known}; "
            "convert it to a float GGUF with llama.cpp, and quantize that"
        )
    # transformers saves the number of experts under either name.
    values = {"num_experts": values.get("num_local_experts"), **family.defaults, **values}
    values |= {usual: values[own] for usual, own in family.aliases.items() if own in values}
    pooling = pooling_of(source.path) or (None if family.head else "none")
    return ModelSpec(family, JsonValues(path, values), pooling)
