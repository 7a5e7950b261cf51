"""How mlx-lm's tensors and config differ from those of transformers, for each model type."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import anyquant as aq

Config = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """The differences of one model type. Experts are stacked, and convolutions are channels-last.

    Attributes:
        prefixes: pairs of a name's start in transformers and in mlx-lm. The first to fit counts.
        stack: mlx-lm's name for the module that transformers calls ``experts``.
        projections: transformers' names for an expert's gate, up and down projections.
        fusion: how transformers joins all the experts' gates and up projections, if its
            checkpoints do: in ``"halves"`` or ``"alternating"``.
        shifts_norms: whether transformers multiplies by ``1 + weight`` where mlx-lm stores the sum.
        text: the model type and class of the language model, which is all that mlx-lm keeps.
        model_type: mlx-lm's name for the type, if it has another.
        floats: a pattern of further layers that mlx-lm cannot load quantized.
        needs: keys of the config that are derived from others where they are absent.
    """

    prefixes: tuple[tuple[str, str], ...] = ()
    stack: str = "switch_mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fusion: str | None = None
    shifts_norms: bool = False
    text: tuple[str, str] | None = None
    model_type: str | None = None
    floats: str | None = None
    needs: tuple[str, ...] = ()


_PLAIN = """
    cohere deepseek_v2 ernie4_5 ernie4_5_moe falcon_mamba gemma gemma2 glm4 granite helium
    hunyuan_v1_dense llama mamba ministral3 mistral nemotron olmo2 olmo3 olmoe phi phi3 qwen2 qwen3
    seed_oss smollm3 stablelm starcoder2
