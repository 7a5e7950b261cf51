"""Runs the checks of ``anyquant verify``, and gathers their findings into one verdict."""

import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

from anyquant.common.arrays import namespace, widen
from anyquant.errors import (
    AnyquantError,
    BackendError,
    CheckpointError,
    FileFormatError,
    is_out_of_memory,
    naming,
    some_of,
)
from anyquant.ops.metrics import ErrorTotals
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.record import RECORD_KEY, parse_record
from anyquant_plugins.models.checkpoint.sources.opening import as_model_if_known, open_checkpoint
from anyquant_plugins.models.checkpoint.sources.rebuilt import rebuilt_buffers
from anyquant_plugins.models.checkpoint.sources.runtime import (
    ModelRun,
    Verifier,
    safetensors_metadata,
    verifier_of,
)
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.checkpoint.sources.untying import (
    are_equal,
    tied_tensors,
    untied_by_rewrite,
)
from anyquant_plugins.models.evaluation.loss import MASKED, Outputs, has_values, losses_of
from anyquant_plugins.models.evaluation.tensor_pairs import comparable
from anyquant_plugins.models.evaluation.verification.side_files import side_file_problems
from anyquant_plugins.models.evaluation.verification.tensors import check_tensors

Answer = TypeVar("Answer")

_INDEPENDENT_ERRORS = 1.5  # Two independent errors of one size differ by 1.41 times that size.
_NAMED = 3


@dataclass(frozen=True)
class Distance:
    """How far one of a model's outputs is from a reference.

    ``relative`` is the norm of the difference divided by the norm of the reference.
    """

    relative: float
    cosine: float


@dataclass(frozen=True)
class Loss:
    """The loss of one output, the most that a good model has, and the most that may pass."""

    output: str
    measure: str
    value: float
    good: float
    limit: float


@dataclass
class Verification:
    """The result of ``anyquant verify``. The manual's page on verifying describes each field."""

    source: str
    output: str
    status: Literal["passed", "ruined", "failed", "not run"] = "not run"
    loss: Loss | None = None
    recorded: bool = False
    format: str | None = None
    runtime: str | None = None
    inputs: str | None = None
    not_run: str | None = None
    problems: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, int] = field(default_factory=dict)
    from_source: dict[str, Distance] = field(default_factory=dict)
    from_decoded: dict[str, Distance] = field(default_factory=dict)


class _RunError(Exception):
    """A runtime could not load or run a model."""


def check_verifiable(source: Checkpoint, format: str) -> None:
    """Raise unless an installed runtime can run this source's output in this format."""
    with naming("cannot verify"):
        source = source if source.format == format else as_model_if_known(source)
        verifier_of(replace(source, roles=roles_of(source)), format).check_installed()


def verify_output(
    source: Checkpoint, output_name: str, progress: Progress, max_loss: float | None = None
) -> Verification:
    """Check the output's files against the source's, and then run both in their runtime."""
    result = Verification(source.source.name, output_name)
    try:
        output = open_checkpoint(output_name)
        if output.format == "safetensors":
            raise CheckpointError(
                f"{output_name} holds no quantized tensors; give it after its source"
            )
        whole = source = comparable(source, output)
        result.format, source = output.format, _as_written(source, output)
        try:
            verifier = verifier_of(source, output.format)
        except BackendError as error:
            verifier, result.not_run = None, str(error)
        metadata = safetensors_metadata if verifier is None else verifier.metadata
        record = parse_record(metadata(output, RECORD_KEY))
        if (apart := untied_by_rewrite(whole, record)) is not None:
            source = _as_written(apart, output)
            verifier = verifier and verifier_of(source, output.format)
        output = output if verifier is None else verifier.restored(output)
    except FileFormatError as error:
        return replace(result, status="failed", problems=[str(error)])
    result.recorded = record is not None
    result = replace(result, **vars(check_tensors(source, output, record, verifier, progress)))
    if output.source.path.is_dir():
        result.problems += side_file_problems(source, output, result.recorded)
    if verifier is not None:
        result.runtime = verifier.name
        result.problems += verifier.differences(output)
        _run_models(result, verifier, output, max_loss)
    kinds = {
        "Missing": result.missing,
        "Unexpected": result.unexpected,
        "Mis-shaped": result.misshapen,
    }
    result.problems[:0] = [
        *(f"{kind} tensors: {some_of(names, _NAMED)}" for kind, names in kinds.items() if names),
        *(f"{name} {problem}" for name, problem in result.damaged.items()),
    ]
    if result.problems:
        result.status = "failed"
    elif result.loss is not None:
        result.status = "passed" if result.loss.value <= result.loss.limit else "ruined"
    return result


