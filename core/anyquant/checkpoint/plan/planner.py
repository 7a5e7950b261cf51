"""Deciding, from headers alone, how each tensor is stored."""

import dataclasses
import math

from anyquant.checkpoint.exporters.exporter import Exporter, Plan, Samples
from anyquant.checkpoint.plan.job import Job
from anyquant.checkpoint.plan.quantized_source import check_conversions, check_requantizing
from anyquant.checkpoint.plan.selection import choose_layers
from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.errors import CheckpointError, naming, some_of
from anyquant.formats.floating import FP32
from anyquant.models.conventions import assign_roles, module_name
from anyquant.models.layers import Role
from anyquant.models.problems import Problems
from anyquant.models.recipe import Recipe
from anyquant.ops.transposition import transposed
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage.layout import TensorInfo

DEFAULT_SCHEME = "int4-g128"
_DEFAULT_GROUPS = (128, 64, 32)


def make_plan(checkpoint: Checkpoint, exporter: Exporter, job: Job, problems: Problems) -> Plan:
    roles = assign_roles(checkpoint)
    recipe = job.scheme or Recipe(exporter.default_scheme or DEFAULT_SCHEME)
    samples = job.calibration if isinstance(job.calibration, Samples) else None
    draft = Plan(checkpoint, recipe.scheme, job.activations, [], roles, {}, [], samples=samples)
    check_requantizing(checkpoint, job)
    schemes, kept, dropped, notices = choose_layers(draft, exporter, recipe, job, problems)

    turned = frozenset(n for n in roles if exporter.transposes and roles[n] is Role.CONV1D)
    infos = {
        name: TensorInfo(name, info.shape[::-1] if name in turned else info.shape, info.dtype)
        for name, info in checkpoint.tensors.items()
        if name not in dropped
    }
    as_stored = {name: Role.LINEAR if name in turned else roles[name] for name in schemes}
    widths = {
        name: infos[name].shape[0 if as_stored[name] is Role.CONV1D else -1]
        for name in schemes
        if infos[name].shape
    }
    scheme = recipe.scheme
    if job.scheme is None and exporter.default_scheme:
        notices.append(f"No scheme was given, so {scheme} is used.")
    elif job.scheme is None:
        scheme, notice = _default_scheme(math.gcd(*widths.values()))
        schemes = dict.fromkeys(schemes, scheme)
        notices.append(notice)
    for each in dict.fromkeys(schemes.values()) if exporter.whole_groups else ():
        with problems.noting():
            own = {name: widths[name] for name in widths if schemes[name] == each}
            check_widths(each, own, listed=len(own) if problems.dry_run else 4)
    for name in schemes:
        with problems.noting():
            stored = _layer_scheme(schemes[name], infos[name], as_stored[name])
            infos[name] = dataclasses.replace(infos[name], scheme=stored)
    tensors, inputs = list(infos.values()), job.activations
    if inputs is not None and inputs.per_tensor and samples is None:
        tensors += [part for name in schemes for part in _input_params(infos[name], inputs)]
    plan = dataclasses.replace(
        draft,
        scheme=scheme,
        tensors=tensors,
        kept=kept,
        notices=notices,
        transposed=turned,
        shard_bytes=job.shard_size,
    )
    with problems.noting():
        plan = exporter.amend(plan)
    with problems.noting():
        plan.notices.extend(check_conversions(plan))
    return plan


def reviewed(plan: Plan, exporter: Exporter) -> Plan:
    return dataclasses.replace(plan, notices=plan.notices + exporter.review(plan))


def _input_params(layer: TensorInfo, activations: Scheme) -> list[TensorInfo]:
    dtypes = {"scale": "float32", **({"zero_point": "int8"} if activations.asymmetric else {})}
    module = module_name(layer.name)
    return [TensorInfo(f"{module}.input_{part}", (1,), dtype) for part, dtype in dtypes.items()]


def _default_scheme(common_width: int) -> tuple[Scheme, str]:
    fitting = [size for size in _DEFAULT_GROUPS if common_width % size == 0]
    scheme = get_scheme(f"int4-g{fitting[0] if fitting else _DEFAULT_GROUPS[-1]}")
    sizes = "128, 64 and 32"
    why = f"the largest of {sizes} that divides" if fitting else f"none of {sizes} divides"
    return scheme, f"No scheme was given, so {scheme} is used: {why} every layer."


def check_widths(scheme: Scheme, widths: dict[str, int], listed: int = 4) -> None:
    group = scheme.block[-1] if scheme.block else None
    misfits = [f"{name} ({width})" for name, width in widths.items() if group and width % group]
    if not group or not misfits:
        return
    common = math.gcd(*widths.values())
    fitting = [size for size in (128, 64, 32, 16) if common % size == 0]
    remedy = f"groups of {fitting[0]} fit every layer" if fitting else "use -row"
    raise CheckpointError(
        f"this format needs whole groups, but {group} does not divide the width of "
        f"{some_of(misfits, listed)}; {remedy}, or ignore those layers"
    )


def with_scale_dtype(scheme: Scheme, dtype: str) -> Scheme:
    """Plain scales take the source's 16-bit dtype where it has one."""
    if scheme.scale_dtype == FP32 and not scheme.preset and dtype in ("float16", "bfloat16"):
        return get_scheme(scheme, scale_dtype=dtype)
    return scheme


def _layer_scheme(scheme: Scheme, info: TensorInfo, role: Role) -> Scheme:
    scheme = with_scale_dtype(scheme, info.dtype)
    with naming(info.name):
        scheme.block_shape(info.shape)
    if role is Role.CONVOLUTION and scheme.block == (None,):  # a row is an output channel
        return dataclasses.replace(scheme, block=None, axis=0)
    return transposed(scheme) if role is Role.CONV1D else scheme  # blocks follow the input axis
