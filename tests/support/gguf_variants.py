"""The model type, the tokenizer and the settings of each tiny model that is written as GGUF."""

import torch

ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [*range(1, 7)]}
LONG |= {"partial_rotary_factor": 0.75}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MINISTRAL = YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL |= {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16, "factor": 8.0}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.6}
GRANITE |= {"logits_scaling": 0.8, "tie_word_embeddings": True}
NEOX = {"num_key_value_heads": 4, "hidden_act": "gelu_new", "use_parallel_residual": False}
NEOX |= {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}
MODELS = {
    "llama2": ("llama", "sentencepiece", {"dtype": torch.float16, "num_key_value_heads": 4}),
    "llama3": ("llama", "llama3", {"rope_parameters": LLAMA3 | ORIGINAL | {"rope_theta": 500.0}}),
    "linear": ("llama", "smollm", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "yarn": ("llama", "smollm", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    "biases": ("llama", "gpt2", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", "smollm", {"tie_word_embeddings": True, "dtype": torch.float32}),
    "mistral": ("mistral", "sentencepiece", {"sliding_window": 64}),
    "nemo": ("mistral", "tekken", {"head_dim": 32, "sliding_window": None}),
    "smollm3": ("smollm3", "smollm3", {"num_hidden_layers": 4}),
    "ministral3": ("ministral3", "tekken", {"head_dim": 32, "rope_parameters": MINISTRAL}),
    "granite": ("granite", "olmo2", GRANITE),
    "olmo2": ("olmo2", "olmo2", {}),
    "neox": ("gpt_neox", "gpt2", {"num_key_value_heads": 4, "hidden_act": "gelu_new"}),
    "neox-serial": ("gpt_neox", "gpt2", NEOX),
    "qwen2": ("qwen2", "qwen2", {"tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", "qwen2", {"rope_parameters": YARN | {"rope_theta": 1e6}}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32}),
    "gpt2": ("gpt2", "gpt2", {"n_inner": 96}),
    "gemma2": ("gemma2", "gemma", GEMMA | {"final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", "gemma", GEMMA | {"num_hidden_layers": 6}),
    "gemma3-scaled": (
        "gemma3_text",
        "gemma",
        GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE},
    ),
    "phi3": ("phi3", "sentencepiece", {"original_max_position_embeddings": 128}),
    "phi3-long": ("phi3", "gpt2", {"rope_parameters": LONG, **ORIGINAL}),
    "mixtral": ("mixtral", "sentencepiece", {"num_local_experts": 4}),
    "qwen2-moe": ("qwen2_moe", "qwen2", EXPERTS | {"shared_expert_intermediate_size": 96}),
    "qwen3-moe": ("qwen3_moe", "qwen2", EXPERTS | {"norm_topk_prob": True}),
}

DELTA = {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ROUTED |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "num_hidden_layers": 3}
LATENT = ROUTED | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 64}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24}
GROUPS = {"n_group": 4, "topk_group": 2, "n_shared_experts": 2}
DEEPSEEK_YARN = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
OSS |= {"sliding_window": 16, "max_position_embeddings": 131072}
CONVOLVED = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 16, "num_hidden_layers": 4}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "pad_token_id": 3}
GEMMA4_SMALL = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "final_logit_softcapping": 3.0}
GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "top_k_experts": 2}
GEMMA4_LARGE |= {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 4}
# llama.cpp divides the gates' variance by one less than their number, which shows if they are few.
GEMMA3N = {"head_dim": 16, "sliding_window": 16, "num_hidden_layers": 25, "intermediate_size": 1024}
GEMMA3N |= {"num_kv_shared_layers": 5}
# A GGUF file of these is not read as a model.
WRITTEN_ONLY = {
    "qwen3.5": ("qwen3_5_text", "qwen35", DELTA),
    "qwen3.5-even": (
        "qwen3_5_text",
        "qwen35",
        DELTA | {"linear_num_value_heads": 2, "full_attention_interval": 2},
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", "qwen35", DELTA | SHARED),
    "qwen3-next": ("qwen3_next", "qwen2", DELTA | SHARED),
    "gpt-oss": ("gpt_oss", "gpt4o", OSS),
    "deepseek-v3": ("deepseek_v3", "deepseek", LATENT | GROUPS | DEEPSEEK_YARN),
    "glm4-moe": ("glm4_moe", "llama3", ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "glm4-moe-lite": ("glm4_moe_lite", "llama3", LATENT | {"q_lora_rank": None}),
    "lfm2": ("lfm2", "llama3", CONVOLVED | {"block_multiple_of": 32, "intermediate_size": 128}),
    "lfm2-moe": ("lfm2_moe", "smollm3", CONVOLVED | EXPERTS | {"num_dense_layers": 1}),
    "gemma4": ("gemma4_text", "gemma", GEMMA4 | GEMMA4_SMALL),
    "gemma4-moe": ("gemma4_text", "gemma", GEMMA4 | GEMMA4_LARGE | {"moe_intermediate_size": 32}),
    "gemma3n": ("gemma3n_text", "gemma", GEMMA3N),
    "gemma": ("gemma", "gemma", {"head_dim": 32}),
    "arcee": ("arcee", "llama3", {}),
    "olmoe": (
        "olmoe",
        "gpt2",
        {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    ),
    "glm4": ("glm4", "llama3", {"head_dim": 32}),
    "starcoder2": ("starcoder2", "smollm", {}),
}

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "image_size": 32}
TOWER |= {"num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32}
QWEN_TOWER |= {"embed_dim": 32, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
SECTIONS = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [3, 3, 2]}
QWEN_VL = {"head_dim": 16, "rope_parameters": SECTIONS}


def _wrapped(wrapper, vision, kind, tokenizer, settings, **outer):
    outer |= {"model_type": wrapper, "vision_config": vision}
    return kind, tokenizer, settings | {"wrapper": outer}


WRAPPED = {
    "qwen3.5-vl": _wrapped("qwen3_5", QWEN_TOWER, *WRITTEN_ONLY["qwen3.5"]),
    "qwen3.5-moe-vl": _wrapped("qwen3_5_moe", QWEN_TOWER, *WRITTEN_ONLY["qwen3.5-moe"]),
    "gemma4-vl": _wrapped("gemma4", TOWER | {"num_key_value_heads": 2}, *WRITTEN_ONLY["gemma4"]),
    "gemma3-vl": _wrapped("gemma3", TOWER, *MODELS["gemma3"], mm_tokens_per_image=4),
    "mistral3": _wrapped("mistral3", TOWER, *MODELS["nemo"]),
    "idefics3": _wrapped("idefics3", TOWER, "llama", "smollm", {}, pad_token_id=0),
    "smolvlm": _wrapped("smolvlm", TOWER, "llama", "smollm", {}, pad_token_id=0),
    "qwen2-vl": _wrapped("qwen2_vl", QWEN_TOWER, "qwen2_vl_text", "qwen2", QWEN_VL),
    "qwen2.5-vl": _wrapped("qwen2_5_vl", QWEN_TOWER, "qwen2_5_vl_text", "qwen2", QWEN_VL),
    "qwen3-vl": _wrapped("qwen3_vl", QWEN_TOWER, "qwen3_vl_text", "qwen2", QWEN_VL),
    "qwen3-vl-moe": _wrapped(
        "qwen3_vl_moe",
        QWEN_TOWER,
        "qwen3_vl_moe_text",
        "qwen2",
        QWEN_VL | EXPERTS | {"moe_intermediate_size": 96},
    ),
}
VARIANTS = MODELS | WRITTEN_ONLY | WRAPPED
