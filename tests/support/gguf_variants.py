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
