"""GPT-2, its descendants with LayerNorm and biases, and gpt-oss."""

from typing import Any

from gguf import Keys

from anyquant_plugins.models.formats.gguf.architectures.parts import (
    EXPERT_COUNTS,
    GELUS,
    NORMS,
    TIED,
    UNTIED,
    WINDOW,
    even_heads,
    require_period,
)
from anyquant_plugins.models.formats.gguf.family import GgufFamily, ModelSpec


def _gpt_oss(model: ModelSpec) -> dict[str, Any]:
    require_period(model, 2, 1)
    return {}


_BOTH = ".{weight,bias}"
_NORMS = "{input,post_attention}_layernorm" + _BOTH
_ATTENTION = "self_attn.{q,k,v,o}_proj" + _BOTH
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}

FAMILIES = {
    "gpt2": GgufFamily(
        "gpt2",
        {"": "{ln_1,attn.c_attn,attn.c_proj,ln_2,mlp.c_fc,mlp.c_proj}" + _BOTH},
        {"": "{wte,wpe}.weight ln_f" + _BOTH},
        "transformer.",
        "h",
        defaults=TIED | {"n_positions": 1024, "layer_norm_eps": 1e-5},
        aliases={
            "num_hidden_layers": "n_layer",
            "hidden_size": "n_embd",
            "num_attention_heads": "n_head",
            "num_key_value_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "layer_norm_eps": "layer_norm_epsilon",
            "intermediate_size": "n_inner",
        },
        fixed={
            "activation_function": GELUS,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
        },
        by_layer=lambda model, _: {
            "intermediate_size": model.config.count("n_inner", 4 * model.width)
        },
        scalings=None,
        model_class="GPT2LMHeadModel",
    ),
    "gpt_neox": GgufFamily(
        "gptneox",
        {
            "": f"{_NORMS} attention.{{query_key_value,dense}}{_BOTH} "
            f"mlp.dense_{{h_to_4h,4h_to_h}}{_BOTH}"
        },
        {"": "embed_in.weight final_layer_norm" + _BOTH},
        "gpt_neox.",
        head="embed_out.weight",
        operations={"group_qkv": "attn_qkv"},
        defaults={
            "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5,
            "partial_rotary_factor": 0.25,
            "hidden_act": "gelu",
        },
        aliases={
            "num_key_value_heads": "num_attention_heads",
            "partial_rotary_factor": "rotary_pct",
            "rope_theta": "rotary_emb_base",
        },
        fixed={"hidden_act": GELUS, "attention_bias": (True,)},
        settings=lambda model: {
            Keys.LLM.USE_PARALLEL_RESIDUAL: model.config.flag("use_parallel_residual", True)
        },
        model_class="GPTNeoXForCausalLM",
    ),
    "starcoder2": GgufFamily(
        "starcoder2",
        {"": f"{_NORMS} {_ATTENTION} mlp.c_{{fc,proj}}{_BOTH}"},
        {"": "embed_tokens.weight norm" + _BOTH},
        defaults=TIED | {"layer_norm_eps": 1e-5},
        aliases={"layer_norm_eps": "norm_epsilon"},
        fixed={"hidden_act": GELUS, "use_bias": (True,)},
        settings=even_heads,
        lacks_window=True,
    ),
    "gpt_oss": GgufFamily(
        "gpt-oss",
        {
            "": f"{NORMS} {_ATTENTION} self_attn.sinks mlp.router{_BOTH} "
            "mlp.experts.{gate_up,down}_proj{,_bias}"
        },
        names={
            "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
            "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        },
        operations={"split_alternate_rows": "gate_up"},
        defaults={
            "head_dim": 64,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "rope_parameters": _YARN | {"truncate": False},
        },
        fixed=UNTIED | {"swiglu_limit": (7,), "swiglu_alpha": (1.702,), "attention_bias": (True,)},
        counts=EXPERT_COUNTS | WINDOW | {Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "intermediate_size"},
        settings=_gpt_oss,
    ),
}
