"""Qwen's families, some of which have gated delta networks in place of most attention layers."""

from dataclasses import replace
from functools import partial
from typing import Any

from gguf import Keys

from anyquant_plugins.models.formats.gguf.architectures.parts import (
    ATTENTION,
    EXPERT_SIZES,
    EXPERTS,
    MLP,
    NORMS,
    QK_NORMS,
    QKV_BIASES,
    TIED,
    even_heads,
    require_period,
)
from anyquant_plugins.models.formats.gguf.family import SILU, GgufFamily, ModelSpec
from anyquant_plugins.models.formats.gguf.rope import rope_of


def _sections(model: ModelSpec, usual: list[int]) -> dict[str, Any]:
    """Return how many of RoPE's frequencies follow each of time, height and width."""
    return {Keys.Rope.DIMENSION_SECTIONS: [*rope_of(model).counts("mrope_section", usual), 0]}


def _qwen3_vl(model: ModelSpec) -> dict[str, Any]:
    count = len(model.config.section("vision_config").items("deepstack_visual_indexes"))
    return _sections(model, [24, 20, 20]) | {Keys.LLM.NUM_DEEPSTACK_LAYERS: count}


def _interval(model: ModelSpec) -> int:
    kinds = model.config.items("layer_types")
    if "full_attention" in kinds:
        return kinds.index("full_attention") + 1
    return model.config.count("full_attention_interval", 4)


def _hybrid(model: ModelSpec) -> dict[str, Any]:
    require_period(model, interval := _interval(model), interval - 1, "linear")
    model.config.require("linear_value_head_dim", size := model["linear_key_head_dim"])
    if (heads := model["linear_num_value_heads"]) % model["linear_num_key_heads"]:
        model.config.refuse(f"{heads} value heads for {model['linear_num_key_heads']} key heads")
    own = {Keys.LLM.FULL_ATTENTION_INTERVAL: interval, Keys.SSM.INNER_SIZE: heads * size}
    return own if model.architecture == "qwen3next" else own | _sections(model, [11, 11, 10])


_SHARED = "mlp.shared_expert{.gate_proj,.up_proj,.down_proj,_gate}.weight"
_SHARED_SIZES = EXPERT_SIZES | {
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: "shared_expert_intermediate_size"
}
_ALL_SPARSE = SILU | {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}
_NORMALIZED = _ALL_SPARSE | {"norm_topk_prob": (True,)}
_DELTA = "linear_attn.{A_log,dt_bias,conv1d.weight,norm.weight,out_proj.weight}"
_DELTA_SIZES = {
    Keys.SSM.CONV_KERNEL: "linear_conv_kernel_dim",
    Keys.SSM.STATE_SIZE: "linear_key_head_dim",
    Keys.SSM.GROUP_COUNT: "linear_num_key_heads",
    Keys.SSM.TIME_STEP_RANK: "linear_num_value_heads",
}
_DELTA_OPERATIONS = {
    "add_one": r"(?<!ssm_)norm\.weight",
    "squeeze": "ssm_conv1d",
    "negative_exp": "ssm_a$",
}
_TILED = {"tile_value_heads": r"attn_(qkv|gate)|ssm_(?!norm)"}


def _block(feed_forward: str, inputs: str) -> dict[str, str]:
    return {
        "": f"{NORMS} {feed_forward}",
        "not is_recurrent": f"{ATTENTION} {QK_NORMS}",
        "is_recurrent": f"{_DELTA} linear_attn.in_proj_{inputs}.weight",
    }


_delta = partial(
    GgufFamily,
    names={"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"},
    operations=_DELTA_OPERATIONS | _TILED,
    defaults={"head_dim": 256, "partial_rotary_factor": 0.25, "has_gated_queries": True},
    settings=_hybrid,
    by_layer=lambda model, index: {"is_recurrent": (index + 1) % _interval(model) != 0},
)
_QWEN2 = GgufFamily(
    "qwen2",
    {"": f"{NORMS} {ATTENTION} {MLP}", "qkv_bias": QKV_BIASES},
    defaults={"qkv_bias": True},
    settings=even_heads,
    model_class="Qwen2ForCausalLM",
)
_QWEN2_VL = GgufFamily(
    "qwen2vl",
    _QWEN2.block,
    defaults={"qkv_bias": True, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    settings=lambda model: even_heads(model) | _sections(model, [16, 24, 24]),
)
_QWEN3 = {"": f"{NORMS} {ATTENTION} {QK_NORMS} {MLP}"}
_QWEN3_MOE = {"": f"{NORMS} {ATTENTION} {QK_NORMS} {EXPERTS}"}

FAMILIES = {
    "qwen2": _QWEN2,
    "qwen2_moe": replace(
        _QWEN2,
        architecture="qwen2moe",
        block={"": f"{NORMS} {ATTENTION} {EXPERTS} {_SHARED}", "qkv_bias": QKV_BIASES},
        fixed=_ALL_SPARSE | {"norm_topk_prob": (False,)},
        counts=_SHARED_SIZES,
        model_class="Qwen2MoeForCausalLM",
    ),
    "qwen2_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen3": GgufFamily(
        "qwen3", _QWEN3, defaults={"head_dim": 128}, model_class="Qwen3ForCausalLM"
    ),
    "qwen3_moe": GgufFamily(
        "qwen3moe",
        _QWEN3_MOE,
        defaults={"norm_topk_prob": False},
        fixed=_NORMALIZED,
        counts=EXPERT_SIZES,
        model_class="Qwen3MoeForCausalLM",
    ),
    "qwen3_vl_text": GgufFamily(
        "qwen3vl", _QWEN3, defaults={"head_dim": 128, "rope_theta": 5e5}, settings=_qwen3_vl
    ),
    "qwen3_vl_moe_text": GgufFamily(
        "qwen3vlmoe",
        _QWEN3_MOE,
        defaults=TIED | {"rope_theta": 5e5},
        fixed=_ALL_SPARSE,
        counts=EXPERT_SIZES,
        settings=_qwen3_vl,
    ),
    "qwen3_next": _delta(
        "qwen3next",
        _block(f"{EXPERTS} {_SHARED}", "{qkvz,ba}"),
        operations=_DELTA_OPERATIONS | {"split_gate": "ssm_in"},
        fixed=_NORMALIZED,
        counts=_DELTA_SIZES | _SHARED_SIZES,
    ),
    "qwen3_5_text": _delta("qwen35", _block(MLP, "{qkv,z,a,b}"), counts=_DELTA_SIZES),
    "qwen3_5_moe_text": _delta(
        "qwen35moe",
        _block(f"{EXPERTS} {_SHARED}", "{qkv,z,a,b}"),
        counts=_DELTA_SIZES | _SHARED_SIZES,
    ),
}
