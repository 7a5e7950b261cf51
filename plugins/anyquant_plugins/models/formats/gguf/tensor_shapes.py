"""The shape that a config implies for a source's tensor, by the tensor's name in GGUF."""

import re
from collections.abc import Callable

from anyquant.common.arrays import Shape
from anyquant_plugins.models.formats.gguf.family import ModelSpec

_WHOLE_NORMS = ("olmo2", "olmoe")  # These normalize all the heads of a query or key together.
_FUSED_GATES = ("phi3", "glm4", "modern-bert")


def _queries(m: ModelSpec) -> int:
    if m.architecture == "deepseek2":
        return m.heads * (m["qk_nope_head_dim"] + m["qk_rope_head_dim"])
    return m.heads * m.head_size * (1 + m.meets("has_gated_queries"))


def _keys(m: ModelSpec) -> int:
    return m.key_heads * m.head_size


def _expert(m: ModelSpec) -> int:
    has_own = "moe_intermediate_size" in m.family.counts.values() or m.meets("enable_moe_block")
    return m["moe_intermediate_size" if has_own else "intermediate_size"]


def _shared(m: ModelSpec) -> int:
    if m.meets("n_shared_experts"):
        return m["n_shared_experts"] * _expert(m)
    return m["shared_expert_intermediate_size"]


def _delta_values(m: ModelSpec) -> int:
    return m["linear_num_value_heads"] * m["linear_value_head_dim"]


def _qkv(m: ModelSpec) -> int:
    if m.meets("is_recurrent"):
        return 2 * m["linear_num_key_heads"] * m["linear_key_head_dim"] + _delta_values(m)
    return _queries(m) + 2 * _keys(m)


def _extra(m: ModelSpec) -> int:
    return m["hidden_size_per_layer_input"]


# The first pattern that fits a module's name gives its weight's shape, as (outputs, inputs).
_SHAPES: dict[str, Callable[[ModelSpec], Shape]] = {
    "token_embd|output": lambda m: (m.vocabulary, m.width),
    "position_embd": lambda m: (m.context, m.width),
    "token_types": lambda m: (m["type_vocab_size"], m.width),
    "attn_q": lambda m: (_queries(m), m.width),
    "attn_[kv]": lambda m: (_keys(m), m.width),
    "attn_qkv": lambda m: (_qkv(m), m.width),
    "attn_output": lambda m: (m.width, m.heads * m.config.count("v_head_dim", m.head_size)),
    "attn_q_norm": lambda m: (_queries(m) if m.architecture in _WHOLE_NORMS else m.head_size,),
    "attn_k_norm": lambda m: (_keys(m) if m.architecture in _WHOLE_NORMS else m.head_size,),
    "attn_sinks": lambda m: (m.heads,),
    "attn_q_a": lambda m: (m["q_lora_rank"], m.width),
    "attn_q_a_norm": lambda m: (m["q_lora_rank"],),
    "attn_q_b": lambda m: (_queries(m), m["q_lora_rank"]),
    "attn_kv_a_mqa": lambda m: (m["kv_lora_rank"] + m["qk_rope_head_dim"], m.width),
    "attn_kv_a_norm": lambda m: (m["kv_lora_rank"],),
    "attn_kv_b": lambda m: (m.heads * (m["qk_nope_head_dim"] + m["v_head_dim"]), m["kv_lora_rank"]),
    "ffn_gate": lambda m: (m["intermediate_size"], m.width),
    "ffn_up": lambda m: (m["intermediate_size"] * (1 + (m.architecture in _FUSED_GATES)), m.width),
    "ffn_down": lambda m: (m.width, m["intermediate_size"]),
    "ffn_gate_inp.scale": lambda m: (m.width,),
    "ffn_down_exps.scale|exp_probs_b": lambda m: (m["num_experts"],),
    "ffn_gate_inp": lambda m: (m["num_experts"], m.width),
    "ffn_(gate|up)_exps": lambda m: (m["num_experts"], _expert(m), m.width),
    "ffn_gate_up_exps": lambda m: (m["num_experts"], 2 * _expert(m), m.width),
    "ffn_down_exps": lambda m: (m["num_experts"], m.width, _expert(m)),
    "ffn_gate_inp_shexp": lambda m: (1, m.width),
    "ffn_(gate|up)_shexp": lambda m: (_shared(m), m.width),
    "ffn_down_shexp": lambda m: (m.width, _shared(m)),
    "attn_gate": lambda m: (_delta_values(m), m.width),
    "ssm_in": lambda m: (_qkv(m) + _delta_values(m), m.width),
    "ssm_conv1d": lambda m: (_qkv(m), 1, m["linear_conv_kernel_dim"]),
    "ssm_(a|dt)": lambda m: (m["linear_num_value_heads"],),
    "ssm_(alpha|beta)": lambda m: (m["linear_num_value_heads"], m.width),
    "ssm_ba": lambda m: (2 * m["linear_num_value_heads"], m.width),
    "ssm_norm": lambda m: (m["linear_value_head_dim"],),
    "ssm_out": lambda m: (m.width, _delta_values(m)),
    "shortconv.conv": lambda m: (m.width, 1, m["conv_L_cache"]),
    "shortconv.in_proj": lambda m: (3 * m.width, m.width),
    "shortconv.out_proj": lambda m: (m.width, m.width),
    "per_layer_token_embd": lambda m: (m["vocab_size_per_layer_input"], m.layers * _extra(m)),
    "per_layer_model_proj": lambda m: (m.layers * _extra(m), m.width),
    "per_layer_proj_norm": lambda m: (_extra(m),),
    "inp_gate": lambda m: (_extra(m), m.width),
    "proj": lambda m: (m.width, _extra(m)),
    r"\w+_norm(_\d)?": lambda m: (m.width,),
}
_ANY = re.compile("|".join(rf"(?P<_{at}>{own})" for at, own in enumerate(_SHAPES)))
_RULES = list(_SHAPES.values())


def shape_of(name: str, layer: ModelSpec) -> Shape | None:
    """Return the shape of a weight or a bias, or None if only llama.cpp will check it."""
    match = _ANY.fullmatch(re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name))
    if not (match and match.lastgroup):
        return None
    shape = _RULES[int(match.lastgroup[1:])](layer)
    return shape[: max(len(shape) - 1, 1)] if name.endswith(".bias") else shape
