"""Finds the config of transformers from which a GGUF file's settings would be written."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from anyquant import CheckpointError
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.architectures.gemma import GEMMAS
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.families import family_for
from anyquant_plugins.models.formats.gguf.family import GgufFamily, ModelSpec
from anyquant_plugins.models.formats.gguf.hyperparameters import settings_of
from anyquant_plugins.models.formats.gguf.rope import llama3_factors

# Each GGUF key, without the architecture's name before it, maps to its key in a config.
_KEYS = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
# llama.cpp computes the same whatever these say, or the config takes them from elsewhere.
_IDLE = {
    *("vocab_size", "pooling_type", "attention.causal", "attention.sliding_window"),
    *("context_length", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
}
_LLAMA3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def config_of(stored: Checkpoint, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config, from the metadata and from the tensors that are present."""
    own, tensors = _own_settings(stored, metadata), stored.tensors
    kind, family = family_for(metadata.get("general.architecture"), bool(own.get("expert_count")))
    if "token_embd.weight" not in tensors or len(tensors["token_embd.weight"].shape) != 2:
        raise CheckpointError("it has no token_embd.weight")
    config = _usual_config(stored, metadata, own, kind, family)
    # Where the key heads have an alias, it is the key of the query heads.
    renamed = {usual: x for usual, x in family.aliases.items() if usual != "num_key_value_heads"}
    return {renamed.get(key, key): value for key, value in config.items()}


def _usual_config(
    stored: Checkpoint, metadata: Mapping[str, Any], own: JsonValues, kind: str, family: GgufFamily
) -> dict[str, Any]:
    """Return the config under the keys that most model types use."""
    tensors = stored.tensors
    keys = {
        key.removeprefix("{arch}."): x for key, x in {**family.counts, **family.numbers}.items()
    }
    config = {ours: own.get(key) for key, ours in (_KEYS | keys).items() if own.get(key)}
    config |= {"model_type": kind, "architectures": [family.model_class], "dtype": "float32"}
    config["vocab_size"] = tensors["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in tensors
    for use in ("bos", "eos", "padding"):
        config[f"{use[:3]}_token_id"] = metadata.get(f"tokenizer.ggml.{use}_token_id")
    if kind == "gpt2":
        return config
    if kind == "bert":
        return config | {"type_vocab_size": metadata.get("tokenizer.ggml.token_type_count", 2)}
    width, heads = own.count("embedding_length"), own.count("attention.head_count")
    config.setdefault("num_key_value_heads", heads)
    size = own.count("attention.key_length", width // heads)
    config |= {"head_dim": size, "rope_theta": own.number("rope.freq_base", 1e4)}
    if family.architecture in GEMMAS:
        is_deepest = own.count("block_count") == GEMMAS[family.architecture][1]
        config["query_pre_attn_scalar"] = width // heads if is_deepest else size
    elif family.architecture in ("llama", "phi3"):
        config["sliding_window"] = None  # llama.cpp has none for these.
    if kind in ("llama", "smollm3", "granite"):
        config["attention_bias"] = "blk.0.attn_output.bias" in tensors
        config["mlp_bias"] = "blk.0.ffn_down.bias" in tensors
    elif kind == "qwen2_moe":
        config["qkv_bias"] = "blk.0.attn_q.bias" in tensors
    elif kind == "qwen3_moe":
        config["norm_topk_prob"] = True
    elif kind == "gpt_neox":
        config["partial_rotary_factor"] = own.count("rope.dimension_count", size) / size
        config["use_parallel_residual"] = own.flag("use_parallel_residual", True)
        config["hidden_act"] = "gelu_pytorch_tanh"
    elif kind == "phi3":
        config["partial_rotary_factor"] = own.count("rope.dimension_count", size) / size
        original = own.count("rope.scaling.original_context_length", own.get("context_length"))
        config["original_max_position_embeddings"] = original
    if scaling := _scaling(stored, own, config):
        config["rope_scaling"] = scaling
    return config


def check_reproduced(stored: Checkpoint, metadata: Mapping[str, Any], model: ModelSpec) -> None:
    """Raise unless the config, when it is exported, gives each of the file's settings."""
    settings = settings_of(model)
    for key, value in _own_settings(stored, metadata).values.items():
        written = settings.get(f"{model.architecture}.{key}")
        if isinstance(value, float) and isinstance(written, float):
            written = value if math.isclose(value, written, rel_tol=1e-6) else written
        is_usual = written is None and (value in (0, "none") or (value == 1 and "factor" in key))
        if not (value == written or is_usual or key in _IDLE):
            raise CheckpointError(
                f"no config gives its {model.architecture}.{key} of {value!r:.80}"
            )


def _own_settings(stored: Checkpoint, metadata: Mapping[str, Any]) -> JsonValues:
    """Return the architecture's keys. Floats get their shortest decimal, so 1e-05 stays 1e-05."""
    prefix, own = f"{metadata.get('general.architecture')}.", {}
    for key, value in metadata.items():
        if key.startswith(prefix):
            is_short = isinstance(value, float) and abs(value) < 1e38
            own[key.removeprefix(prefix)] = float(str(np.float32(value))) if is_short else value
    return JsonValues(stored.source.path, own)


def _scaling(stored: Checkpoint, own: JsonValues, config: dict[str, Any]) -> dict[str, Any] | None:
    def factors(name: str) -> list[float]:
        info = stored.tensors.get(f"{name}.weight")
        if info is None or not 0 < info.size <= config["head_dim"] // 2:
            raise CheckpointError(f"its {name}.weight does not fit its heads")
        return [float(str(x)) for x in floats_of(stored.read(info.name)).ravel()]

    kind, gain = own.get("rope.scaling.type"), own.number("rope.scaling.attn_factor", 1)
    if "rope_freqs.weight" in stored.tensors:
        wanted = factors("rope_freqs")
        scaling = {"rope_type": "llama3", "factor": max(wanted), **_LLAMA3}
        made = llama3_factors(
            JsonValues(own.path, scaling), config["rope_theta"], config["head_dim"]
        )
        if len(made) == len(wanted) and np.allclose(made, wanted, rtol=1e-5):
            return scaling
        # Any other factors are those of LongRoPE, if they are the same at every length.
        scaling = {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}
        context = {"original_max_position_embeddings": own.count("context_length")}
        return scaling | context | {"long_factor": wanted, "short_factor": wanted}
    if "rope_factors_long.weight" in stored.tensors:
        both = {f"{x}_factor": factors(f"rope_factors_{x}") for x in ("long", "short")}
        return {"rope_type": "longrope", "attention_factor": gain, **both}
    if kind not in ("linear", "yarn"):
        return None
    scaling = {"rope_type": kind, "factor": (factor := own.number("rope.scaling.factor"))}
    if kind == "yarn":
        original = own.count("rope.scaling.original_context_length", own.get("context_length"))
        scaling["original_max_position_embeddings"] = original
        if config["model_type"] == "ministral3":
            scaling["llama_4_scaling_beta"] = own.get("attention.temperature_scale", 0.0)
            scaling["rope_theta"] = config["rope_theta"]
        if gain != 1:
            scaling["attention_factor"] = gain * (1 + 0.1 * math.log(max(factor, 1)))
    return scaling
