"""Making a plan: deciding from the source's headers how each tensor will be stored."""

import math
from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from anyquant.dispatch.permutation import Permutation
from anyquant.errors import CheckpointError, OptionError, naming, some_of
from anyquant.methods.lookup import takes_option
from anyquant.ops.transposition import transposed, transposed_with_parts
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.checkpoint.exporters.abilities import ReadsImportances, mixtures_of
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan, Samples
from anyquant_plugins.models.checkpoint.plan.quantized_source import (
    check_described,
    conversion_notices,
    exact_schemes,
    unheld,
)
from anyquant_plugins.models.checkpoint.plan.tensor_choice import select_tensors, weight_of
from anyquant_plugins.models.checkpoint.sources.decoding import decoded_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, is_quantized, roles_of
from anyquant_plugins.models.checkpoint.sources.static_scales import scale_infos
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, ORDINARY_LAYERS, Role, module_name
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.scale_rules import (
    DEFAULT_METHOD,
    group_size,
    is_calibrated,
    is_static,
    with_scale_dtype,
)
from anyquant_plugins.models.policy.selection import DEFAULT_GROUPS


def make_plan(checkpoint: Checkpoint, job: Job, problems: Problems) -> Plan:
    check_described(checkpoint)
    if exact := exact_schemes(checkpoint, job):
        job = replace(job, mixture=None)
    plan, planned = None, partial(_plan, job, exact, not problems.dry_run)
    if is_quantized(checkpoint):  # Only a plan shows which of its tensors must be decoded.
        trial = planned(checkpoint, noted := Problems(dry_run=True))
        if names := unheld(trial):
            checkpoint = decoded_checkpoint(checkpoint, names)
        elif not noted.messages:
            plan = trial
    plan = plan or planned(checkpoint, problems)
    with problems.noting():
        plan.notices.extend(conversion_notices(plan, job))
    if plan.importance_file is not None and not problems.messages:
        with problems.noting():
            plan = _with_importances(plan, job)
    return plan


def _plan(
    job: Job,
    exact: Mapping[str, Scheme],
    compares: bool,
    checkpoint: Checkpoint,
    problems: Problems,
) -> Plan:
    """Plan each tensor. Those in ``exact`` get that scheme, if they are quantized at all."""
    roles, settings, exporter = roles_of(checkpoint), job.settings, job.exporter
    samples = job.calibration if isinstance(job.calibration, Samples) else None
    if settings.scheme is None and (usual := exporter.default_scheme):
        settings = replace(settings, scheme=Recipe(mixtures_of(exporter).get(usual, usual)))
    inputs = settings.activations
    draft = Plan(checkpoint, settings.schemes[0], inputs, [], roles, {}, [], samples=samples)
    (scheme, schemes, kept, _, notices), dropped = select_tensors(
        draft, exporter, settings, problems, bool(exact), compares
    )
    if exact := {name: exact[name] for name in schemes if name in exact}:
        schemes |= exact
        scheme = Counter(own.plain for own in exact.values()).most_common(1)[0][0]

    to_transpose = frozenset(n for n in roles if exporter.transposes and roles[n] is Role.CONV1D)
    infos = {
        name: TensorInfo(
            name, info.original_shape[:: -1 if name in to_transpose else 1], info.dtype
        )
        for name, info in checkpoint.tensors.items()
        if name not in dropped
    }
    widths = {name: weight_of(checkpoint.tensors[name], roles[name]).width for name in schemes}
    if exporter.whole_groups:
        check_widths(schemes, widths, problems)
    for name in schemes:
        with problems.noting():
            role = Role.LINEAR if name in to_transpose else roles[name]
            wanted = _in_order(schemes[name], checkpoint.tensors[name], exporter)
            infos[name] = stored_as(infos[name], wanted, role, exporter, name in exact)
    tensors = list(infos.values())
    has_scales = is_calibrated if job.request else is_static
    if inputs is not None and has_scales(inputs) and samples is None:
        for name in schemes:
            tensors += scale_infos((module_name(name), "input"), inputs)
    plan = replace(
        draft,
        scheme=scheme,
        tensors=tensors,
        kept=kept,
        notices=notices,
        transposed=to_transpose,
        shard_bytes=job.shard_size,
        splits_file=job.splits_file,
        mixture=job.mixture,
        importance_file=job.importance_file,
        is_calibrated=job.request is not None,
        is_default=_is_left_to_us(job),
    )
    with problems.noting():
        plan = exporter.amend(plan)
    return plan


