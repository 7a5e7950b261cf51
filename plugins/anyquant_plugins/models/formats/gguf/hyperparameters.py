"""Writes a model's config as GGUF metadata, and refuses settings that llama.cpp would ignore."""

from gguf import GGUFWriter, PoolingType

from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.families import ModelSpec
from anyquant_plugins.models.formats.gguf.rope import add_rope

_UNROTATED_EVERY = 4  # llama.cpp always skips RoPE in every fourth layer of SmolLM3.
# Each pair has the period of the layers with global attention, and the depth of the one model that
# scales attention scores by width / heads instead of the head size.
GEMMAS = {"gemma2": (2, 46), "gemma3": (6, 62)}
_APPROXIMATE_GELU = "llama.cpp computes this model's exact GELU by the tanh approximation."
_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")


def add_hyperparameters(writer: GGUFWriter, model: ModelSpec) -> list[str]:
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
    if model.pooling is not None:
        writer.add_pooling_type(PoolingType[model.pooling.upper()])
    for theirs, ours in model.family.numbers.items():
        writer.add_float32(f"{model.architecture}.{theirs}", model.config.number(ours))
    if model.architecture in ("gpt2", "bert"):
        return (_add_gpt2 if model.architecture == "gpt2" else _add_bert)(writer, model.config)
    if model.architecture == "gptneox":
        return _add_neox(writer, model)
    _add_llama(writer, model)
    add_rope(writer, model)
    if model.family.is_gemma:
        _add_gemma(writer, model)
    if model.experts:
        _add_experts(writer, model)
    return notices


def _add_gpt2(writer: GGUFWriter, config: JsonValues) -> list[str]:
    config.require("activation_function", *_GELUS)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    writer.add_layer_norm_eps(config.number("layer_norm_epsilon", 1e-5))
    return [_APPROXIMATE_GELU] * (config.get("activation_function") == "gelu")


def _add_neox(writer: GGUFWriter, model: ModelSpec) -> list[str]:
    config = model.config
    config.require("hidden_act", *_GELUS)
    config.require("attention_bias", True)
    writer.add_layer_norm_eps(config.number("layer_norm_eps", 1e-5))
    writer.add_parallel_residual(config.flag("use_parallel_residual", True))
    add_rope(writer, model)
    return [_APPROXIMATE_GELU] * (config.get("hidden_act", "gelu") == "gelu")


def _add_bert(writer: GGUFWriter, config: JsonValues) -> list[str]:
    config.require("hidden_act", *_GELUS)
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    writer.add_causal_attention(False)
    writer.add_layer_norm_eps(config.number("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config.count("type_vocab_size"))
    return [_APPROXIMATE_GELU] * (config.get("hidden_act", "gelu") == "gelu")


def _add_gemma(writer: GGUFWriter, model: ModelSpec) -> None:
    config, (period, deepest) = model.config, GEMMAS[model.architecture]
    config.require("hidden_activation", *_GELUS[:-1])
    config.require("use_bidirectional_attention", False)
    scalar = model.width // model.heads if model.layers == deepest else model.head_size
    config.require("query_pre_attn_scalar", scalar)
    config.require("sliding_window_pattern", period)
    kinds = ("sliding" if (layer + 1) % period else "full" for layer in range(model.layers))
    config.require("layer_types", [f"{kind}_attention" for kind in kinds])
    writer.add_sliding_window(config.count("sliding_window"))
    if model.architecture == "gemma2":
        writer.add_attn_logit_softcapping(config.number("attn_logit_softcapping"))
    else:
        config.require("attn_logit_softcapping", None)
    if model.architecture == "gemma2" or config.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(config.number("final_logit_softcapping"))


def _add_experts(writer: GGUFWriter, model: ModelSpec) -> None:
    config = model.config
    writer.add_expert_count(model.experts)
    writer.add_expert_used_count(config.count("num_experts_per_tok"))
    if model.architecture == "llama":
        return
    if config.flag("norm_topk_prob") != (model.architecture == "qwen3moe"):
        config.refuse(f"norm_topk_prob = {config.flag('norm_topk_prob')}")
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    writer.add_expert_feed_forward_length(config.count("moe_intermediate_size"))
    if model.architecture == "qwen2moe":
        shared = config.count("shared_expert_intermediate_size")
        writer.add_expert_shared_feed_forward_length(shared)


def _add_llama(writer: GGUFWriter, model: ModelSpec) -> None:
    config = model.config
    if not model.family.is_gemma:
        config.require("hidden_act", "silu", "swish")
    if model.architecture == "phi3":
        writer.add_sliding_window(0)
    if model.architecture in ("qwen2", "qwen2moe", "phi3", "olmo2"):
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


def _sliding_window(model: ModelSpec) -> int:
    config = model.config
    slides = config.get("model_type") in ("mistral", "ministral3", "mixtral", "phi3")
    if config.flag("use_sliding_window"):
        kinds = config.items("layer_types")
        first = config.get("max_window_layers", 0)
        slides = "sliding_attention" in kinds if kinds else first in range(model.layers)
    return config.count("sliding_window", model.context) if slides else model.context
