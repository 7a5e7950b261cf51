"""A source that is quantized already keeps its codes, or is refused."""

import re

from anyquant.checkpoint.exporters.exporter import Plan
from anyquant.checkpoint.plan.job import Job
from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.errors import CheckpointError
from anyquant.ops.conversion import holds
from anyquant.ops.transposition import transposed

_REMEDY = (
    "use the original model, or run `anyquant dequantize` first to quantize it again on purpose"
)
_OF_INPUTS = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")
_OF_CACHES = [f"{x}_{part}" for x in ("q", "k", "v", "kv") for part in ("scale", "zero_point")]
# How compressed-tensors, block FP8, GPTQ, AWQ and bitsandbytes name a layer's parts.
_QUANTIZED_PART = re.compile(r"\.(weight_packed|weight_scale(_inv)?|qweight|SCB|weight\.absmax)$")


def is_quantized(checkpoint: Checkpoint) -> bool:
    return any(info.scheme for info in checkpoint.tensors.values())


def runtime_scales(checkpoint: Checkpoint) -> set[str]:
    """The names that params of activations can have, for which another model has no place."""
    return {f"{module}.{end}" for module in checkpoint.activations for end in _OF_INPUTS} | {
        f"{module}.{end}" for module in checkpoint.kv_cache for end in _OF_CACHES
    }


def check_requantizing(checkpoint: Checkpoint, job: Job) -> None:
    if is_quantized(checkpoint) and (job.scheme is None or job.calibration is not None):
        raise CheckpointError(f"{checkpoint.source.name} is already quantized; {_REMEDY}")
    if part := next(filter(_QUANTIZED_PART.search, checkpoint.tensors), None):
        raise CheckpointError(
            f"{checkpoint.source.name} is already quantized, since it has {part}, but no config "
            "says how; give the model's whole folder, or use the original model"
        )


def check_conversions(plan: Plan) -> list[str]:
    """Raise unless every quantized tensor keeps its values, and return notices."""
    checkpoint, converted, decoded = plan.checkpoint, [], []
    for info in plan.tensors:
        stored = checkpoint.tensors.get(info.name)
        if stored is None or stored.scheme is None:
            continue
        scheme = transposed(stored.scheme) if info.name in plan.transposed else stored.scheme
        if info.scheme is None:
            decoded.append(info.name)
        elif holds(scheme, info.scheme):
            converted.append(info.name)
        else:
            raise CheckpointError(
                f"{checkpoint.source.name} is already quantized, and {info.scheme} cannot hold "
                f"the codes and scales of {info.name}, which is {stored.scheme}; {_REMEDY}"
            )
    notices = []
    if converted:
        notices.append(f"{len(converted)} layers were quantized already, and keep their codes.")
    if decoded:
        notices.append(f"{len(decoded)} quantized tensors, such as {decoded[0]}, become floats.")
    if (checkpoint.activations and plan.activations is None) or checkpoint.kv_cache:
        notices.append("The source's quantization of activations is not carried over.")
    return notices
