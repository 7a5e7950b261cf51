"""Writes a model's config as GGUF metadata, and refuses settings that llama.cpp would ignore."""

from typing import Any

from gguf import GGUFValueType, GGUFWriter, Keys, PoolingType

from anyquant_plugins.models.formats.gguf.family import ModelSpec
from anyquant_plugins.models.formats.gguf.rope import rope_of, rope_settings

_TYPES = {int: GGUFValueType.UINT32}
_APPROXIMATE_GELU = "llama.cpp computes this model's exact GELU by the tanh approximation."
_ROUNDED_YARN = (
    "llama.cpp rounds the ends of YaRN's ramp to whole frequencies, which transformers does not do "
    "for this model."
)


def add_hyperparameters(writer: GGUFWriter, model: ModelSpec) -> list[str]:
    """Add the model's sizes and settings to the writer, and return notices for the user."""
    for key, value in settings_of(model).items():
        writer.add_key_value(key, value, _TYPES.get(type(value), GGUFValueType.get_type(value)))
    has_exact_gelu = any(model.config.get(key) == "gelu" for key in model.family.fixed)
    notices = [_APPROXIMATE_GELU] * has_exact_gelu
    notices += [_ROUNDED_YARN] * (not rope_of(model).get("truncate", True))
    if (window := _sliding_window(model)) < model.context:
        notices.append(
            f"llama.cpp has no sliding window for this model, so the file's context length is the "
            f"window's {window:,} tokens, not {model.context:,}."
        )
    return notices


def settings_of(model: ModelSpec) -> dict[str, Any]:
    """Return the model's sizes and settings by GGUF's keys."""
    family, config = model.family, model.config
    for key, allowed in family.fixed.items():
        config.require(key, *allowed)
    if model.architecture != "gemma4":
        config.require("per_layer_config", {})
    layers = [model.layer(index) for index in range(model.layers)]

    def by_layer(values: list[int]) -> int | list[int]:
        return values if len(set(values)) > 1 else values[0]

    own: dict[str, Any] = {
        Keys.LLM.CONTEXT_LENGTH: min(_sliding_window(model), model.context),
        Keys.LLM.BLOCK_COUNT: model.layers,
        Keys.LLM.EMBEDDING_LENGTH: model.width,
        Keys.Attention.HEAD_COUNT: model.heads,
    }
    if any(layer.meets("intermediate_size") for layer in layers):
        own[Keys.LLM.FEED_FORWARD_LENGTH] = by_layer([x["intermediate_size"] for x in layers])
    if model.pooling is not None:
        own[Keys.LLM.POOLING_TYPE] = PoolingType[model.pooling.upper()].value
    if not family.head:
        own[Keys.Attention.CAUSAL] = False
    if has_layer_norm := "layer_norm_eps" in family.defaults:
        own[Keys.Attention.LAYERNORM_EPS] = config.number("layer_norm_eps")
    else:
        own[Keys.Attention.LAYERNORM_RMS_EPS] = config.number("rms_norm_eps", 1e-6)
    if not has_layer_norm or model.key_heads != model.heads:
        own[Keys.LLM.VOCAB_SIZE] = model.vocabulary
        own[Keys.Attention.HEAD_COUNT_KV] = by_layer([layer.key_heads for layer in layers])
        own[Keys.Attention.KEY_LENGTH] = own[Keys.Attention.VALUE_LENGTH] = model.head_size
    own |= {theirs: model[ours] for theirs, ours in family.counts.items()}
    own |= {theirs: config.number(ours) for theirs, ours in family.numbers.items()}
    own |= {} if family.scalings is None else rope_settings(model)
    own |= family.settings(model)
    return {key.format(arch=model.architecture): value for key, value in own.items()}


def _sliding_window(model: ModelSpec) -> int:
    config, slides = model.config, model.family.lacks_window
    if config.flag("use_sliding_window"):
        kinds = config.items("layer_types")
        first = config.get("max_window_layers", 0)
        slides = "sliding_attention" in kinds if kinds else first in range(model.layers)
    return config.count("sliding_window", model.context) if slides else model.context
