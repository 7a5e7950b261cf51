"""DeepSeek-V3, and the families of GLM that route among their experts as it does."""

from dataclasses import replace
from typing import Any

from gguf import ExpertGatingFuncType, Keys

from anyquant_plugins.models.formats.gguf.architectures.parts import (
    ATTENTION,
    EXPERT_SIZES,
    EXPERTS,
    MLP,
    NORMS,
    QK_NORMS,
    QKV_BIASES,
    leading_dense,
)
from anyquant_plugins.models.formats.gguf.family import SILU, GgufFamily, ModelSpec


def _routing(model: ModelSpec) -> dict[str, Any]:
    dense = model.config.count("first_k_dense_replace", least=0)
    kinds = ["dense" if index < dense else "sparse" for index in range(model.layers)]
    model.config.require("mlp_layer_types", kinds)
    own = {
        Keys.LLM.LEADING_DENSE_BLOCK_COUNT: dense,
        Keys.LLM.EXPERT_GATING_FUNC: ExpertGatingFuncType.SIGMOID.value,
        Keys.LLM.EXPERT_WEIGHTS_NORM: model.config.flag("norm_topk_prob"),
    }
    if model["topk_group"] < model["n_group"]:
        own[Keys.LLM.EXPERT_GROUP_COUNT] = model["n_group"]
        own[Keys.LLM.EXPERT_GROUP_USED_COUNT] = model["topk_group"]
    return own


def _latent(model: ModelSpec) -> dict[str, Any]:
    """llama.cpp caches the latent vector, as one head that all queries share."""
    rank, rotated = model["kv_lora_rank"], model["qk_rope_head_dim"]
    model.config.require("num_key_value_heads", model.heads)
    # It knows some models by their sizes, and takes their queries to have full rank.
    is_lite = model.layers in (26, 27) or (model.layers, model.vocabulary) == (48, 128256)
    if is_lite and model.meets("q_lora_rank"):
        model.config.refuse(f"a q_lora_rank in {model.layers} layers")
    return _routing(model) | {
        Keys.Attention.HEAD_COUNT_KV: 1,
        Keys.Attention.KEY_LENGTH: rank + rotated,
        Keys.Attention.VALUE_LENGTH: rank,
        Keys.Attention.KEY_LENGTH_MLA: model["qk_nope_head_dim"] + rotated,
        Keys.Attention.VALUE_LENGTH_MLA: model["v_head_dim"],
        Keys.Attention.KV_LORA_RANK: rank,
        Keys.Attention.Q_LORA_RANK: model.config.count("q_lora_rank", 0, least=0),
    }


_FEED_FORWARD = {
    "is_dense": MLP,
    "not is_dense": f"{EXPERTS} mlp.gate.e_score_correction_bias "
    "mlp.shared_experts.{gate,up,down}_proj.weight",
}
_ROUTED = {"norm_topk_prob": True, "num_nextn_predict_layers": 1}
_GLM = _ROUTED | {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_GLM4_MOE = GgufFamily(
    "glm4moe",
    {"": f"{NORMS} {ATTENTION}", "attention_bias": QKV_BIASES, "use_qk_norm": QK_NORMS}
    | _FEED_FORWARD,
    names={"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"},
    defaults=_GLM | {"partial_rotary_factor": 0.5},
    aliases={"num_experts": "n_routed_experts", "num_nextn_predict_layers": "num_mtp_layers"},
    fixed=SILU | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)},
    counts=EXPERT_SIZES | {Keys.LLM.EXPERT_SHARED_COUNT: "n_shared_experts"},
    numbers={Keys.LLM.EXPERT_WEIGHTS_SCALE: "routed_scaling_factor"},
    settings=_routing,
    by_layer=leading_dense,
)
_DEEPSEEK_V3 = replace(
    _GLM4_MOE,
    architecture="deepseek2",
    block={
        "": f"{NORMS} self_attn.{{kv_a_proj_with_mqa,kv_a_layernorm,kv_b_proj,o_proj}}.weight",
        "q_lora_rank": "self_attn.q_{a_proj,a_layernorm,b_proj}.weight",
        "not q_lora_rank": "self_attn.q_proj.weight",
    }
    | _FEED_FORWARD,
    operations={"split_latent": "attn_kv_b"},
    defaults=_ROUTED | {"q_lora_rank": 1536},
    aliases={**_GLM4_MOE.aliases, "head_dim": "qk_rope_head_dim"},
    fixed={**_GLM4_MOE.fixed, "rope_interleave": (True,), "moe_layer_freq": (1,)},
    settings=_latent,
    scalings=("yarn",),  # llama.cpp would give linear scaling the gain of YaRN.
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": replace(_DEEPSEEK_V3, defaults=_GLM | {"q_lora_rank": 768}),
}
