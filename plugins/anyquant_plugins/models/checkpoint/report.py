"""The report of what a checkpoint run did, or of what a dry run would do."""

from collections.abc import Mapping
from dataclasses import dataclass

from anyquant.ops.transposition import transposed
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.advice import advice_for, warning_for
from anyquant_plugins.models.checkpoint.compute.pipeline import OutcomeSummary
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.plan.format_choice import OWN_FORMAT
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.runtime import ask_runtimes
from anyquant_plugins.models.evaluation.loss import MeasuredLoss, in_words
from anyquant_plugins.models.policy.layers import INPUTS_FIRST
from anyquant_plugins.models.policy.problems import merged

_UNMEASURED = OutcomeSummary(None, False)


@dataclass(frozen=True)
class LayerReport:
    """One quantized layer of a ``CheckpointReport``.

    Attributes:
        name: the name of the weight tensor.
        shape: the shape that the weight is stored in.
        scheme: the name of the layer's scheme.
        bits_per_weight: the bits stored for each weight, including scales and zero points.
        sqnr_db: the signal-to-quantization-noise ratio in decibels. It is None in a dry run, for a
            layer that was already quantized, and after calibration, which moves weights on purpose.
    """

    name: str
    shape: tuple[int, ...]
    scheme: str
    bits_per_weight: float
    sqnr_db: float | None


@dataclass(frozen=True)
class CheckpointReport:
    """What ``quantize_checkpoint`` did, or would do if it was a dry run.

    Attributes:
        source: the source, as the caller named it.
        output: the path of the output.
        format: the name of the output format.
        scheme: the name of the main scheme. Single layers may have others.
        method: the chain of methods that chose the scales, or None if none were chosen.
        source_bytes: the size of the source's weight files.
        output_bytes: the size of the output's weight files.
        bits_per_weight: the mean over the quantized layers, including scales and zero points.
        overall_bits_per_weight: the bits of ``output_bytes``, divided by the number of all values.
        layers: a report on each quantized layer.
        skipped: the reason that each other tensor was not quantized, by name.
        notices: what the user should know about the result.
        problems: the errors that a dry run found, each of which would stop a real run.
        loading_code: the lines of Python that load the output, where a plugin knows them.
        recipe: the schemes that a size or a loss goal chose, as the text of a recipe's TOML file.
        advice: how to make the output smaller, if no scheme was named or floats take much of it.
        warning: why the chosen schemes are likely to ruin the model, if they are.
        packed_loading_code: the lines that load the output with its weights still packed, if
            ``loading_code`` decodes them.
        loss: the loss on samples that calibration did not see: the KL divergence for logits,
            1 - cosine for embeddings, or else the relative squared error. It is None without data,
            in a dry run, and where it cannot be measured.
        loss_remark: what a loss of that size means, or why a calibrated run could not measure it.
        outputs: the report of each file, if the scheme was a list. The attributes above then
            describe the first, except that ``problems`` has those of all.
        table: those files' sizes and losses in Markdown, for a model card.
    """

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
    skipped: dict[str, str]
    notices: tuple[str, ...]
    problems: tuple[str, ...] = ()
    loading_code: str | None = None
    recipe: str | None = None
    advice: str | None = None
    warning: str | None = None
    packed_loading_code: str | None = None
    loss: float | None = None
    loss_remark: str | None = None
    outputs: tuple["CheckpointReport", ...] = ()
    table: str | None = None


def report_of(
    plan: Plan,
    job: Job,
    output: Output,
    nbytes: int,
    records: Mapping[str, OutcomeSummary],
    problems: list[str],
    loss: MeasuredLoss | str | None = None,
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
    code = None if output.as_file else _loading_code(plan, job.format, str(output.path))
    is_decoded = code and job.exporter.loads_as_floats
    packed = _loading_code(plan, OWN_FORMAT, str(output.path)) if is_decoded else None
    budget, mean, remark = job.settings.budget, None, None
    if isinstance(loss, MeasuredLoss):
        mean, remark = loss.mean, f"{in_words(loss.mean, loss.measure)} ({loss.measure.name})"
    elif loss is not None:
        remark = f"not measured: {loss}"
    return CheckpointReport(
        source=checkpoint.source.name,
        output=str(output.path),
        format=job.format,
        scheme=plan.mixture or str(plan.scheme),
        method=job.settings.method_name if chose_scales and job.settings.method else None,
        source_bytes=checkpoint.nbytes,
        output_bytes=nbytes,
        bits_per_weight=bits_per_value(
            sum(i.nbytes for i in quantized), sum(i.size for i in quantized)
        ),
        overall_bits_per_weight=bits_per_value(nbytes, sum(info.size for info in plan.tensors)),
        layers=tuple(
            LayerReport(
                info.name,
                info.shape,
                _scheme_name(plan, info),
                bits_per_value(info.nbytes, info.size),
                records.get(info.name, _UNMEASURED).sqnr_db,
            )
            for info in quantized
        ),
        skipped=plan.kept,
        notices=tuple(merged(notices)),
        problems=tuple(problems),
        loading_code=code,
        recipe=job.settings.recipe.to_toml() if budget.chooses_schemes else None,
        advice=advice_for(plan, job, nbytes),
        warning=warning_for(plan, job) if chose_scales and budget.max_loss is None else None,
        packed_loading_code=None if packed == code else packed,
        loss=mean,
        loss_remark=remark,
    )


def _loading_code(plan: Plan, format: str, path: str) -> str | None:
    if registry().get("exporters", format).loading_problem(plan):
        format = OWN_FORMAT  # The code that loads our own format loads any folder that we can read.
    return ask_runtimes(lambda runtime: runtime.loading_code(plan.checkpoint, format, path))


def _scheme_name(plan: Plan, info: TensorInfo) -> str:
    """Return the scheme's name as the user gave it, even if the matrix is stored transposed."""
    assert info.scheme is not None
    is_transposed = plan.roles[info.name] in INPUTS_FIRST and info.name not in plan.transposed
    return str(transposed(info.scheme) if is_transposed else info.scheme)


def bits_per_value(nbytes: int, values: int) -> float:
    return 8 * nbytes / values if values else 0.0
