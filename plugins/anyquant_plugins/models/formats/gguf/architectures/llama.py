"""Llama, and the families that differ from it in a few tensors or settings."""

from functools import partial
from typing import Any

from gguf import Keys

from anyquant_plugins.models.formats.gguf.architectures.parts import (
    ATTENTION,
    EXPERT_COUNTS,
    EXPERTS,
    MLP,
    NORMS,
    QK_NORMS,
    QKV_BIASES,
    TIED,
    UNTIED,
    even_heads,
)
from anyquant_plugins.models.formats.gguf.family import SILU, GgufFamily, ModelSpec
from anyquant_plugins.models.formats.gguf.rope import original_context, rope_of

_UNROTATED_EVERY = 4  # llama.cpp always skips RoPE in every fourth layer of SmolLM3.


def _smollm3(model: ModelSpec) -> dict[str, Any]:
    model.config.require("no_rope_layer_interval", _UNROTATED_EVERY)
    rotated = [(layer + 1) % _UNROTATED_EVERY != 0 for layer in range(model.layers)]
    model.config.require("no_rope_layers", rotated)
    return {}


def _ministral3(model: ModelSpec) -> dict[str, Any]:
    """Queries grow with each multiple of YaRN's original context."""
    if (rope := rope_of(model)).get("rope_type") != "yarn":
        rope.refuse("a Ministral 3 model without YaRN")
    growth = rope.get("llama_4_scaling_beta") and rope.number("llama_4_scaling_beta")
    return {Keys.Attention.TEMPERATURE_SCALE: growth or 0.0}


def _olmoe(model: ModelSpec) -> dict[str, Any]:
    model.config.require("num_key_value_heads", model.heads)
    return even_heads(model)


def _phi3(model: ModelSpec) -> dict[str, Any]:
    original = {Keys.Rope.SCALING_ORIG_CTX_LEN: original_context(model)}
    return even_heads(model) | original | {Keys.Attention.SLIDING_WINDOW: 0}


_PLAIN = {"": f"{NORMS} {ATTENTION} {MLP}"}
_ATTENTION_BIASES = {"attention_bias": "self_attn.{q,k,v,o}_proj.bias"}
_BIASED = _PLAIN | _ATTENTION_BIASES | {"mlp_bias": "mlp.{gate,up,down}_proj.bias"}
_MIXTRAL = f"{NORMS} {ATTENTION} block_sparse_moe.gate.weight"
_MIXTRAL += " block_sparse_moe.experts.*.{w1,w3,w2}.weight"
_SHORT = {"max_position_embeddings": 2048}
_LOOSE = {"rms_norm_eps": 1e-5}
_GRANITE = {
    Keys.Attention.SCALE: "attention_multiplier",
    Keys.LLM.EMBEDDING_SCALE: "embedding_multiplier",
    Keys.LLM.RESIDUAL_SCALE: "residual_multiplier",
    Keys.LLM.LOGIT_SCALE: "logits_scaling",
}
_paired = partial(GgufFamily, operations={"interleave": r"attn_[qk]\."})
_llama = partial(_paired, "llama", scalings=("linear", "yarn", "llama3", "fixed longrope"))

FAMILIES = {
    "llama": _llama(_BIASED, defaults=_SHORT, model_class="LlamaForCausalLM"),
    "mistral": _llama(
        _BIASED, defaults={"sliding_window": 4096, "num_key_value_heads": 8}, lacks_window=True
    ),
    "mixtral": _llama(
        {"": _MIXTRAL} | _ATTENTION_BIASES,
        defaults=_LOOSE | {"rope_theta": 1e6, "num_key_value_heads": 8},
        aliases={"num_experts": "num_local_experts"},
        counts=EXPERT_COUNTS,
        lacks_window=True,
        model_class="MixtralForCausalLM",
    ),
    "ministral3": _paired(
        "mistral3",
        _PLAIN,
        defaults=_LOOSE | {"head_dim": 128, "num_key_value_heads": 8},
        settings=_ministral3,
        lacks_window=True,
        model_class="Ministral3ForCausalLM",
    ),
    "smollm3": _paired(
        "smollm3",
        _PLAIN,
        defaults=TIED | {"rope_theta": 2e6},
        settings=_smollm3,
        model_class="SmolLM3ForCausalLM",
    ),
    "granite": _paired(
        "granite",
        _BIASED,
        defaults=_SHORT | dict.fromkeys(_GRANITE.values(), 1),
        numbers=_GRANITE,
        model_class="GraniteForCausalLM",
    ),
    "arcee": _paired(
        "arcee",
        {"": f"{NORMS} {ATTENTION} mlp.{{up,down}}_proj.weight"},
        defaults=_LOOSE,
        fixed={"hidden_act": ("relu2",)},
    ),
    "olmo2": GgufFamily(
        "olmo2",
        {"": f"post_{{attention,feedforward}}_layernorm.weight {ATTENTION} {QK_NORMS} {MLP}"},
        defaults=_SHORT | _LOOSE,
        settings=even_heads,
        model_class="Olmo2ForCausalLM",
    ),
    "olmoe": GgufFamily(
        "olmoe",
        {"": f"{NORMS} {ATTENTION} {QK_NORMS} {EXPERTS}"},
        defaults=_LOOSE,
        fixed=SILU | UNTIED | {"clip_qkv": (None,), "norm_topk_prob": (False,)},
        counts=EXPERT_COUNTS,
        settings=_olmoe,
    ),
    "phi3": GgufFamily(
        "phi3",
        {"": f"{NORMS} self_attn.{{qkv,o}}_proj.weight mlp.{{gate_up,down}}_proj.weight"},
        defaults=_LOOSE | {"partial_rotary_factor": 1},
        settings=_phi3,
        scalings=("longrope",),
        lacks_window=True,
        model_class="Phi3ForCausalLM",
    ),
    "glm4": GgufFamily(
        "glm4",
        {
            "": f"{NORMS} post_{{self_attn,mlp}}_layernorm.weight {ATTENTION} "
            "mlp.{gate_up,down}_proj.weight",
            "attention_bias": QKV_BIASES,
        },
        defaults={
            "attention_bias": True,
            "head_dim": 128,
            "partial_rotary_factor": 0.5,
            "rms_norm_eps": 1.5625e-7,
        },
    ),
}
