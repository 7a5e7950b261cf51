"""Shrink the default config of a transformers model type, by rules on the names of its fields."""

import re

import transformers as hf

VOCABULARY, WIDTH, HEADS, HEAD_WIDTH, EXPERTS = 256, 64, 2, 32, 4
FIRST_SPECIAL_TOKEN = 200
MROPE_SECTION = [4, 6, 6]  # These add up to half of a head's width.

LAYER_COUNT = re.compile(r"(.*_)?(layers?|depth|num_blocks)")
NOT_LAYER_COUNT = re.compile(r".*(feat_extract|feature|shared|window|dense|predict|mtp|min_).*")
TOKEN = re.compile(r".*(token_ids?|token_index|_(start|end|pad|bos|eos|patch|newline)_id)")

# The first pattern that matches the whole name of a field gives the largest value it may keep.
LIMITS = {
    r".*vocab_size.*|.*_vocab|codebook_size|num_embeddings": VOCABULARY,
    r".*(num_kv_shared_layers|nextn_predict_layers|mtp.*layers)": 0,
    r"first_k_dense_replace|.*num_dense_layers|n_group|topk_group|n_groups|num_expert_group": 1,
    r".*(_interval|layer_period|window_pattern|every_n_layers|layer_group_size)": 2,
    r".*(layer_offset|layer_start_index|layer_end_index|shared_experts?)": 1,
    r".*experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts": 2,
    r".*_experts|zero_expert_num": EXPERTS,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r".*(?<!d_)(?<!dim_)head|.*heads|num_.*heads_per_.*|o_groups": HEADS,
    r"rotary_dim": HEAD_WIDTH // 2,
    r"qk_head_dim": 2 * HEAD_WIDTH,
    r".*(head_dim|d_head|dim_head|head_size)|d_kv|kv_channels|.*(d_state|state_size)": HEAD_WIDTH,
    r".*_rank|.*chunk_size|num_queries|num_query_tokens|index_topk": 32,
    r"(moe|expert)_.*(intermediate|hidden)_size": 96,
    r".*(intermediate_(size|dim)|ffn_(dim|hidden_size)|mlp_dim|feed_?forward|linear_units).*": 128,
    r"d_ff|dff|dim_ff|d_inner|n_inner|mamba_d_ssm": 2 * WIDTH,
    r".*max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions": 512,
    r"max_source_positions": 64,
    r"(?!.*(mel|input_feat|projection_input|patch_dim|^input_dim)).*"
    r"(hidden_sizes?|_dims?|_channels?|_width|embedding_size|projection_size|proj_size|output_size"
    r"|upsample_groups|hidden_size_.*|_dim_per_stage)|dim|d_model|n_embd|d_latents": WIDTH,
    r"num_filters": 8,
    r"depths|stage_num_blocks|stage_numb_of_layers|block_sizes|num_block_repeats": 1,
    r"num_(codebooks|quantizers|code_groups)|n_codebooks|mm_tokens_per_image": 4,
}
LIMITS = {re.compile(pattern): limit for pattern, limit in LIMITS.items()}

# Some default configs leave out these fields, without which their models cannot be built.
REQUIRED = {
    "head_dim": HEAD_WIDTH,
    "moe_intermediate_size": 96,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_key_value_heads": HEADS,
    "vocab_size": VOCABULARY,
}