def _as_written(source: Checkpoint, output: Checkpoint) -> Checkpoint:
    """Return the source with its roles, and without the tensors that no output stores."""
    roles, dropped = roles_of(source), runtime_scales(source)
    tied = tied_tensors(source, roles)
    if tied and tied[1] in source.tensors.keys() - output.tensors and are_equal(source, *tied):
        dropped.add(tied[1])
    # The outputs of earlier versions still hold these buffers.
    dropped |= rebuilt_buffers(source) - output.tensors.keys()
    tensors = {name: info for name, info in source.tensors.items() if name not in dropped}
    return replace(source, tensors=tensors, roles=roles)


def _run_models(
    result: Verification, verifier: Verifier, output: Checkpoint, max_loss: float | None
) -> None:
    try:
        _attempt(verifier.check_installed)
        reference = _attempt(verifier.run_source)
    except _RunError as error:
        result.not_run = str(error)
        return
    if not any(map(has_values, reference.outputs.values())):
        result.not_run = f"the source gives no finite output on {reference.inputs}"
        return
    result.inputs = reference.inputs
    try:
        actual = _attempt(lambda: verifier.run_output(output))
    except _RunError as error:
        result.problems.append(f"The output does not run in {verifier.name}: {error}")
        return
    result.missing = _added(result.missing, actual.missing, reference.missing)
    result.unexpected = _added(result.unexpected, actual.unexpected, reference.unexpected)
    result.misshapen = _added(result.misshapen, actual.misshapen, reference.misshapen)
    mismatches: list[str] = []
    result.from_source = _distances(reference, actual, mismatches)
    if not (result.missing or result.misshapen):
        _compare_with_decoded(result, verifier, output, reference, actual)
    if not mismatches:
        result.loss = _worst_loss(reference, actual, max_loss)
    elif result.from_decoded.keys() >= reference.outputs.keys():
        result.not_run = "the shapes of the model's outputs depend on its weights, as in speech"
    else:
        result.problems += [problem for problem in mismatches if problem not in result.problems]


def _worst_loss(reference: ModelRun, actual: ModelRun, max_loss: float | None) -> Loss:
    """Return the loss of the output that is furthest from good."""
    losses = []
    for loss in losses_of([Outputs(reference.outputs, actual.outputs)]):
        limit = loss.measure.ruined if max_loss is None else max_loss
        losses.append(Loss(loss.output, loss.measure.name, loss.mean, loss.measure.good, limit))
    return max(losses, key=lambda loss: (not loss.value <= loss.limit, loss.value / loss.good))


def _compare_with_decoded(
    result: Verification,
    verifier: Verifier,
    output: Checkpoint,
    reference: ModelRun,
    actual: ModelRun,
) -> None:
    """Check that the runtime computes what the file's weights imply, however coarse they are."""
    try:
        implied = _attempt(lambda: verifier.run_decoded(output))
    except _RunError as error:
        result.problems.append(f"The weights that anyquant decodes do not run: {error}")
        return
    if implied is None:
        return
    actual = replace(actual, outputs=actual.precise_outputs or actual.outputs)
    result.from_decoded = _distances(implied, actual, result.problems)
    noise = _distances(implied, reference, []) if implied.rounds_activations else {}
    for name, distance in result.from_decoded.items():
        rounding = _INDEPENDENT_ERRORS * noise[name].relative if name in noise else 0.0
        if distance.relative > (allowed := verifier.tolerance + rounding):
            result.problems.append(
                f"In {verifier.name}, {name} is {distance.relative:.2g} away from what the stored "
                f"weights give, and {allowed:.2g} is allowed"
            )


def _attempt(step: Callable[[], Answer]) -> Answer:
    try:
        with redirect_stdout(sys.stderr):  # Some runtimes print, which would spoil a JSON report.
            return step()
    except Exception as error:  # A runtime may raise any type, with a message that is pages long.
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from error
        reason = " ".join(str(error).split())[:400]
        is_ours = isinstance(error, AnyquantError)
        raise _RunError(reason if is_ours else f"{type(error).__name__}: {reason}") from error


def _added(known: list[str], reported: Iterable[str], usual: Iterable[str]) -> list[str]:
    return [*known, *sorted(set(reported).difference(usual, known))]


def _distances(reference: ModelRun, actual: ModelRun, problems: list[str]) -> dict[str, Distance]:
    """Measure each of the reference's outputs, and add a problem for any that cannot be."""
    distances = {}
    for name, expected in reference.outputs.items():
        values, xp = actual.outputs.get(name), namespace(expected)
        if values is None or values.shape != expected.shape:
            problems.append(f"The model's {name} is absent or has another shape")
            continue
        is_used = abs(widen(expected)) < MASKED
        expected, values = widen(expected)[is_used], widen(values)[is_used]
        if not xp.all(xp.isfinite(values)):
            problems.append(f"The model's {name} holds NaN or infinity")
            continue
        error = ErrorTotals().add(expected, values).report()
        distances[name] = Distance(10 ** (-error.sqnr_db / 20), error.cosine)
    return distances
