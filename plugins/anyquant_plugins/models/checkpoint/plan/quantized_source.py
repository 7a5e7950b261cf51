"""What happens to a source that is quantized already: it keeps its codes, or is decoded."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anyquant.errors import CheckpointError, SchemeError
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.ops.conversion import holds
from anyquant.ops.transposition import transposed_with_parts
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter, check_runs
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.tensor_choice import weight_of
from anyquant_plugins.models.checkpoint.sources.decoding import NOT_CARRIED, decoded_checkpoint
from anyquant_plugins.models.checkpoint.sources.opening import as_model, as_model_if_known
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.policy.conventions import ask_conventions
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, Role
from anyquant_plugins.models.policy.scale_rules import group_size, with_scale_dtype

_NEARLY_LOSSLESS_BITS = 8


def prepared(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Return the source as the job needs it: as a model, and decoded if its codes cannot stay."""
    settings = job.settings
    runs_model = bool(job.calibration or settings.chain.before)
    if runs_model:
        checkpoint = as_model(checkpoint)
    elif not job.as_file:
        checkpoint = as_model_if_known(checkpoint)
    if runs_model or settings.budget.chooses_schemes:
        checkpoint = decoded_checkpoint(checkpoint)
        _check_allowed(checkpoint, list(checkpoint.decoded), job, "this run chooses new codes")
    return checkpoint


def check_described(checkpoint: Checkpoint) -> None:
    """Raise if tensors hold codes that no config describes."""
    if part := ask_conventions(
        lambda c: next(filter(c.is_quantized_part, checkpoint.tensors), None)
    ):
        raise CheckpointError(
            f"{checkpoint.source.name} is already quantized, since it has {part}, but no config "
            "says how; give the model's whole folder, or use the original model"
        )


def exact_schemes(checkpoint: Checkpoint, job: Job) -> dict[str, Scheme]:
    """Return the smallest of the format's schemes that holds each tensor, if the job names none.

    The schemes are for (outputs, inputs). A tensor that none can hold is left out.
    """
    exporter = job.exporter
    is_same = checkpoint.format == job.format and exporter.default_scheme is not None
    quantized = [info for info in checkpoint.tensors.values() if info.scheme]
    if job.settings.scheme or job.settings.activations or is_same or not quantized:
        return {}
    roles, known, schemes = roles_of(checkpoint), dict[object, Scheme | None](), {}
    for info in quantized:
        assert info.scheme is not None
        role = roles[info.name]
        scheme = transposed_with_parts(info.scheme) if role in INPUTS_FIRST else info.scheme
        if (key := (scheme, weight_of(info, role).width, info.dtype)) not in known:
            known[key] = _smallest_holder(*key, exporter)
        if holder := known[key]:
            schemes[info.name] = holder
    return schemes


def _smallest_holder(scheme: Scheme, width: int, dtype: str, exporter: Exporter) -> Scheme | None:
    sizes = {}
    for offered in _offers(scheme, width, dtype, exporter):
        with suppress(SchemeError):
            check_runs(exporter, "", offered)
            exporter.check(offered, None, Path())
            stored = exporter.stored_scheme(offered)
            if holds(scheme, stored) and not (exporter.whole_groups and width % group_size(stored)):
                sizes[stored] = TensorInfo("", (256, width), dtype, stored).nbytes
    return min(sizes, key=sizes.__getitem__, default=None)


def _offers(scheme: Scheme, width: int, dtype: str, exporter: Exporter) -> Iterator[Scheme]:
    """Yield the scheme itself, the format's presets, and plain schemes with its scales."""
    yield scheme
    yield from (own for own in exporter.size_choices(Role.LINEAR, width) if own.preset)
    if not isinstance(scheme.element, Int) or not scheme.scaled:
        return
    for block in dict.fromkeys([scheme.block, (None,), (128,), (64,), (32,)]):
        for bits in range(max(scheme.element.bits, 2), 9):
            plain = Scheme(
                Int(bits), block, asymmetric=scheme.asymmetric, transform=scheme.transform
            )
            if isinstance(scheme.scale_dtype, Float) and scheme.scale_dtype.bits >= 16:
                yield replace(plain, scale_dtype=scheme.scale_dtype)
            else:
                yield with_scale_dtype(plain, dtype)


def unheld(plan: Plan) -> list[str]:
    """Return the source's quantized tensors whose planned schemes cannot hold their codes."""
    names = []
    for info in plan.quantized:
        stored = plan.checkpoint.tensors[info.name].scheme
        if stored is not None and info.scheme is not None:
            scheme = transposed_with_parts(stored) if info.name in plan.transposed else stored
            names += [] if holds(scheme, info.scheme) else [info.name]
    return names


def conversion_notices(plan: Plan, job: Job) -> list[str]:
    """Say what becomes of the quantized tensors. Raise if one may not be quantized again."""
    checkpoint, notices = plan.checkpoint, []
    schemes = {name: info.scheme for name, info in checkpoint.tensors.items() if info.scheme}
    again = [info for info in plan.quantized if info.name in checkpoint.decoded]
    for info in again:
        is_named = job.settings.scheme is not None
        holder = info.scheme if is_named else f"the {job.format} format"
        _check_allowed(checkpoint, [info.name], job, f"{holder} cannot hold its codes")
    if kept := [info for info in plan.quantized if info.name in schemes]:
        notices.append(f"{len(kept)} layers were quantized already, and keep their codes.")
    if again:
        notices.append(f"{len(again)} layers were decoded, and are quantized a second time.")
    if floats := [i.name for i in plan.tensors if i.name in schemes and i.scheme is None]:
        notices.append(f"{len(floats)} quantized tensors, such as {floats[0]}, become floats.")
    if (checkpoint.activations and plan.activations is None) or checkpoint.kv_cache:
        notices.append(NOT_CARRIED)
    return notices + [NOT_CARRIED] * (NOT_CARRIED in checkpoint.notices)


def _check_allowed(checkpoint: Checkpoint, names: list[str], job: Job, why: str) -> None:
    coarse = [n for n in names if checkpoint.decoded[n].element.bits < _NEARLY_LOSSLESS_BITS]
    if coarse and not job.requantize:
        if checkpoint.source.origins[1:]:
            why = "an adapter is merged into it"
        raise CheckpointError(
            f"{checkpoint.source.name} is already quantized: {coarse[0]} is "
            f"{checkpoint.decoded[coarse[0]]}, and {why}; use the original model, or add "
            "--requantize (requantize=True) to quantize it again, with a second rounding error"
        )
