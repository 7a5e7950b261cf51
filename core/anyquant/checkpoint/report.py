"""What a run did, or would do."""

from collections.abc import Mapping
from dataclasses import dataclass

from anyquant.checkpoint.compute.pipeline import Record
from anyquant.checkpoint.output.target import Output
from anyquant.checkpoint.plan.job import Job
from anyquant.checkpoint.plan.plan import Plan
from anyquant.models.layers import Role
from anyquant.ops.transposition import transposed
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo

_UNMEASURED = Record(None, False)


@dataclass(frozen=True)
class LayerReport:
    """One quantized layer of a ``CheckpointReport``."""

    name: str
    shape: tuple[int, ...]
    scheme: str
    bits_per_weight: float
    sqnr_db: float | None  # None if converted, or after calibration, which moves weights on purpose


@dataclass(frozen=True)
class CheckpointReport:
    """What a run did. Bytes count weight files; ``bits_per_weight`` is over quantized layers."""

    source: str
    output: str
    format: str
    scheme: str
    method: str | None
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    overall_bits_per_weight: float
    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]  # tensor: why
    notices: tuple[str, ...]
    problems: tuple[str, ...] = ()  # of a dry run: each would stop a real one


def report_of(
    plan: Plan,
    job: Job,
    output: Output,
    nbytes: int,
    records: Mapping[str, Record],
    problems: list[str],
) -> CheckpointReport:
    checkpoint, quantized, notices = plan.checkpoint, plan.quantized, list(plan.notices)
    if output.path.suffix.lower() == ".safetensors" and checkpoint.source.side_files:
        notices.append("A single file has no config or tokenizer; give a folder to keep them.")
    own = registry().find("exporters", checkpoint.format)
    if own and own.name != job.format and (suffix := own.value.suffix):
        notices.append(
            f"Only the tensors are kept; for a model, name an output ending in {suffix}."
        )
    if rounded := [name for name, record in records.items() if record.rounded]:
        notices.append(f"Scales had to be rounded in {len(rounded)} layers, such as {rounded[0]}.")
    chose_scales = any(not checkpoint.tensors[info.name].scheme for info in quantized)
    return CheckpointReport(
        source=checkpoint.source.name,
        output=str(output.path),
        format=job.format,
        scheme=str(plan.scheme),
        method=job.settings.method if chose_scales else None,
        source_bytes=checkpoint.nbytes,
        output_bytes=nbytes,
        bits_per_weight=_bits(sum(i.nbytes for i in quantized), sum(i.size for i in quantized)),
        overall_bits_per_weight=_bits(nbytes, sum(info.size for info in plan.tensors)),
        layers=tuple(
            LayerReport(
                info.name,
                info.shape,
                _scheme_name(plan, info),
                _bits(info.nbytes, info.size),
                records.get(info.name, _UNMEASURED).sqnr_db,
            )
            for info in quantized
        ),
        skipped=plan.kept,
        notices=tuple(notices),
        problems=tuple(problems),
    )


def _scheme_name(plan: Plan, info: TensorInfo) -> str:
    """With blocks along the layer's input, as the user named them, however the matrix is stored."""
    assert info.scheme is not None
    turned = plan.roles[info.name] is Role.CONV1D and info.name not in plan.transposed
    return str(transposed(info.scheme) if turned else info.scheme)


def _bits(nbytes: int, values: int) -> float:
    return 8 * nbytes / values if values else 0.0