# These fields are set after the rules, in every config or sub-config of the type.
OVERRIDES = {
    **{
        f"{family}_text": {"rope_parameters": {"mrope_section": MROPE_SECTION}}
        for family in ("qwen2_vl", "qwen2_5_vl", "glm4v", "glm_ocr", "glm_image")
    },
    "glm4v_moe_text": {"rope_parameters": {"mrope_section": [2, 3, 3]}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "layoutlmv3": {"visual_embed": False, "coordinate_size": 8, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mamba2": {"num_heads": 2 * HEADS},
    "mobilebert": {"intra_bottleneck_size": WIDTH, "embedding_size": 32},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "swin": {"window_size": 2},
    "donut-swin": {"window_size": 2},
    "xmod": {"default_language": "en_XX"},
}

# These are further forms of a type, in which transformers builds other layers.
VARIANTS = {
    "t5-gated": (
        "t5",
        {
            "feed_forward_proj": "gated-gelu",
            "dense_act_fn": "gelu_new",
            "is_gated_act": True,
            "tie_word_embeddings": False,
        },
    ),
    "dinov2-swiglu": ("dinov2", {"use_swiglu_ffn": True, "mlp_ratio": 3}),
}


def tiny_config(name, derive):
    """Return the tiny config of a type or variant.

    With ``derive``, the fields that default to None are left for the config class to compute,
    or are given a value where some classes need one.
    """
    model_type, changes = VARIANTS.get(name, (name, {}))
    return _shrunk(hf.CONFIG_MAPPING[model_type](), derive, {}, changes)


def _shrunk(config, derive, tokens, changes):
    kind = type(config)
    fields = config.to_dict()
    for key in ("transformers_version", "model_type", "_name_or_path"):
        fields.pop(key, None)
    fields = _limited(_with_few_layers(fields), tokens)
    _shrink_images(fields)
    if derive:
        unset = {key: REQUIRED[key] for key in REQUIRED if fields.get(key, 0) is None}
        fields = {key: v for key, v in fields.items() if getattr(kind, key, 0) is not None} | unset
    for key, value in vars(config).items():
        if isinstance(value, hf.PreTrainedConfig):
            fields[key] = _shrunk(value, derive, tokens, {}).to_dict()
    return kind(**fields | OVERRIDES.get(config.model_type, {}) | changes)


def _with_few_layers(fields):
    """Keep one layer of each kind that the per-layer lists name, and at least two."""
    fields = dict(fields)
    counts = {
        key: value
        for key, value in fields.items()
        if type(value) is int and LAYER_COUNT.fullmatch(key) and not NOT_LAYER_COUNT.fullmatch(key)
    }
    for count in sorted({count for count in counts.values() if count > 2}):
        lists = {
            key: value
            for key, value in fields.items()
            if isinstance(value, list | tuple) and len(value) == count
        }
        if count <= 7 and any(not re.search("layer|type|pattern", key) for key in lists):
            continue  # The count is one of stages, each with its own width.
        kinds = [
            repr([values[i] for values in lists.values() if len(set(map(repr, values))) <= 4])
            for i in range(count)
        ]
        kept = sorted({kinds.index(kind) for kind in kinds})[:4]
        kept = kept if len(kept) > 1 else [0, 1]
        fields |= {key: [values[i] for i in kept] for key, values in lists.items()}
        fields |= {key: len(kept) for key, value in counts.items() if value == count}
        if per_layer := fields.get("per_layer_config"):
            fields["per_layer_config"] = {
                kept.index(int(i)): layer for i, layer in per_layer.items() if int(i) in kept
            }
        if "out_features" in fields and "depths" not in fields:
            fields |= {"out_indices": None, "out_features": None}
    return fields


def _limited(fields, tokens):
    result = {key: _limit(str(key), value, tokens) for key, value in fields.items()}
    heads = fields.get("num_attention_heads")
    if type(heads) is int and type(shared := fields.get("num_key_value_heads")) is int:
        result["num_key_value_heads"] = 1 if shared < heads else result["num_attention_heads"]
    if fields.get("mrope_section"):
        result["mrope_section"] = MROPE_SECTION
    if fields.get("pad_token_id", 0) is None:
        result["pad_token_id"] = 0
    return result


def _limit(key, value, tokens):
    if isinstance(value, dict):
        return value if "model_type" in value or "label" in key else _limited(value, tokens)
    if isinstance(value, list | tuple):
        if re.search(r"_(indexes|indices|idxs|layer_ids)$|feature_layer|(?<!_of)_layers$", key):
            is_deep = all(type(item) is int for item in value) and max(value, default=0) > 1
            if is_deep and key != "out_indices":
                return [0, 1] if len(value) > 1 and "feature" in key else [1]
        if key == "image_grid_pinpoints":
            return [[56, 56]]
        if "suppress_tokens" in key:
            return None
        return type(value)(_limit(key, item, tokens) for item in value)
    if type(value) is not int:
        return value
    if TOKEN.fullmatch(key):
        is_small = value < FIRST_SPECIAL_TOKEN
        return value if is_small else tokens.setdefault(value, FIRST_SPECIAL_TOKEN + len(tokens))
    for pattern, limit in LIMITS.items():
        if pattern.fullmatch(key):
            return limit if value > limit or (limit == WIDTH and value > 16) else value
    return value


def _shrink_images(fields):
    """Make an image four patches wide, or 64 pixels where the model pools it in stages."""
    patch, size = fields.get("patch_size"), fields.get("image_size")
    side = 4 * patch if type(patch) is int and patch >= 8 else 64
    if type(size) is int:
        fields["image_size"] = min(size, side)
    elif size:
        fields["image_size"] = [side] * len(size)
