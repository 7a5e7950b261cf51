"""Writes a model's rotary position embedding as GGUF metadata and tensors."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from numpy.typing import NDArray

from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.families import ModelSpec

_LONG = ("longrope", "su")


def computed_tensors(model: ModelSpec) -> dict[str, NDArray[np.float32]]:
    """Return the float32 tensors that GGUF stores in place of some settings."""
    rope = _rope(model.config)
    if _is_per_frequency(model):
        return {"rope_freqs.weight": _factors(model, "long_factor")}
    if _rope_type(rope) in _LONG:
        return {
            f"rope_factors_{x}.weight": _factors(model, f"{x}_factor") for x in ("long", "short")
        }
    if _rope_type(rope) != "llama3":
        return {}
    return {"rope_freqs.weight": llama3_factors(rope, _rope_base(model.config), model.head_size)}


def llama3_factors(rope: JsonValues, base: float, head_size: int) -> NDArray[np.float32]:
    """Llama 3 lowers the RoPE frequencies that complete few turns within the original context."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
    ends = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    speeds = np.interp(turns, ends, (1 / rope.number("factor"), 1))
    return np.asarray(1 / speeds, "<f4")


def _rope(config: JsonValues) -> JsonValues:
    """Return the RoPE settings. As in transformers 5, the older ``rope_scaling`` key wins."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    return rope.section("full_attention") if rope.get("full_attention") else rope


def _is_per_frequency(model: ModelSpec) -> bool:
    """Return whether a Llama's LongRoPE only divides each frequency, at every length alike."""
    rope = _rope(model.config)
    is_long = _rope_type(rope) in _LONG and model.architecture == "llama"
    is_fixed = rope.get("long_factor") == rope.get("short_factor")
    return is_long and is_fixed and rope.get("attention_factor") == 1


def _rotated_size(model: ModelSpec) -> int:
    """Return how many values of each head are rotated. Most models must rotate them all."""
    rope, key = _rope(model.config), "partial_rotary_factor"
    if model.architecture in ("phi3", "gptneox"):
        usual = 1 if model.architecture == "phi3" else model.config.get("rotary_pct", 0.25)
        return int(model.head_size * rope.number(key, model.config.get(key, usual)))
    for settings in (model.config, rope):
        settings.require(key, 1)
    return model.head_size


def _factors(model: ModelSpec, key: str) -> NDArray[np.float32]:
    rope = _rope(model.config)
    factors = [JsonValues(rope.path, {key: value}).number(key) for value in rope.items(key)]
    if len(factors) != _rotated_size(model) // 2:
        rope.refuse(f"a {key} of {len(factors)} values")
    return np.array(factors, "<f4")


def _rope_type(rope: JsonValues) -> object:
    return rope.get("rope_type", rope.get("type", "default"))


def _rope_base(config: JsonValues) -> float:
    older = config.get("rope_theta", config.get("rotary_emb_base", 1e4))
    stated = config.section("rope_parameters").number("rope_theta", older)
    return _rope(config).number("rope_theta", stated)


def add_rope(writer: GGUFWriter, model: ModelSpec) -> None:
    rope = _rope(model.config)
    if (size := _rotated_size(model)) % 2:
        model.config.refuse(f"an odd head size, {size}")
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(_rope_base(model.config))
    if model.architecture == "gemma3":
        local = model.config.section("rope_parameters").section("sliding_attention")
        local.require("rope_type", "default")
        usual = model.config.get("rope_local_base_freq", 1e4)
        writer.add_float32("gemma3.rope.freq_base_swa", local.number("rope_theta", usual))
    if model.architecture == "phi3":
        key = "original_max_position_embeddings"
        original = model.config.count(key, rope.get(key, model.context))
        writer.add_rope_scaling_orig_ctx_len(original)
    if model.architecture == "mistral3":
        # Queries grow with each multiple of YaRN's original context.
        if _rope_type(rope) != "yarn":
            rope.refuse("a Ministral 3 model without YaRN")
        growth = rope.get("llama_4_scaling_beta") and rope.number("llama_4_scaling_beta")
        writer.add_attn_temperature_scale(growth or 0.0)
    match _rope_type(rope):
        case kind if kind in _LONG and model.architecture == "phi3":
            factor = rope.number("factor", model.context / original)
            gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
            writer.add_rope_scaling_attn_factors(rope.number("attention_factor", gain))
        case kind if kind != "default" and model.architecture in ("phi3", "gemma2"):
            rope.refuse(f"RoPE scaling of type {kind!r} in a {model.architecture} model")
        case "default" | "dynamic":  # Dynamic scaling has no effect within the context length.
            pass
        case kind if (kind == "llama3" and model.architecture == "llama") or _is_per_frequency(
            model
        ):
            pass  # computed_tensors stores this scaling.
        case "linear":
            writer.add_rope_scaling_type(RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope.number("factor"))
        case "yarn":
            _add_yarn(writer, rope, model.context)
        case other:
            rope.refuse(f"RoPE scaling of type {other!r} in a {model.architecture} model")


def _add_yarn(writer: GGUFWriter, rope: JsonValues, context: int) -> None:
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
