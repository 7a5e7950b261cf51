"""Gemma's families. The last layers of the newer ones reuse the keys and values of earlier ones."""

from functools import partial
from typing import Any

from gguf import Keys

from anyquant_plugins.models.formats.gguf.architectures.parts import (
    ATTENTION,
    GELUS,
    MLP,
    NORMS,
    QK_NORMS,
    TANH_GELUS,
    TIED,
    WINDOW,
    require_period,
)
from anyquant_plugins.models.formats.gguf.family import GgufFamily, ModelSpec

# Each pair has the period of the layers with global attention, and the depth of the one model that
# scales attention scores by width / heads instead of the head size.
GEMMAS = {"gemma2": (2, 46), "gemma3": (6, 62)}
# llama.cpp fixes how many of Gemma 3n's first layers are sparse, and how many have their own keys.
_SPARSE_LAYERS, _KEYED_LAYERS = 10, 20


def _cap(model: ModelSpec) -> dict[str, Any]:
    key = "final_logit_softcapping"
    return {Keys.LLM.FINAL_LOGIT_SOFTCAPPING: model.config.number(key)} if model.meets(key) else {}


def _gemma2(model: ModelSpec) -> dict[str, Any]:
    period, deepest = GEMMAS[model.architecture]
    scalar = model.width // model.heads if model.layers == deepest else model.head_size
    model.config.require("query_pre_attn_scalar", scalar)
    model.config.require("sliding_window_pattern", period)
    require_period(model, period, period - 1)
    return _cap(model)


def _first_shared(model: ModelSpec) -> int:
    return model.layers - model.config.count("num_kv_shared_layers", least=0)


def _gemma3n_layer(model: ModelSpec, index: int) -> dict[str, Any]:
    sizes = model.config.get("intermediate_size")
    if isinstance(sizes, list):
        model.config.require("intermediate_size", sizes[:1] * model.layers)
    size = sizes[0] if isinstance(sizes, list) else sizes
    return {"intermediate_size": size, "shares_keys": index >= _first_shared(model)}


def _gemma3n(model: ModelSpec) -> dict[str, Any]:
    config, shared = model.config, max(model.layers - _KEYED_LAYERS, 0)
    require_period(model, 5, 4)
    config.require("num_kv_shared_layers", shared)
    if model.layers <= _SPARSE_LAYERS and not model.meets("activation_sparsity_pattern"):
        config.refuse("no activation_sparsity_pattern")
    sparsities = [0.95 * (index < _SPARSE_LAYERS) for index in range(model.layers)]
    config.require("activation_sparsity_pattern", sparsities)
    if config.get("final_logit_softcapping") != 30:
        config.refuse(f"final_logit_softcapping = {config.get('final_logit_softcapping')!r}")
    return {Keys.Attention.SHARED_KV_LAYERS: shared}


def _slides(model: ModelSpec, index: int) -> bool:
    """transformers always gives the last layer full attention."""
    if not (kinds := model.config.items("layer_types")):
        return (index + 1) % 6 != 0 and index < model.layers - 1
    return kinds[index : model.layers - 1][:1] == ["sliding_attention"]


