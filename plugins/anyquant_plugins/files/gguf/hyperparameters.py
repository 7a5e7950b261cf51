"""Writes a model's config as GGUF metadata, and refuses settings that llama.cpp would ignore."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from anyquant_plugins.files.gguf.families import Model
from anyquant_plugins.files.gguf.settings import Settings

_UNROTATED_EVERY = 4  # llama.cpp always skips RoPE in every fourth layer of SmolLM3.


def add_hyperparameters(writer: GGUFWriter, model: Model) -> list[str]:
    """Add the model's sizes and settings to the writer, and return notices for the user."""
    window, notices = _sliding_window(model), []
    if window < model.context:
        notices.append(
            f"llama.cpp has no sliding window for this model, so the file's context length is the "
            f"window's {window:,} tokens, not {model.context:,}."
        )
    writer.add_context_length(min(window, model.context))
    writer.add_block_count(model.layers)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(model.inner_width)
    writer.add_head_count(model.heads)
    if model.architecture == "gpt2":
        return _add_gpt2(writer, model.config)
    _add_llama(writer, model)
    _add_rope(writer, model)
    return notices


def computed_tensors(model: Model) -> dict[str, NDArray[np.float32]]:
    """Return the float32 tensors that GGUF stores in place of some settings."""
    rope = _rope(model.config)
    if _rope_type(rope) != "llama3":
        return {}
    # Llama 3 lowers the RoPE frequencies that complete few turns within the original context.
    exponents = np.arange(0, model.head_size, 2) / model.head_size
    frequencies = _rope_base(model.config) ** -exponents
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
    ends = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    speeds = np.interp(turns, ends, (1 / rope.number("factor"), 1))
    return {"rope_freqs.weight": (1 / speeds).astype("<f4")}


def _add_gpt2(writer: GGUFWriter, config: Settings) -> list[str]:
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    writer.add_layer_norm_eps(config.number("layer_norm_epsilon", 1e-5))
    if config.get("activation_function") == "gelu":
        return ["llama.cpp computes this model's exact GELU by the tanh approximation."]
    return []


def _add_llama(writer: GGUFWriter, model: Model) -> None:
    config = model.config
    config.require("hidden_act", "silu", "swish")
    if model.architecture == "qwen2":
        config.require("head_dim", model.width // model.heads)
    if model.architecture == "smollm3":
        config.require("no_rope_layer_interval", _UNROTATED_EVERY)
        rotated = [(layer + 1) % _UNROTATED_EVERY != 0 for layer in range(model.layers)]
        config.require("no_rope_layers", rotated)
    writer.add_vocab_size(model.vocabulary)
    writer.add_head_count_kv(model.key_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_layer_norm_rms_eps(config.number("rms_norm_eps", 1e-6))


def _sliding_window(model: Model) -> int:
    config = model.config
    slides = config.get("model_type") == "mistral"
    if config.flag("use_sliding_window"):
        kinds = config.items("layer_types")
        first = config.get("max_window_layers", 0)
        slides = "sliding_attention" in kinds if kinds else first in range(model.layers)
    return config.count("sliding_window", model.context) if slides else model.context


def _rope(config: Settings) -> Settings:
    """Return the RoPE settings. As in transformers 5, the older ``rope_scaling`` key wins."""
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def _rope_type(rope: Settings) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def _rope_base(config: Settings) -> float:
    stated = config.section("rope_parameters").number("rope_theta", config.get("rope_theta", 1e4))
    return _rope(config).number("rope_theta", stated)


def _add_rope(writer: GGUFWriter, model: Model) -> None:
    rope = _rope(model.config)
    for settings in (model.config, rope):
        settings.require("partial_rotary_factor", 1)
    if model.head_size % 2:
        model.config.refuse(f"an odd head size, {model.head_size}")
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(_rope_base(model.config))
    match _rope_type(rope):
        case "default" | "dynamic":  # Dynamic scaling has no effect within the context length.
            pass
        case "llama3" if model.architecture == "llama":
            pass  # computed_tensors stores this scaling.
        case "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope.number("factor"))
        case "yarn":
            _add_yarn(writer, rope, model.context)
        case other:
            rope.refuse(f"RoPE scaling of type {other!r} in a {model.architecture} model")


def _add_yarn(writer: GGUFWriter, rope: Settings, context: int) -> None:
    for key, usual in (("beta_fast", 32), ("beta_slow", 1), ("truncate", True)):
        rope.require(key, usual)
    original = rope.count("original_max_position_embeddings", context)
    factor = rope.number("factor", context / original)
    writer.add_rope_scaling_type(RopeScalingType.YARN)
    writer.add_rope_scaling_factor(factor)
    writer.add_rope_scaling_orig_ctx_len(original)

    def gain(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    wanted = gain()
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    # llama.cpp applies YaRN's default attention factor itself, so only the remainder is stored.
    if (rest := rope.number("attention_factor", wanted) / gain()) != 1:
        writer.add_rope_scaling_attn_factors(rest)
