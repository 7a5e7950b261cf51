"""Writes a model's rotary position embedding as GGUF metadata and tensors."""

import math
from typing import Any

import numpy as np
from gguf import Keys
from numpy.typing import NDArray

from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.family import ModelSpec

_OLDER_TYPES = {"su": "longrope", "mrope": "default"}
_STILL = 1e30  # A frequency that is divided by this does not turn.


def rope_of(model: ModelSpec) -> JsonValues:
    """Return the RoPE settings. As in transformers 5, the older ``rope_scaling`` key wins."""
    config = model.config
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    rope = rope.section("full_attention") if rope.get("full_attention") else rope
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    kind = _OLDER_TYPES.get(kind, kind)
    # A "fixed" LongRoPE has the same factors at every length, and no gain.
    is_fixed = rope.get("long_factor") == rope.get("short_factor")
    may_be_fixed = f"fixed {kind}" in (model.family.scalings or ())
    if may_be_fixed and is_fixed and rope.get("attention_factor") == 1:
        kind = f"fixed {kind}"
    return JsonValues(rope.path, {**rope.values, "rope_type": kind})


def rope_settings(model: ModelSpec) -> dict[str, Any]:
    rope = rope_of(model)
    kind = rope.get("rope_type")
    # Dynamic scaling has no effect within the context length.
    if kind not in ("default", "dynamic", *(model.family.scalings or ())):
        rope.refuse(f"RoPE scaling of type {kind!r} in a {model.architecture} model")
    if (size := _rotated_size(model)) % 2:
        model.config.refuse(f"an odd head size, {size}")
    own: dict[str, Any] = {Keys.Rope.DIMENSION_COUNT: size, Keys.Rope.FREQ_BASE: _base(model)}
    if (key := "rope_local_base_freq") in model.family.defaults:
        local = model.config.section("rope_parameters").section("sliding_attention")
        local.require("rope_type", "default")
        own[Keys.Rope.FREQ_BASE_SWA] = local.number("rope_theta", model.config.get(key))
    if kind == "linear":
        own |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: rope.number("factor")}
    elif kind == "yarn":
        own |= _yarn(model, rope)
    elif kind == "longrope":
        factor = rope.number("factor", model.context / (original := original_context(model)))
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        own[Keys.Rope.SCALING_ATTN_FACTOR] = rope.number("attention_factor", gain)
    return own


def computed_tensors(model: ModelSpec) -> dict[str, NDArray[np.float32]]:
    """Return the float32 tensors that GGUF stores in place of some settings."""
    rope = rope_of(model)
    if "proportional" in (model.family.scalings or ()):
        size = model.layer(model.layers - 1).head_size  # The last layer has full attention.
        turning = np.arange(size // 2) < rope.number("partial_rotary_factor", 1) * size // 2
        factors = np.where(turning, rope.number("factor", 1), _STILL)
        return {"rope_freqs.weight": factors.astype("<f4")}
    match rope.get("rope_type"):
        case "fixed longrope":
            return {"rope_freqs.weight": _factors(model, "long_factor")}
        case "longrope":
            lengths = ("long", "short")
            return {f"rope_factors_{x}.weight": _factors(model, f"{x}_factor") for x in lengths}
        case "llama3":
            return {"rope_freqs.weight": llama3_factors(rope, _base(model), model.head_size)}
    return {}


def llama3_factors(rope: JsonValues, base: float, head_size: int) -> NDArray[np.float32]:
    """Llama 3 lowers the RoPE frequencies that complete few turns within the original context."""
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * math.pi)
    ends = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    speeds = np.interp(turns, ends, (1 / rope.number("factor"), 1))
    return np.asarray(1 / speeds, "<f4")


def original_context(model: ModelSpec) -> int:
    key = "original_max_position_embeddings"
    return model.config.count(key, rope_of(model).get(key, model.context))


def _rotated_size(model: ModelSpec) -> int:
    """Return how many values of each head are rotated. Most models must rotate them all."""
    rope, key = rope_of(model), "partial_rotary_factor"
    if key in model.family.defaults:
        return int(model.head_size * rope.number(key, model.config.get(key, 1)))
    for settings in (model.config, rope) if rope.get("rope_type") != "proportional" else ():
        settings.require(key, 1)
    return model.head_size


def _factors(model: ModelSpec, key: str) -> NDArray[np.float32]:
    rope = rope_of(model)
    factors = [JsonValues(rope.path, {key: value}).number(key) for value in rope.items(key)]
    if len(factors) != _rotated_size(model) // 2:
        rope.refuse(f"a {key} of {len(factors)} values")
    return np.array(factors, "<f4")


def _base(model: ModelSpec) -> float:
    older = model.config.get("rope_theta", 1e4)
    stated = model.config.section("rope_parameters").number("rope_theta", older)
    return rope_of(model).number("rope_theta", stated)


def _yarn(model: ModelSpec, rope: JsonValues) -> dict[str, Any]:
    rope.require("beta_fast", 32)
    rope.require("beta_slow", 1)
    if model.architecture != "gpt-oss":  # gpt-oss gets a notice instead.
        rope.require("truncate", True)
    original = rope.count("original_max_position_embeddings", model.context)
    factor = rope.number("factor", model.context / original)
    own = {
        Keys.Rope.SCALING_TYPE: "yarn",
        Keys.Rope.SCALING_FACTOR: factor,
        Keys.Rope.SCALING_ORIG_CTX_LEN: original,
    }
    if model.architecture == "deepseek2":  # The gain applies to whole heads, rotated or not.
        weight = rope.get("mscale_all_dim")
        if not weight or rope.get("mscale") != weight or rope.get("attention_factor", 1) != 1:
            rope.refuse("a YaRN whose gain is not one mscale and mscale_all_dim")
        return own | {Keys.Rope.SCALING_YARN_LOG_MUL: 0.1 * rope.number("mscale")}

    def gain(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    wanted = gain()
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    # llama.cpp applies YaRN's default attention factor itself, so only the remainder is stored.
    rest = rope.number("attention_factor", wanted) / gain()
    return own if rest == 1 else own | {Keys.Rope.SCALING_ATTN_FACTOR: rest}