def _gemma4_layer(model: ModelSpec, index: int) -> dict[str, Any]:
    config, shares, slides = model.config, index >= _first_shared(model), _slides(model, index)
    own: dict[str, Any] = {}
    if "per_layer_config" in config.values:  # Its keys are numbers that may start with zeros.
        table = config.section("per_layer_config")
        for key in (key for key in table.values if key.isdecimal() and int(key) == index):
            own |= table.section(key).values
        for key in own.keys() - {"head_dim", "num_key_value_heads"}:
            config.refuse(f"a {key} for one layer")
    elif not slides:
        own["head_dim"] = config.get("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and model.meets("num_global_key_value_heads"):
            own["num_key_value_heads"] = model["num_global_key_value_heads"]
    is_wide = shares and config.flag("use_double_wide_mlp")
    return own | {
        "intermediate_size": model["intermediate_size"] * (1 + is_wide),
        "shares_keys": shares,
        "has_values": not shares and (slides or not config.flag("attention_k_eq_v")),
    }


def _gemma4(model: ModelSpec) -> dict[str, Any]:
    config, first = model.config, _first_shared(model)
    slides = [_slides(model, index) for index in range(model.layers)]
    if first < model.layers and slides[: max(first, 0)][-2:] != [True, False]:
        config.refuse("shared keys that do not follow a sliding and a full layer")
    sizes = {(own, model.layer(index).head_size) for index, own in enumerate(slides)}
    if len(by_kind := dict(sizes)) < len(sizes):
        config.refuse("several head sizes in layers of one type")
    local, extra = by_kind.get(True, model.head_size), "hidden_size_per_layer_input"
    if model.meets(extra):
        config.require("vocab_size_per_layer_input", model.vocabulary)
    own = {
        **dict.fromkeys((Keys.Attention.KEY_LENGTH, Keys.Attention.VALUE_LENGTH), by_kind[False]),
        **dict.fromkeys((Keys.Attention.KEY_LENGTH_SWA, Keys.Attention.VALUE_LENGTH_SWA), local),
        Keys.Rope.DIMENSION_COUNT: by_kind[False],
        Keys.Rope.DIMENSION_COUNT_SWA: local,
        Keys.Attention.SLIDING_WINDOW_PATTERN: slides,
        Keys.Attention.SHARED_KV_LAYERS: model.layers - first,
        Keys.LLM.EMBD_LENGTH_PER_LAYER_INP: config.count(extra, 0, least=0),
    }
    if model.meets("enable_moe_block"):
        own[Keys.LLM.EXPERT_COUNT] = model["num_experts"]
        own[Keys.LLM.EXPERT_USED_COUNT] = model["top_k_experts"]
        own[Keys.LLM.EXPERT_FEED_FORWARD_LENGTH] = model["moe_intermediate_size"]
    return own | _cap(model)


_NORMS = f"{NORMS} {{pre,post}}_feedforward_layernorm.weight"
_QUERIES = f"{_NORMS} {MLP} self_attn.{{q_proj,q_norm,o_proj}}.weight"
_KEYS = "self_attn.k_{proj,norm}.weight"
_EXTRA_INPUTS = "{per_layer_input_gate,per_layer_projection,post_per_layer_input_norm}.weight"
_EXTRA_TABLES = (
    "{embed_tokens_per_layer,per_layer_model_projection,per_layer_projection_norm}.weight"
)
_SHIFTED = {"add_one": r"norm\.weight"}
_UNUSED = {"shares_keys": r"\.self_attn\.[kv]_"}
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_activation": TANH_GELUS,
    "use_bidirectional_attention": (False,),
}
_SIZES = TIED | {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_OLDER = _SIZES | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_TWO_ROPES = {"rope_theta": 1e6, "rope_local_base_freq": 1e4}
_NEWER = _SIZES | _TWO_ROPES | {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_CAPS = {
    Keys.LLM.ATTN_LOGIT_SOFTCAPPING: "attn_logit_softcapping",
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING: "final_logit_softcapping",
}
_windowed = partial(GgufFamily, counts=WINDOW)

FAMILIES = {
    "gemma": GgufFamily(
        "gemma",
        {"": f"{NORMS} {ATTENTION} {MLP}"},
        operations=_SHIFTED,
        defaults=TIED | {"head_dim": 256},
        fixed=_FIXED | {"hidden_act": GELUS, "tie_word_embeddings": (True,)},
    ),
    "gemma2": _windowed(
        "gemma2",
        {"": f"{_NORMS} {ATTENTION} {MLP}"},
        operations=_SHIFTED,
        defaults=_OLDER | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        fixed=_FIXED,
        numbers=_CAPS,
        settings=_gemma2,
        scalings=(),
        model_class="Gemma2ForCausalLM",
    ),
    "gemma3_text": _windowed(
        "gemma3",
        {"": f"{_NORMS} {ATTENTION} {QK_NORMS} {MLP}"},
        operations=_SHIFTED,
        defaults=_OLDER | _TWO_ROPES | {"vocab_size": 262208, "max_position_embeddings": 131072},
        fixed=_FIXED | {"attn_logit_softcapping": (None,)},
        settings=_gemma2,
        model_class="Gemma3ForCausalLM",
    ),
    "gemma3n_text": _windowed(
        "gemma3n",
        {
            "": f"{_QUERIES} {_EXTRA_INPUTS} altup.correct_output_scale "
            "altup.{correction_coefs,prediction_coefs,modality_router,router_norm}.weight "
            "laurel.{linear_left,linear_right,post_laurel_norm}.weight",
            "not shares_keys": f"{_KEYS} self_attn.v_proj.weight",
        },
        {
            "": f"{{embed_tokens,norm}}.weight {_EXTRA_TABLES} "
            "altup_{,unembed_}projections.{0,1,2}.weight"
        },
        operations={"pad_vocabulary": "per_layer_token", "fill_shared_layers": r"attn_[kv]"},
        unused=_UNUSED,
        defaults=_NEWER
        | {"num_kv_shared_layers": 15, "final_logit_softcapping": 30.0, "num_key_value_heads": 2},
        fixed=_FIXED
        | {"altup_active_idx": (0,), "altup_num_inputs": (4,), "altup_correct_scale": (True,)}
        | {"hidden_size_per_layer_input": (256,), "laurel_rank": (64,)},
        settings=_gemma3n,
        by_layer=_gemma3n_layer,
        scalings=(),
    ),
    "gemma4_text": _windowed(
        "gemma4",
        {
            "": f"{_QUERIES} layer_scalar",
            "not shares_keys": _KEYS,
            "has_values": "self_attn.v_proj.weight",
            "hidden_size_per_layer_input": _EXTRA_INPUTS,
            "enable_moe_block": "router.{proj.weight,scale,per_expert_scale} "
            "experts.{gate_up,down}_proj {pre,post}_feedforward_layernorm_2.weight "
            "post_feedforward_layernorm_1.weight",
        },
        {"": "{embed_tokens,norm}.weight", "hidden_size_per_layer_input": _EXTRA_TABLES},
        names={
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
        },
        unused=_UNUSED,
        defaults=_NEWER
        | {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 262144}
        | {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
        fixed=_FIXED | {"use_bidirectional_attention": (False, "vision")},
        settings=_gemma4,
        by_layer=_gemma4_layer,
        scalings=("proportional",),
    ),
}
