"""The advice in a summary: flags for a smaller output, or a warning that it has too few bits."""

import shlex
from contextlib import suppress

from anyquant.common.arrays import LARGEST_VALUE
from anyquant.errors import AnyquantError
from anyquant.storage.layout import TensorInfo
from anyquant.trees.recipe import DottedNames
from anyquant_plugins.models.checkpoint.exporters.streaming import is_sizable
from anyquant_plugins.models.checkpoint.plan.format_choice import OWN_FORMAT
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.policy.budget import in_each_width
from anyquant_plugins.models.policy.layers import ORDINARY_LAYERS, Role
from anyquant_plugins.models.policy.selection import (
    IGNORED,
    KEPT_BY_BUDGET,
    KEPT_BY_RULE,
    REACHED_BY_RULES,
)

NOTABLE_FLOATS = 0.25  # The user is told if floats take more than this share of an output.
_MOSTLY = 0.8  # Above this share of convolution weights, a model counts as convolutional.
_LARGE_MODEL = 3 * 10**9  # From this many weights on, a model usually tolerates one bit less.


def advice_for(plan: Plan, job: Job, nbytes: int) -> str | None:
    """Return how to make an output of ``nbytes`` smaller, or None."""
    if not plan.quantized or all(plan.checkpoint.tensors[i.name].scheme for i in plan.quantized):
        return None
    if not job.settings.is_default or (flags := _smaller_flags(plan, job, nbytes)) is None:
        return _about_floats(plan, job, nbytes)
    advice = f"To go smaller, at some cost in accuracy, use {flags}."
    return f"{advice} --calibration FILE lowers that cost." if _can_fit(plan, job) else advice


def _smaller_flags(plan: Plan, job: Job, nbytes: int) -> str | None:
    exporter = job.exporter
    if exporter.smaller_flags is None and is_sizable(exporter):
        # Dropping a quarter of the 8-bit layers leaves them about 6 bits.
        return _size_flag(nbytes - sum(info.nbytes for info in plan.quantized) / 4, plan, job)
    if exporter.smaller_flags is None or plan.activations is not None:
        return None
    filters = [info for info in plan.quantized if plan.roles[info.name] is Role.CONVOLUTION]
    if sum(info.size for info in filters) > _MOSTLY * sum(info.size for info in plan.quantized):
        return None  # A convolution has no groups in these formats, and keeps its 8 bits.
    return " ".join([exporter.smaller_flags, *include_flags(plan)])


def include_flags(plan: Plan) -> list[str]:
    """Return the flags with which a named scheme reaches the embeddings that the plan quantizes."""
    # A named scheme would leave the embeddings as floats, unless it is a mixture.
    tables = [info.name for info in plan.quantized if plan.roles[info.name] is Role.EMBEDDING]
    patterns = () if plan.mixture else map(DottedNames(plan.roles).pattern_for, tables)
    return [f"--include {shlex.quote(pattern)}" for pattern in patterns]


def warning_for(plan: Plan, job: Job) -> str | None:
    """Return why the plan is likely to ruin the model, judging by the width of its codes."""
    layers = [(info.scheme, info.size) for info in plan.quantized if info.scheme]
    # The usual default has 8 bits, but a format's own default may have few enough to warn of.
    is_safe = job.settings.budget.chooses_schemes or job.exporter.default_scheme is None
    if (job.settings.is_default and is_safe) or not layers:
        return None
    bits = sum(scheme.element.bits * size for scheme, size in layers) / sum(n for _, n in layers)
    is_fitted = job.request is not None
    is_large = sum(info.size for info in plan.tensors) >= _LARGE_MODEL
    is_coarse = plan.scheme.per_tensor or not plan.scheme.scaled
    # Large models and calibration need fewer bits, and a tensor without blocks needs more.
    if bits >= 4.5 - is_large + is_coarse - 2 * is_fitted and bits >= 2.5:
        return None
    remedy = "more bits, or --calibration FILE" if _can_fit(plan, job) else "more bits"
    return (
        f"Codes of {float(bits):.2g} bits are likely to ruin a model of this size"
        f"{'' if is_fitted else ' without calibration'}. Measure it before use, or give {remedy}."
    )


def _can_fit(plan: Plan, job: Job) -> bool:
    """Return whether calibration, which needs a config to run the model, is still to be tried."""
    excluding = job.calibration, job.importance_file, job.backend
    return not any(excluding) and "model_type" in (plan.checkpoint.config or {})


def _size_flag(nbytes: float, plan: Plan, job: Job) -> str:
    """Return the flag for so many bytes of weights. It counts the other files too."""
    others = () if job.as_file else plan.checkpoint.source.side_files
    nbytes += sum(path.stat().st_size for path in others)
    unit, factor = ("GB", 1e9) if nbytes >= 999e6 else ("MB", 1e6)
    return f"--size {float(f'{nbytes / factor:.3g}'):g}{unit}"


def _about_floats(plan: Plan, job: Job, nbytes: int) -> str | None:
    floats = [
        info for info in plan.tensors if info.name in plan.kept and info.dtype in LARGEST_VALUE
    ]
    if (total := sum(info.nbytes for info in floats)) <= NOTABLE_FLOATS * nbytes:
        return None
    largest = max(floats, key=lambda info: info.nbytes)
    why = plan.kept[largest.name]
    remark = f"Floats take {total / nbytes:.0%} of the output, above all {largest.name} ({why})."
    if why in (IGNORED, KEPT_BY_RULE, KEPT_BY_BUDGET) or len(largest.shape) < 2:
        return remark
    flags = _flags_to_quantize(largest, plan, job, nbytes - total / 2)
    return f"{remark} {flags} quantizes it too." if flags else remark


def _flags_to_quantize(info: TensorInfo, plan: Plan, job: Job, nbytes: float) -> str | None:
    """Return the flags that, added to the run's own, quantize a tensor that it has kept."""
    exporter, budget, role = job.exporter, job.settings.budget, plan.roles[info.name]
    include = f"--include {shlex.quote(DottedNames(plan.roles).pattern_for(info.name))}"
    is_blocked = exporter.obstacle(info, role, plan) is not None
    if exporter.suffix is not None:  # The output's name fixes the format.
        return None if is_blocked or budget.chooses_schemes else include
    flag = "--runtime" if job.settings.runtime else "--format"
    format = "" if job.format == OWN_FORMAT else f" {flag} {OWN_FORMAT}"
    if role not in (*REACHED_BY_RULES, *ORDINARY_LAYERS):
        return include + format * is_blocked
    if budget.max_loss is not None:  # The goal decides, and it excludes a size.
        return None
    # A size excludes --bits, and varies only the width of plain integers.
    takes_size = budget.size is not None or (budget.bits is None and _has_widths(job))
    return (_size_flag(nbytes, plan, job) if takes_size else include) + format


def _has_widths(job: Job) -> bool:
    with suppress(AnyquantError):
        return bool(in_each_width(job.settings.recipe.scheme, "the scheme"))
    return False
