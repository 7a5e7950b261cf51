"""The Hugging Face model families that can be exported, and a model's sizes from its config."""

from dataclasses import dataclass, field
from typing import Any

from anyquant import CheckpointError
from anyquant.extend import Checkpoint
from anyquant_plugins.files.gguf.settings import Settings


@dataclass(frozen=True)
class Family:
    architecture: str  # This is llama.cpp's name for the family.
    interleaves: bool = False  # Whether llama.cpp's RoPE pairs neighbours instead of halves.
    # These are the values that transformers uses for keys that the config lacks.
    defaults: dict[str, Any] = field(default_factory=dict)


_FAMILIES = {
    "llama": Family("llama", True, {"max_position_embeddings": 2048}),
    "mistral": Family("llama", True, {"sliding_window": 4096, "num_key_value_heads": 8}),
    "smollm3": Family("smollm3", True, {"rope_theta": 2e6, "tie_word_embeddings": True}),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3", False, {"head_dim": 128}),
    "gpt2": Family("gpt2", False, {"tie_word_embeddings": True, "n_positions": 1024}),
}


@dataclass(frozen=True)
class Model:
    family: Family
    config: Settings
    layers: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    vocabulary: int

    @property
    def architecture(self) -> str:
        return self.family.architecture


def model_of(checkpoint: Checkpoint) -> Model:
    source, values = checkpoint.source, checkpoint.config
    if values is None:
        raise CheckpointError(
            f"{source.name} has no config.json; GGUF is written from a model's folder, "
            "a Hub id or a GGUF file"
        )
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise CheckpointError(
            f"{source.name} is a model of type {kind!r}, and GGUF is written from "
            f"{', '.join(_FAMILIES)}; convert it to a float GGUF with llama.cpp, and quantize that"
        )
    family = _FAMILIES[kind]
    config = Settings(source.path / "config.json", family.defaults | values)
    if kind == "gpt2":
        layers, width, heads, context = map(
            config.count, ("n_layer", "n_embd", "n_head", "n_positions")
        )
        inner, key_heads, head_size = config.count("n_inner", 4 * width), heads, width // heads
    else:
        layers, width = config.count("num_hidden_layers"), config.count("hidden_size")
        heads, inner = config.count("num_attention_heads"), config.count("intermediate_size")
        key_heads = config.count("num_key_value_heads", heads)
        head_size = config.count("head_dim", width // heads)
        context = config.count("max_position_embeddings")
    vocabulary = config.count("vocab_size")
    return Model(
        family, config, layers, width, inner, heads, key_heads, head_size, context, vocabulary
    )
