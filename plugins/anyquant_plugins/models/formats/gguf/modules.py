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
    prefix: str = "model."


def architecture_of(model: ModelSpec) -> ModuleTree:
    if own := {"gpt2": _gpt2, "gptneox": _neox, "bert": _bert}.get(model.architecture):
        return own(model)
    outer = {
        "embed_tokens": Module("token_embd", (model.vocabulary, model.width)),
        "norm": Module("output_norm", (model.width,)),
    }
    norms = {name: Module(theirs, (model.width,)) for name, theirs in model.family.norms.items()}
    return ModuleTree(outer, "layers", norms | _attention(model) | _feed_forward(model))


def _gpt2(model: ModelSpec) -> ModuleTree:
    outer = {
        "wte": Module("token_embd", (model.vocabulary, model.width)),
        "wpe": Module("position_embd", (model.context, model.width)),
        "ln_f": Module("output_norm", (model.width,), True),
    }
    names = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
    return ModuleTree(outer, "h", _gpt_block(model, names), "transformer.")


def _neox(model: ModelSpec) -> ModuleTree:
    outer = {
        "embed_in": Module("token_embd", (model.vocabulary, model.width)),
        "final_layer_norm": Module("output_norm", (model.width,), True),
    }
    attention = "input_layernorm", "attention.query_key_value", "attention.dense"
    feed_forward = "post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    return ModuleTree(outer, "layers", _gpt_block(model, attention + feed_forward), "gpt_neox.")


def _gpt_block(model: ModelSpec, names: tuple[str, ...]) -> Modules:
    width, inner = model.width, model.inner_width
    shapes = {
        "attn_norm": (width,),
        "attn_qkv": (3 * width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    return {name: Module(*own, True) for name, own in zip(names, shapes.items(), strict=True)}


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
    return ModuleTree(outer, "encoder.layer", block, "")


def _attention(model: ModelSpec) -> Modules:
    queries, keys = model.heads * model.head_size, model.key_heads * model.head_size
    has_bias = model.family.may_have_biases and model.config.flag("attention_bias")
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
    for part, rows in (("q", queries), ("k", keys)) if model.family.query_norm else ():
        size = model.head_size if model.family.query_norm == "head" else rows
        block[f"self_attn.{part}_norm"] = Module(f"attn_{part}_norm", (size,))
    return block | output


def _feed_forward(model: ModelSpec) -> Modules:
    config, width, inner = model.config, model.width, model.inner_width
    if model.architecture == "phi3":
        return {
            "mlp.gate_up_proj": Module("ffn_up", (2 * inner, width)),
            "mlp.down_proj": Module("ffn_down", (width, inner)),
        }
    if not model.experts:
        has_bias = model.family.may_have_biases and config.flag("mlp_bias")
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
