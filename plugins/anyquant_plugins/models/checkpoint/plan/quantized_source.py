"""The checks on a source that is already quantized, which must keep its codes or be refused."""

from anyquant.errors import CheckpointError
from anyquant.ops.conversion import holds
from anyquant.ops.transposition import transposed
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, is_quantized
from anyquant_plugins.models.policy.conventions import ask_conventions

_REMEDY = (
    "use the original model, or run `anyquant dequantize` first to quantize it again on purpose"
)


def check_requantizing(checkpoint: Checkpoint, job: Job) -> None:
    """Raise if the job would quantize an already quantized source a second time."""
    if is_quantized(checkpoint) and (job.settings.scheme is None or job.calibration is not None):
        raise CheckpointError(f"{checkpoint.source.name} is already quantized; {_REMEDY}")
    if part := ask_conventions(
        lambda c: next(filter(c.is_quantized_part, checkpoint.tensors), None)
    ):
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
