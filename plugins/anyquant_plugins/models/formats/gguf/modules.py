"""The modules of each architecture: their names in transformers and in GGUF, and their shapes."""

from typing import NamedTuple

from anyquant.common.arrays import Shape
from anyquant_plugins.models.formats.gguf.families import ModelSpec


class Module(NamedTuple):
    gguf_name: str
    shape: Shape  # The weight's shape, as (outputs, inputs).
    biased: bool = False


Modules = dict[str, Module]


class ModuleTree(NamedTuple):
    """``outer`` starts with the token embedding. In ``block``, ``{}`` stands for each expert."""

    outer: Modules
    stack: str
    block: Modules


def architecture_of(model: ModelSpec) -> ModuleTree:
    if model.architecture in ("gpt2", "bert"):
        return _gpt2(model) if model.architecture == "gpt2" else _bert(model)
    outer = {
        "embed_tokens": Module("token_embd", (model.vocabulary, model.width)),
        "norm": Module("output_norm", (model.width,)),
    }
    return ModuleTree(outer, "layers", _norms(model) | _attention(model) | _feed_forward(model))


def _gpt2(model: ModelSpec) -> ModuleTree:
    width, inner = model.width, model.inner_width
    outer = {
        "wte": Module("token_embd", (model.vocabulary, width)),
        "wpe": Module("position_embd", (model.context, width)),
        "ln_f": Module("output_norm", (width,), True),
    }
    block = {
        "ln_1": Module("attn_norm", (width,), True),
        "attn.c_attn": Module("attn_qkv", (3 * width, width), True),
        "attn.c_proj": Module("attn_output", (width, width), True),
        "ln_2": Module("ffn_norm", (width,), True),
        "mlp.c_fc": Module("ffn_up", (inner, width), True),
        "mlp.c_proj": Module("ffn_down", (width, inner), True),
    }
    return ModuleTree(outer, "h", block)


def _bert(model: ModelSpec) -> ModuleTree:
    width, inner, types = model.width, model.inner_width, model.config.count("type_vocab_size")
    outer = {
        "embeddings.word_embeddings": Module("token_embd", (model.vocabulary, width)),
        "embeddings.position_embeddings": Module("position_embd", (model.context, width)),
        "embeddings.token_type_embeddings": Module("token_types", (types, width)),
        "embeddings.LayerNorm": Module("token_embd_norm", (width,), True),
    }
    block = {
        "attention.self.query": Module("attn_q", (width, width), True),
        "attention.self.key": Module("attn_k", (width, width), True),
        "attention.self.value": Module("attn_v", (width, width), True),
        "attention.output.dense": Module("attn_output", (width, width), True),
        "attention.output.LayerNorm": Module("attn_output_norm", (width,), True),
        "intermediate.dense": Module("ffn_up", (inner, width), True),
        "output.dense": Module("ffn_down", (width, inner), True),
        "output.LayerNorm": Module("layer_output_norm", (width,), True),
    }
    return ModuleTree(outer, "encoder.layer", block)


def _norms(model: ModelSpec) -> Modules:
    names = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    if model.family.is_gemma:
        names |= {
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        }
    return {name: Module(theirs, (model.width,)) for name, theirs in names.items()}


def _attention(model: ModelSpec) -> Modules:
    queries, keys = model.heads * model.head_size, model.key_heads * model.head_size
    has_bias = model.architecture == "llama" and model.config.flag("attention_bias")
    output = {"self_attn.o_proj": Module("attn_output", (model.width, queries), has_bias)}
    if model.architecture == "phi3":
        return {
            "self_attn.qkv_proj": Module("attn_qkv", (queries + 2 * keys, model.width)),
            **output,
        }
    has_bias |= model.architecture.startswith("qwen2") and model.config.flag("qkv_bias", True)
    block = {
        f"self_attn.{part}_proj": Module(f"attn_{part}", (rows, model.width), has_bias)
        for part, rows in (("q", queries), ("k", keys), ("v", keys))
    }
    if model.architecture.startswith(("qwen3", "gemma3")):
        block |= {f"self_attn.{x}_norm": Module(f"attn_{x}_norm", (model.head_size,)) for x in "qk"}
    return block | output


def _feed_forward(model: ModelSpec) -> Modules:
    config, width, inner = model.config, model.width, model.inner_width
    if model.architecture == "phi3":
        return {
            "mlp.gate_up_proj": Module("ffn_up", (2 * inner, width)),
            "mlp.down_proj": Module("ffn_down", (width, inner)),
        }
    if not model.experts:
        has_bias = model.architecture == "llama" and config.flag("mlp_bias")
        return _gated("mlp", "", width, inner, has_bias)
    router = Module("ffn_gate_inp", (model.experts, width))
    if model.architecture == "llama":
        experts = _gated(
            "block_sparse_moe.experts.{}", "_exps", width, inner, names=("w1", "w3", "w2")
        )
        return {"block_sparse_moe.gate": router, **experts}
    block = _gated("mlp.experts.{}", "_exps", width, config.count("moe_intermediate_size"))
    if model.architecture == "qwen2moe":
        shared = config.count("shared_expert_intermediate_size")
        block |= _gated("mlp.shared_expert", "_shexp", width, shared)
        block["mlp.shared_expert_gate"] = Module("ffn_gate_inp_shexp", (1, width))
    return {"mlp.gate": router, **block}


def _gated(
    parent: str,
    suffix: str,
    width: int,
    inner: int,
    biased: bool = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Modules:
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {
        f"{parent}.{name}": Module(f"ffn_{part}{suffix}", shape, biased)
        for name, (part, shape) in zip(names, shapes.items(), strict=True)
    }