"""
# Multimodal checkpoints keep the language model under either of two prefixes.
_WRAPPED = (
    ("language_model.", "language_model."),
    ("model.language_model.", "language_model.model."),
    ("model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
)
_NEOX = (
    ("gpt_neox.layers.", "model.h."),
    ("gpt_neox.", "model."),
    ("embed_out.", "model.embed_out."),
    ("lm_head.", "model.embed_out."),
)
_NUMBERED = ("w1", "w3", "w2")
_LATENT = Family(floats=r"\.kv_b_proj\.")  # mlx-lm would split this layer, and round it again.
_GEMMA4 = Family(
    stack="experts.switch_glu",
    fusion="halves",
    needs=("global_head_dim", "num_global_key_value_heads"),
)
_QWEN3_5 = Family(_WRAPPED, shifts_norms=True, needs=("full_attention_interval", "num_experts"))
FAMILIES = dict.fromkeys(_PLAIN.split(), Family()) | {
    "afmoe": Family(stack="experts"),
    "cohere2": Family(needs=("sliding_window_pattern",)),
    "deepseek_v3": _LATENT,
    "dots1": Family(stack="experts"),
    "gemma3": Family(_WRAPPED, text=("gemma3_text", "Gemma3ForCausalLM"), needs=("vocab_size",)),
    "gemma3_text": Family(needs=("sliding_window_pattern",)),
    "gemma4": replace(
        _GEMMA4, prefixes=_WRAPPED, text=("gemma4_text", "Gemma4ForCausalLM"), needs=("vocab_size",)
    ),
    "gemma4_text": _GEMMA4,
    "glm4_moe": Family(needs=("head_dim", "rope_scaling")),
    "glm4_moe_lite": _LATENT,
    "gpt2": Family(
        (("transformer.", "model."), ("lm_head.", "lm_head."), ("", "model.")), needs=("n_ctx",)
    ),
    "gpt_bigcode": Family(needs=("n_inner",)),
    "gpt_neox": Family(_NEOX, needs=("rotary_emb_base", "rotary_pct")),
    "gpt_oss": Family(stack="experts", fusion="alternating"),
    "gptj": Family((("transformer.", "model."),)),
    "lfm2": Family(needs=("block_dim", "block_ff_dim", "full_attn_idxs")),
    "mistral3": Family(_WRAPPED, text=("mistral", "MistralForCausalLM")),
    "mixtral": Family(projections=_NUMBERED),
    "qwen2_5_vl": Family(_WRAPPED, text=("qwen2", "Qwen2ForCausalLM")),
    "qwen2_moe": Family(needs=("num_experts",)),
    "qwen2_vl": Family(_WRAPPED, text=("qwen2", "Qwen2ForCausalLM")),
    "qwen3_5": replace(_QWEN3_5, text=("qwen3_5_text", "Qwen3_5ForCausalLM")),
    "qwen3_5_moe": replace(_QWEN3_5, text=("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")),
    "qwen3_5_moe_text": replace(_QWEN3_5, model_type="qwen3_5_moe"),
    "qwen3_5_text": replace(_QWEN3_5, model_type="qwen3_5"),
    "qwen3_moe": Family(needs=("head_dim", "num_experts")),
    "qwen3_next": replace(_QWEN3_5, prefixes=()),
    "qwen3_vl": Family(_WRAPPED, text=("qwen3", "Qwen3ForCausalLM")),
}


def _full_layers(config: Config) -> list[int]:
    return [at for at, kind in enumerate(config["layer_types"]) if kind == "full_attention"]


def _period(config: Config) -> int:
    return _full_layers(config)[0] + 1


def _of_full_layers(key: str, config: Config) -> Any:
    return next(
        (own[key] for own in config["per_layer_config"].values() if key in own), config[key]
    )


# These give the keys that mlx-lm needs, and that transformers may leave out when it saves a config.
_DERIVED: dict[str, Callable[[Config], Any]] = {
    "block_dim": itemgetter("hidden_size"),
    "block_ff_dim": itemgetter("intermediate_size"),
    "full_attention_interval": _period,
    "full_attn_idxs": _full_layers,
    "global_head_dim": partial(_of_full_layers, "head_dim"),
    "num_global_key_value_heads": partial(_of_full_layers, "num_key_value_heads"),
    "head_dim": lambda config: config["hidden_size"] // config["num_attention_heads"],
    "n_ctx": itemgetter("n_positions"),
    "n_inner": lambda config: 4 * config["n_embd"],
    "num_experts": itemgetter("num_local_experts"),
    "rope_scaling": lambda _: None,
    "rotary_emb_base": itemgetter("rope_theta"),
    "rotary_pct": itemgetter("partial_rotary_factor"),
    "sliding_window_pattern": _period,
    "vocab_size": lambda config: config["text_config"]["vocab_size"],
}


def family_of(config: Config | None) -> Family | None:
    kind = (config or {}).get("model_type")
    return FAMILIES.get(kind) if isinstance(kind, str) else None


def mlx_config(config: Config, is_tied: bool) -> Config:
    """Return the config with the keys that mlx-lm reads, such as RoPE's older ones."""
    family = family_of(config) or Family()
    config = _with_older_rope(config) | {"tie_word_embeddings": is_tied}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = mlx_config(text, is_tied) | {"model_type": text.get("model_type")}
    if family.model_type:
        config["model_type"] = family.model_type
    for key in (key for key in family.needs if config.get(key) is None):
        with suppress(ArithmeticError, AttributeError, LookupError, TypeError):
            config[key] = _DERIVED[key](config)  # What it follows from may be absent too.
    return config


def _with_older_rope(config: Config) -> Config:
    older, rope = {}, config.get("rope_parameters")
    if config.get("model_type") in ("gemma3_text", "olmo3") and isinstance(rope, dict):
        if isinstance(local := rope.get("sliding_attention"), dict):
            older["rope_local_base_freq"] = local.get("rope_theta")
        rope = rope.get("full_attention", rope)
    if isinstance(rope, dict):
        older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if (kind := rope.get("rope_type", "default")) != "default":
            older["rope_scaling"] = {"type": kind} | rope
    return older | config


def text_config(config: Config, family: Family) -> Config:
    """Return the config of the language model alone."""
    assert family.text is not None
    inner, (kind, name) = config.get("text_config", config), family.text
    if not isinstance(inner, dict):
        raise aq.FileFormatError(f"text_config must be an object, not {inner!r:.80}")
    if inner.get("model_type") == "ministral3":
        kind, name = "ministral3", "Ministral3ForCausalLM"
    shared = {k: config[k] for k in ("dtype", "torch_dtype", "eos_token_id") if config.get(k)}
    tie = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    text = {key: value for key, value in inner.items() if key != "vision_config"}
    return shared | text | tie | {"model_type": kind, "architectures": [name]}
