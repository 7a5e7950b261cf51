"""What follows from naming a runtime: the format, the schemes to choose from, and refusals."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from anyquant.common.options import suggestion
from anyquant.errors import AnyquantError, CheckpointError, OptionError, SchemeError
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.model_folder import WEIGHTS
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime
from anyquant_plugins.models.policy.budget import in_each_width
from anyquant_plugins.models.policy.layers import Role
from anyquant_plugins.models.policy.settings import Settings


@runtime_checkable
class _ChecksPlans(Protocol):
    def loading_problem(self, plan: Plan) -> str | None:
        """Return why this runtime would not load the finished plan, or None."""


def runtime_and_format(name: str, format: str | None, output: Path) -> tuple[str, str]:
    """Return the runtime's registered name and its format. Raise if the output has another."""
    entry = registry().find("runtimes", name)
    if entry is None or entry.value.format is None:
        known = [own.name for own in registry().entries("runtimes") if own.value.format]
        raise OptionError(f"unknown runtime {name!r}; {suggestion(name, known)}")
    suffix = registry().get("exporters", entry.value.format).suffix
    own = registry().canonical("exporters", entry.value.format)
    loads = f"{entry.name} loads the {own} format"
    if format not in (None, own):
        raise OptionError(f"{loads}, but the output's name or --format asks for {format}")
    if suffix is not None and output.suffix.lower() != suffix:
        raise OptionError(f"{loads}, so the output {output} must end in {suffix}")
    if suffix is None and output.suffix.lower() == WEIGHTS and entry.value.needs_folder:
        raise OptionError(f"{entry.name} loads a folder, not {output.name}; name a folder")
    return entry.name, own


def _runtime(settings: Settings) -> Runtime | None:
    return None if settings.runtime is None else registry().get("runtimes", settings.runtime)


def runs_fast(settings: Settings, scheme: Scheme, role: Role = Role.LINEAR) -> bool:
    """Return whether a budget or the default may choose the scheme. Without a runtime, they may."""
    runtime, inputs = _runtime(settings), settings.activations
    if runtime is None:
        return True
    return not runtime.scheme_problem(scheme, inputs) and runtime.runs_fast(scheme, role, inputs)


def fast_widths(settings: Settings, scheme: Scheme) -> list[Scheme]:
    """Return the scheme in each integer width that a budget may choose. Raise if there is none."""
    if widths := [own for own in in_each_width(scheme, "the scheme") if runs_fast(settings, own)]:
        return widths
    raise SchemeError(
        f"{settings.runtime} has no fast kernel for {scheme} in any width; give another scheme"
    )


def check_runtime(settings: Settings) -> None:
    """Raise if the runtime cannot load the schemes or meet ``bits``, whatever the model."""
    if (runtime := _runtime(settings)) is None:
        return
    for scheme in settings.schemes:
        if problem := runtime.scheme_problem(scheme, settings.activations):
            raise SchemeError(problem)
    if (bits := settings.budget.bits) is not None:
        least = min(fast_widths(settings, scheme)[0].element.bits for scheme in settings.schemes)
        if bits <= least:
            raise OptionError(
                f"bits={bits} is too few: the fast kernels of {settings.runtime} take at least "
                f"{least} bits, and scales add to that"
            )


def check_loads(plan: Plan, job: Job) -> None:
    """Raise if the job names a runtime that would not load this plan."""
    runtime = _runtime(job.settings)
    if isinstance(runtime, _ChecksPlans) and (problem := runtime.loading_problem(plan)):
        raise CheckpointError(problem)


def needs_one_scheme(mixed: Plan, job: Job) -> bool:
    """Return whether the job's format or runtime refuses this plan of several schemes."""
    try:
        job.exporter.review(mixed)
        check_loads(mixed, job)
    except AnyquantError:
        return True
    return False