def _in_order(scheme: Scheme, stored: TensorInfo, exporter: Exporter) -> Scheme:
    """Give the scheme the source's activation order, without which it could not hold the codes."""
    order = stored.scheme.transform if stored.scheme else None
    if isinstance(order, Permutation) and exporter.stores_permutations and not scheme.has_runs:
        return scheme.with_transform(order)
    return scheme


def _is_left_to_us(job: Job) -> bool:
    settings = job.settings
    has_method = settings.method != DEFAULT_METHOD or bool(settings.options or settings.chain.steps)
    return settings.is_default and not (has_method or settings.activations or job.calibration)


def _with_importances(plan: Plan, job: Job) -> Plan:
    if not isinstance(exporter := job.exporter, ReadsImportances):
        raise OptionError("an importance matrix is for GGUF; for this format, give --calibration")
    importances, method = exporter.read_importances(plan), job.settings.data_free_method
    layers = [info for info in plan.quantized if info.scheme and info.scheme.scaled]
    for scheme in dict.fromkeys(info.scheme for info in layers) or [None]:
        if scheme is None or method is None or not takes_option(method, scheme, "importance"):
            raise OptionError(f"{method or plan.scheme} makes no use of an importance matrix")
    ordinary = (info.name for info in layers if plan.roles[info.name] in ORDINARY_LAYERS)
    if missing := [name for name in ordinary if name not in importances]:
        plan.notices.append(f"The importance matrix has no data for {some_of(missing)}.")
    estimated: Any = plan.importances  # ChainMap asks for mutable mappings, but is only read.
    return replace(plan, importances=ChainMap(dict(importances), estimated))


def reviewed(plan: Plan, exporter: Exporter) -> Plan:
    """Return the plan with the exporter's notices added. Raise if the exporter cannot write it."""
    return replace(plan, notices=plan.notices + exporter.review(plan))


def check_widths(
    schemes: Mapping[str, Scheme], widths: Mapping[str, int], problems: Problems
) -> None:
    """Report each scheme whose group size does not divide the width of all its layers."""
    for scheme in dict.fromkeys(schemes.values()):
        own = {name: widths[name] for name in schemes if schemes[name] == scheme}
        group = group_size(scheme)
        if misfits := [f"{name} ({width})" for name, width in own.items() if width % group]:
            fitting = [
                size for size in (*DEFAULT_GROUPS, 16) if math.gcd(*own.values()) % size == 0
            ]
            remedy = f"groups of {fitting[0]} fit every layer" if fitting else "use a -row scheme"
            listed = some_of(misfits, len(misfits) if problems.dry_run else 4)
            why = (
                f"this format needs whole groups, but {group} does not divide the width of {listed}"
            )
            problems.add(CheckpointError(f"{why}; {remedy}, or ignore those layers"))


def stored_as(
    info: TensorInfo, scheme: Scheme, role: Role, exporter: Exporter, is_exact: bool = False
) -> TensorInfo:
    """Describe the stored tensor, whose blocks run along the layer's inputs wherever those lie."""
    if not is_exact:
        scheme = exporter.stored_scheme(with_scale_dtype(scheme, info.dtype))
    if role is Role.CONVOLUTION and scheme.block == (None,) and not scheme.has_runs:
        scheme = replace(scheme, block=None, axis=0)  # A row is an output channel.
    elif role is Role.CONVOLUTION and exporter.flattens_convolutions:
        if scheme.block or scheme.has_runs:
            matrix = (info.shape[0], math.prod(info.shape[1:]))
            info = TensorInfo(info.name, matrix, info.dtype, model_shape=info.shape)
    elif role in INPUTS_FIRST:
        scheme = (transposed_with_parts if is_exact else transposed)(scheme)
    if not exporter.replaces_misfits:
        with naming(info.name):
            scheme.check_shape(info.shape)
    return replace(info, scheme=scheme)
