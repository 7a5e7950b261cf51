"""Maps a model's tensors to the names and shapes that llama.cpp expects."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from anyquant import CheckpointError
from anyquant.extend import Plan, Shape
from anyquant_plugins.files.gguf.families import Model

_PREFIX = re.compile(r"^(model|transformer)\.")
_RECOMPUTED = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")
_ROTATED = re.compile(r"\.[qk]_proj\.(weight|bias)$")


class _Module(NamedTuple):
    gguf_name: str
    shape: Shape  # The weight's shape, as (outputs, inputs).
    biased: bool = False


def is_recomputed(name: str) -> bool:
    """Return whether the tensor is an attention mask or RoPE table, which llama.cpp recomputes."""
    return _RECOMPUTED.search(name) is not None


def is_rotated(name: str) -> bool:
    """Return whether the tensor belongs to a query or key projection, which RoPE follows."""
    return _ROTATED.search(name) is not None


def gguf_names(plan: Plan, model: Model) -> dict[str, str]:
    """Map each planned tensor to its GGUF name. Raise if the tensors do not match the config."""
    source = plan.checkpoint.source.name
    unplaced = {_PREFIX.sub("", info.name): info for info in plan.tensors}
    if len(unplaced) < len(plan.tensors):
        raise CheckpointError(f"{source} has tensors both with and without the model's prefix")
    names = {}
    for hf_name, gguf_name, shape in _tensors(model, "lm_head.weight" in unplaced):
        info = unplaced.pop(hf_name, None)
        if info is None:
            raise CheckpointError(
                f"{source} lacks the tensor {hf_name}, which its config calls for"
            )
        if info.shape != shape:
            raise CheckpointError(
                f"{source}: {info.name} has shape {info.shape}, but its config calls for {shape}"
            )
        names[info.name] = gguf_name
    for info in unplaced.values():
        raise CheckpointError(
            f"{source} has the tensor {info.name}, for which llama.cpp's {model.architecture} "
            "with this config has no place"
        )
    return names


def _tensors(model: Model, has_head: bool) -> Iterator[tuple[str, str, Shape]]:
    """Yield the Hugging Face name, GGUF name and shape of each tensor that the config implies.

    This is lazy, so a config with an absurd number of layers fails at the first missing one.
    """
    table = (model.vocabulary, model.width)
    if model.architecture == "gpt2":
        stack, block = "h", _gpt2_block(model)
        outer = {
            "wte": _Module("token_embd", table),
            "wpe": _Module("position_embd", (model.context, model.width)),
            "ln_f": _Module("output_norm", (model.width,), True),
        }
    else:
        stack, block = "layers", _llama_block(model)
        outer = {
            "embed_tokens": _Module("token_embd", table),
            "norm": _Module("output_norm", (model.width,)),
        }
    if has_head or not model.config.flag("tie_word_embeddings"):
        outer["lm_head"] = _Module("output", table)
    yield from _parameters(outer, "", "")
    for layer in range(model.layers):
        yield from _parameters(block, f"{stack}.{layer}.", f"blk.{layer}.")


def _parameters(
    modules: dict[str, _Module], hf_prefix: str, gguf_prefix: str
) -> Iterator[tuple[str, str, Shape]]:
    for name, module in modules.items():
        yield f"{hf_prefix}{name}.weight", f"{gguf_prefix}{module.gguf_name}.weight", module.shape
        if module.biased:
            yield (
                f"{hf_prefix}{name}.bias",
                f"{gguf_prefix}{module.gguf_name}.bias",
                module.shape[:1],
            )


def _gpt2_block(model: Model) -> dict[str, _Module]:
    width, inner = model.width, model.inner_width
    return {
        "ln_1": _Module("attn_norm", (width,), True),
        "attn.c_attn": _Module("attn_qkv", (3 * width, width), True),
        "attn.c_proj": _Module("attn_output", (width, width), True),
        "ln_2": _Module("ffn_norm", (width,), True),
        "mlp.c_fc": _Module("ffn_up", (inner, width), True),
        "mlp.c_proj": _Module("ffn_down", (width, inner), True),
    }


def _llama_block(model: Model) -> dict[str, _Module]:
    width, inner = model.width, model.inner_width
    queries, keys = model.heads * model.head_size, model.key_heads * model.head_size
    attention_bias, mlp_bias = (
        model.architecture == "llama" and model.config.flag(key)
        for key in ("attention_bias", "mlp_bias")
    )
    input_bias = attention_bias or model.architecture == "qwen2"
    block = {
        "input_layernorm": _Module("attn_norm", (width,)),
        "self_attn.q_proj": _Module("attn_q", (queries, width), input_bias),
        "self_attn.k_proj": _Module("attn_k", (keys, width), input_bias),
        "self_attn.v_proj": _Module("attn_v", (keys, width), input_bias),
        "self_attn.o_proj": _Module("attn_output", (width, queries), attention_bias),
        "post_attention_layernorm": _Module("ffn_norm", (width,)),
        "mlp.gate_proj": _Module("ffn_gate", (inner, width), mlp_bias),
        "mlp.up_proj": _Module("ffn_up", (inner, width), mlp_bias),
        "mlp.down_proj": _Module("ffn_down", (width, inner), mlp_bias),
    }
    if model.architecture == "qwen3":
        block["self_attn.q_norm"] = _Module("attn_q_norm", (model.head_size,))
        block["self_attn.k_norm"] = _Module("attn_k_norm", (model.head_size,))
    return block
