"""The lists of tensors and the settings that several families share."""

from typing import Any

from gguf import Keys

from anyquant_plugins.models.formats.gguf.family import ModelSpec

NORMS = "{input,post_attention}_layernorm.weight"
ATTENTION = "self_attn.{q,k,v,o}_proj.weight"
QKV_BIASES = "self_attn.{q,k,v}_proj.bias"
QK_NORMS = "self_attn.{q,k}_norm.weight"
MLP = "mlp.{gate,up,down}_proj.weight"
EXPERTS = "mlp.{gate,experts.*.gate_proj,experts.*.up_proj,experts.*.down_proj}.weight"

EXPERT_COUNTS = {
    Keys.LLM.EXPERT_COUNT: "num_experts",
    Keys.LLM.EXPERT_USED_COUNT: "num_experts_per_tok",
}
EXPERT_SIZES = EXPERT_COUNTS | {Keys.LLM.EXPERT_FEED_FORWARD_LENGTH: "moe_intermediate_size"}
WINDOW = {Keys.Attention.SLIDING_WINDOW: "sliding_window"}

TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
GELUS = (*TANH_GELUS, "gelu")
TIED = {"tie_word_embeddings": True}
UNTIED = {"tie_word_embeddings": (False,)}  # llama.cpp needs a head in some families.


def even_heads(model: ModelSpec) -> dict[str, Any]:
    """Raise unless the heads share the width among them, as llama.cpp assumes in some families."""
    model.config.require("head_dim", model.width // model.heads)
    return {}


def require_period(model: ModelSpec, period: int, first: int, other: str = "sliding") -> None:
    """Raise unless full attention is in every ``period`` layers, from the index ``first``."""
    kinds = ("full" if at % period == first else other for at in range(model.layers))
    model.config.require("layer_types", [f"{kind}_attention" for kind in kinds])


def leading_dense(model: ModelSpec, index: int) -> dict[str, Any]:
    return {"is_dense": index < model.config.count("first_k_dense_replace", least=0)}
