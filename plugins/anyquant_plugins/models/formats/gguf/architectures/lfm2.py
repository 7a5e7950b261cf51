"""LFM2, which has short convolutions in place of most attention layers."""

from dataclasses import replace
from typing import Any

from gguf import ExpertGatingFuncType, Keys

from anyquant_plugins.models.formats.gguf.architectures.parts import (
    EXPERT_SIZES,
    TIED,
    even_heads,
    leading_dense,
)
from anyquant_plugins.models.formats.gguf.family import GgufFamily, ModelSpec


def _attends(model: ModelSpec, index: int) -> bool:
    if kinds := model.config.items("layer_types"):
        return kinds[index : index + 1] == ["full_attention"]
    key = "full_attn_idxs"
    return model.config.get(key) is None or index in model.config.items(key)


def _layer(model: ModelSpec, index: int) -> dict[str, Any]:
    size = model["intermediate_size"]
    if model.config.flag("block_auto_adjust_ff_dim"):
        size = int(2 * size / 3)
        if model.meets("block_ffn_dim_multiplier"):
            size = int(model.config.number("block_ffn_dim_multiplier") * size)
            size += -size % model["block_multiple_of"]
    own = {"intermediate_size": size, "attends": _attends(model, index)}
    return own | leading_dense(model, index)


def _settings(model: ModelSpec) -> dict[str, Any]:
    """llama.cpp knows a convolution's layer by its lack of key heads."""
    heads = [model.key_heads * _attends(model, index) for index in range(model.layers)]
    return even_heads(model) | {Keys.Attention.HEAD_COUNT_KV: heads}


def _routing(model: ModelSpec) -> dict[str, Any]:
    return _settings(model) | {
        Keys.LLM.LEADING_DENSE_BLOCK_COUNT: model.config.count("first_k_dense_replace", least=0),
        Keys.LLM.EXPERT_GATING_FUNC: ExpertGatingFuncType.SIGMOID.value,
    }


_DEFAULTS = TIED | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
_ADJUSTED = {
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256,
}
_ALIASES = {"rms_norm_eps": "norm_eps", "tie_word_embeddings": "tie_embedding"}
_LFM2 = GgufFamily(
    "lfm2",
    {
        "": "{operator,ffn}_norm.weight",
        "attends": "self_attn.{q_proj,k_proj,v_proj,out_proj,q_layernorm,k_layernorm}.weight",
        "not attends": "conv.{conv,in_proj,out_proj}.weight",
        "is_dense": "feed_forward.{w1,w3,w2}.weight",
    },
    {"": "{embed_tokens,embedding_norm}.weight"},
    operations={"squeeze": r"shortconv\.conv"},
    defaults=_DEFAULTS | _ADJUSTED | {"first_k_dense_replace": 2**31},
    aliases=_ALIASES | {"intermediate_size": "block_ff_dim"},
    counts={Keys.ShortConv.L_CACHE: "conv_L_cache"},
    settings=_settings,
    by_layer=_layer,
)

FAMILIES = {
    "lfm2": _LFM2,
    "lfm2_moe": replace(
        _LFM2,
        architecture="lfm2moe",
        block={
            **_LFM2.block,
            "not is_dense": "feed_forward.{gate.weight,expert_bias} "
            "feed_forward.experts.*.{w1,w3,w2}.weight",
        },
        names={"feed_forward.expert_bias": "exp_probs_b.bias"},
        defaults=_DEFAULTS,
        aliases=_ALIASES | {"first_k_dense_replace": "num_dense_layers"},
        fixed={"norm_topk_prob": (True,), "routed_scaling_factor": (1,)},
        counts={**_LFM2.counts, **EXPERT_SIZES},
        settings=_routing,
    ),
}
