"""How transformers loads a compressed-tensors model, and what it gets wrong."""

import re

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.compressed_tensors import arguments
from anyquant_plugins.models.libraries.transformers.architecture import (
    Architecture,
    architecture_of,
    is_sentence_transformer,
)
from anyquant_plugins.models.libraries.transformers.description import class_name
from anyquant_plugins.models.policy.layers import Role

EXPERT = re.compile(r"\.experts\.\d+\.")
_GENERATES = re.compile(r"CausalLM|Generation|LMHead")
_DECODED_TO_BFLOAT16 = [storage for storage, *_ in arguments.BLOCK_FLOATS.values()]
_CACHED_PROJECTION = re.compile(r"\.(k|v|qkv|kv_b)_proj\.weight$")


def architecture(plan: Plan) -> Architecture:
    return architecture_of(plan.checkpoint.tensors, plan.checkpoint.config)


def obstacle(info: TensorInfo, plan: Plan) -> str | None:
    known = architecture(plan).tensors.get(info.name)
    if known is not None and known.is_rearranged:
        return "transformers splits, joins or renames it while loading, but only as floats"
    parts = architecture(plan).parts
    if known is not None and known.is_read and any(part.has_weight_buffers for part in parts):
        return "transformers reads it while loading, and cannot decode this model that early"
    if "weight." in info.name:
        return "transformers takes the end of its module's name for the tensor's"
    return None


def takes_embedding(info: TensorInfo, plan: Plan) -> bool:
    """Return whether a packed embedding is sure to load wherever this model is run.

    Models that generate are served by vLLM, which loads one in few architectures.
    """
    config, known = plan.checkpoint.config or {}, architecture(plan)
    table, name = known.tensors.get(info.name), class_name(config)
    if table is None or table.is_read or name is None or _GENERATES.search(name):
        return False
    return not config.get("is_encoder_decoder") and not any(
        part.has_weight_buffers or part.merged for part in known.parts
    )


def needs_decoding(plan: Plan) -> str | None:
    """Return why transformers must decode the weights as it loads them, if it must.

    Otherwise it keeps the layers packed, without a ``weight``, until the first call of the model.
    """
    model = architecture(plan)
    for info in plan.quantized:
        storage, known = arguments.layer_storage(info, plan), model.tensors.get(info.name)
        is_packed = "pack" in storage
        if is_packed and plan.roles[info.name] is Role.EMBEDDING:
            return f"{info.name} is a packed embedding"
        if storage in _DECODED_TO_BFLOAT16 and info.dtype != "bfloat16":
            return f"it would run {info.scheme} layers in bfloat16, and the rest in {info.dtype}"
        if known is not None and known.is_read and (is_packed or plan.activations is None):
            return f"it reads {info.name} while loading"
    if any(part.bypasses_forward for part in model.parts[:1]) and plan.activations is None:
        return "some of the model's methods run its layers directly"
    if is_sentence_transformer(plan.checkpoint):
        return "sentence-transformers runs the model's layers directly"
    return None


def problem(plan: Plan, is_mixed: bool) -> str | None:
    """Return why a plain ``from_pretrained`` would fail on this plan, if it would."""
    parts, reason = architecture(plan).parts, needs_decoding(plan)
    if any(info.scheme and info.scheme.transform for info in plan.quantized):
        return "transformers ignores a transform_config, and would compute wrong outputs"
    if any(part.replaces_experts for part in parts):
        return "transformers expects this model's fused experts as separate layers"
    if any(part.misreads_compressed for part in parts):
        return "transformers cannot split or join this architecture's tensors in that format"
    if reason and any(part.has_weight_buffers for part in parts):
        return f"transformers cannot decode this model while loading it, although {reason}"
    if reason and is_mixed:
        return f"transformers cannot load a model of several schemes in which {reason}"
    all_fp8 = all(info.scheme and info.scheme.element.name == "fp8_e4m3" for info in plan.quantized)
    if not all_fp8 and any(info.scheme is None for info in _experts(plan)):
        return "transformers cannot load unquantized experts beside these layers"
    return None


def check_experts(plan: Plan, is_mixed: bool) -> None:
    """Raise if transformers would load the experts without an error, but with wrong values."""
    for info in _experts(plan):
        if info.scheme is None:
            continue
        if is_mixed:
            raise aq.CheckpointError(
                "transformers would load experts wrongly in a model of several schemes; use one"
            )
        storage, name = arguments.layer_storage(info, plan), arguments.plain_name(info.scheme)
        if storage == arguments.INTEGER and plan.activations is not None:
            raise aq.CheckpointError(
                f"with activations, {name} is stored unpacked, and transformers decodes only "
                "packed integers in experts; drop the activations, or use fp8_e4m3-row for both"
            )
        if not _loads_as_expert(info.scheme, storage):
            raise aq.CheckpointError(
                f"transformers would load experts in {name} wrongly; use "
                "symmetric integers by row or group, or FP8 by tensor or row"
            )


def notices(plan: Plan, is_mixed: bool) -> list[str]:
    messages = []
    if reason := problem(plan, is_mixed):
        messages.append(f"{reason}; load it with aq.load_pretrained.")
    elif is_mixed:
        messages.append(
            "Do not load this model with CompressedTensorsConfig(dequantize=True): transformers "
            "then decodes every layer by the first of its schemes."
        )
    elif (plan.activations or plan.kv_cache) and (reason := needs_decoding(plan)):
        messages.append(
            f"transformers will not round this model's activations, since {reason}; "
            "aq.load_pretrained does."
        )
    return messages + _cache_notices(plan)


def _experts(plan: Plan) -> list[TensorInfo]:
    """Return the weights of single experts that transformers stacks with a decoder of its own."""
    known = architecture(plan).tensors
    return [
        info
        for info in plan.tensors
        if len(info.shape) == 2
        if (known[info.name].is_merged if info.name in known else EXPERT.search(info.name))
    ]


def _loads_as_expert(scheme: aq.Scheme, storage: str) -> bool:
    if storage == arguments.FLOAT:
        return arguments.strategy_of(scheme)["strategy"] in ("tensor", "channel")
    return storage == arguments.PACKED and not scheme.asymmetric


def _cache_notices(plan: Plan) -> list[str]:
    if plan.kv_cache is None:
        return []
    if not any(_CACHED_PROJECTION.search(info.name) for info in plan.tensors):
        return ["transformers will ignore the KV-cache scales of this architecture."]
    config = plan.checkpoint.config or {}
    if "num_key_value_heads" not in (config.get("text_config") or config):
        return ["transformers cannot load this architecture with KV-cache scales."]
    return []
