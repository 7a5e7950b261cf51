"""The Hugging Face model families that can be exported, and a model's sizes from its config."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from anyquant import CheckpointError
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.pooling import pooling_of

_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_LATE_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_BOTH_NORMS = _NORMS | {"pre_feedforward_layernorm": "ffn_norm"} | _LATE_NORMS


@dataclass(frozen=True)
class Family:
    architecture: str  # This is llama.cpp's name for the family.
    model_class: str
    interleaves: bool = False  # Whether llama.cpp's RoPE pairs neighbours instead of halves.
    # These are the values that transformers uses for keys that the config lacks.
    defaults: dict[str, Any] = field(default_factory=dict)
    experts_key: str | None = None  # The config's key for the number of experts.
    norms: dict[str, str] = field(default_factory=_NORMS.copy)  # A block's, with GGUF's names.
    query_norm: str | None = None  # Queries and keys may be normalized by "head", or "whole".
    may_have_biases: bool = False  # Whether attention_bias and mlp_bias can be followed.
    # These numbers are stored as they are, by GGUF's key and the config's.
    numbers: dict[str, str] = field(default_factory=dict)
    head: str = "lm_head"

    @property
    def is_gemma(self) -> bool:
        return self.architecture.startswith("gemma")


_GEMMA = {
    "tie_word_embeddings": True,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GEMMA3 = _GEMMA | {"rope_theta": 1e6, "vocab_size": 262208, "max_position_embeddings": 131072}
_MIXTRAL = {"rope_theta": 1e6, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SHORT = {"max_position_embeddings": 2048}
_llama = partial(Family, "llama", interleaves=True, may_have_biases=True)
_FAMILIES = {
    "llama": _llama("LlamaForCausalLM", defaults=_SHORT),
    "mistral": _llama(
        "MistralForCausalLM", defaults={"sliding_window": 4096, "num_key_value_heads": 8}
    ),
    "mixtral": _llama("MixtralForCausalLM", defaults=_MIXTRAL, experts_key="num_local_experts"),
    "ministral3": Family(
        "mistral3",
        "Ministral3ForCausalLM",
        True,
        {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    ),
    "smollm3": Family(
        "smollm3", "SmolLM3ForCausalLM", True, {"rope_theta": 2e6, "tie_word_embeddings": True}
    ),
    "granite": Family(
        "granite",
        "GraniteForCausalLM",
        True,
        _SHORT | dict.fromkeys(_GRANITE.values(), 1),
        may_have_biases=True,
        numbers=_GRANITE,
    ),
    "olmo2": Family(
        "olmo2",
        "Olmo2ForCausalLM",
        defaults={**_SHORT, "rms_norm_eps": 1e-5},
        norms=_LATE_NORMS,
        query_norm="whole",
    ),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen2_moe": Family("qwen2moe", "Qwen2MoeForCausalLM", experts_key="num_experts"),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", False, {"head_dim": 128}, query_norm="head"),
    "qwen3_moe": Family(
        "qwen3moe", "Qwen3MoeForCausalLM", experts_key="num_experts", query_norm="head"
    ),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", False, _GEMMA | _CAPS, norms=_BOTH_NORMS),
    "gemma3_text": Family(
        "gemma3", "Gemma3ForCausalLM", False, _GEMMA3, norms=_BOTH_NORMS, query_norm="head"
    ),
    "phi3": Family("phi3", "Phi3ForCausalLM", False, {"rms_norm_eps": 1e-5}),
    "gpt2": Family(
        "gpt2", "GPT2LMHeadModel", False, {"tie_word_embeddings": True, "n_positions": 1024}
    ),
    "gpt_neox": Family("gptneox", "GPTNeoXForCausalLM", False, _SHORT, head="embed_out"),
    "bert": Family("bert", "BertModel", False, {"type_vocab_size": 2}),
}
# These hold a language model beside a vision tower. It has this type unless its config names one.
_WRAPPERS = {"gemma3": "gemma3_text", "mistral3": "mistral"}


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    config: JsonValues
    layers: int
    width: int
    inner_width: int
    heads: int
    key_heads: int
    head_size: int
    context: int
    vocabulary: int
    experts: int
    pooling: str | None  # An embedding model has "mean", "cls", "last" or "none".

    @property
    def architecture(self) -> str:
        return self.family.architecture


def family_for(architecture: object, has_experts: bool) -> tuple[str, Family]:
    """Return the first model type that is written as this architecture, and its family."""
    for kind, family in _FAMILIES.items():
        if (family.architecture, bool(family.experts_key)) == (architecture, has_experts):
            return kind, family
    known = ", ".join(dict.fromkeys(family.architecture for family in _FAMILIES.values()))
    raise CheckpointError(f"its architecture is {architecture!r:.80}, and only {known} are known")


def model_of(checkpoint: Checkpoint) -> ModelSpec:
    source, values = checkpoint.source, checkpoint.config
    if values is None:
        raise CheckpointError(
            f"{source.name} has no config.json; GGUF is written from a model's folder, "
            "a Hub id or a GGUF file"
        )
    kind, path = values.get("model_type"), source.path / "config.json"
    if isinstance(kind, str) and kind in _WRAPPERS:
        tied = {key: values[key] for key in ("tie_word_embeddings",) if values.get(key)}
        text = JsonValues(path, values).section("text_config").values
        values = {"model_type": _WRAPPERS[kind], **text, **tied}
        kind = values["model_type"]
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise CheckpointError(
            f"{source.name} is a model of type {kind!r}, and GGUF is written from "
            f"{', '.join([*_FAMILIES, *_WRAPPERS])}; convert it to a float GGUF with llama.cpp, "
            "and quantize that"
        )
    family = _FAMILIES[kind]
    config = JsonValues(path, {**family.defaults, **values})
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
    experts = 0
    if family.experts_key:  # transformers saves Qwen's number under either name.
        experts = config.count(family.experts_key, config.get("num_local_experts"))
    pooling = pooling_of(source.path) or ("none" if kind == "bert" else None)
    sizes = layers, width, inner, heads, key_heads, head_size, context, config.count("vocab_size")
    return ModelSpec(family, config, *sizes, experts, pooling)
