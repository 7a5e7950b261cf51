"""The encoders, which llama.cpp runs as embedding models."""

from typing import Any

from gguf import Keys

from anyquant_plugins.models.formats.gguf.architectures.parts import GELUS, require_period
from anyquant_plugins.models.formats.gguf.family import GgufFamily, ModelSpec


def _modern(model: ModelSpec) -> dict[str, Any]:
    kinds = model.config.items("layer_types")[1:]
    period = model.config.count("global_attn_every_n_layers", 3)
    if kinds:
        period = [*kinds, "full_attention"].index("full_attention") + 1
    require_period(model, period, 0)
    return {Keys.Attention.SLIDING_WINDOW_PATTERN: period}


_ALL_HEADS = {"num_key_value_heads": "num_attention_heads"}

FAMILIES = {
    "bert": GgufFamily(
        "bert",
        {
            "": "attention.self.{query,key,value}.{weight,bias} intermediate.dense.{weight,bias} "
            "{attention.,}output.{dense,LayerNorm}.{weight,bias}"
        },
        {
            "": "embeddings.{word,position,token_type}_embeddings.weight "
            "embeddings.LayerNorm.{weight,bias}"
        },
        prefix="",
        stack="encoder.layer",
        head="",
        defaults={"type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"},
        aliases=_ALL_HEADS,
        fixed={
            "hidden_act": GELUS,
            "position_embedding_type": ("absolute",),
            "is_decoder": (False,),
        },
        counts={Keys.Tokenizer.TOKEN_TYPE_COUNT: "type_vocab_size"},
        scalings=None,
        model_class="BertModel",
    ),
    "modernbert": GgufFamily(
        "modern-bert",
        {"": "{attn.Wqkv,attn.Wo,mlp_norm,mlp.Wi,mlp.Wo}.weight", "layer": "attn_norm.weight"},
        {"": "{embeddings.tok_embeddings,embeddings.norm,final_norm}.weight"},
        prefix="",
        head="",
        unused={"": r"^(head|decoder)\."},
        defaults={
            "layer_norm_eps": 1e-5,
            "hidden_activation": "gelu",
            "rope_theta": 160000.0,
            "rope_local_base_freq": 1e4,
        },
        aliases=_ALL_HEADS
        | {
            "layer_norm_eps": "norm_eps",
            "rope_theta": "global_rope_theta",
            "rope_local_base_freq": "local_rope_theta",
        },
        fixed={"hidden_activation": GELUS},
        counts={Keys.Attention.SLIDING_WINDOW: "local_attention"},
        settings=_modern,
        scalings=(),
    ),
}
