"""Choosing the output format when the user names none, and checking a job against its format."""

import os
from dataclasses import replace
from pathlib import Path

from anyquant.checkpoint.exporters.exporter import Exporter
from anyquant.checkpoint.plan.job import Job
from anyquant.checkpoint.plan.plan import Plan
from anyquant.checkpoint.plan.planner import make_plan
from anyquant.checkpoint.sources.runtime import ask_runtimes
from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.errors import AnyquantError, OptionError
from anyquant.models.conventions import ask_conventions
from anyquant.models.problems import Problems
from anyquant.models.settings import Settings
from anyquant.registry.entries import registry

OWN_FORMAT = "anyquant"
# The usual format is given up if it would leave more than this share of the layers' values in
# floating point. That allows for the few convolutions that start a vision or speech transformer.
_MOST_LEFT_IN_FLOAT = 0.1


def named_format(output: Path, format: str | None) -> str | None:
    """Return the format that ``format`` or the output's suffix names. Raise if they disagree."""
    entry = registry().find("exporters", output.suffix[1:])
    if entry is None or entry.value.suffix != output.suffix.lower():
        return format
    if format is not None and registry().get("exporters", format) is not entry.value:
        raise OptionError(f"{output.name} names the format {entry.name}, not {format}; rename it")
    return entry.name


def check_format(format: str, settings: Settings, output: Path) -> None:
    """Raise if the format cannot hold what the settings ask for, whatever the model."""
    exporter: Exporter = registry().get("exporters", format)
    for scheme in settings.schemes:
        exporter.check(scheme, settings.activations, output)
    check_cache_stored(format, settings.kv_cache is not None)


def check_cache_stored(format: str, has_cache_scales: bool) -> None:
    if has_cache_scales and not registry().get("exporters", format).stores_kv_cache:
        raise OptionError(f"the {format} format has no place for the scales of a KV cache")


def default_format(checkpoint: Checkpoint, job: Job, output: Path) -> tuple[str, list[str]]:
    """Return the format that the model's library loads by itself if that works, or else our own.

    The second result holds a notice that says why the library's format was passed over.
    """
    config = checkpoint.config
    usual = None if config is None else ask_conventions(lambda c: c.default_format(config))
    if usual in (None, OWN_FORMAT):
        return OWN_FORMAT, []
    assert usual is not None
    if not ask_runtimes(lambda r: r.loading_code(checkpoint, OWN_FORMAT, os.fspath(output))):
        return usual, []
    own = _trial(checkpoint, replace(job, format=OWN_FORMAT), output)
    if isinstance(own, str):
        return usual, []
    plan = _trial(checkpoint, replace(job, format=usual), output)
    reason = plan if isinstance(plan, str) else _shortfall(plan, own)
    if reason is None:
        return usual, []
    return OWN_FORMAT, [f"The {OWN_FORMAT} format is used instead of {usual}: {reason}."]


def _trial(checkpoint: Checkpoint, job: Job, output: Path) -> Plan | str:
    """Return the job's plan, or the reason that it could not be written or would not load."""
    exporter: Exporter = registry().get("exporters", job.format)
    problems = Problems(dry_run=True)
    try:
        check_format(job.format, job.settings, output)
        plan = make_plan(checkpoint, exporter, job, problems)
        if problems.found:
            return problems.found[0]
        exporter.review(plan)
    except AnyquantError as error:
        return str(error)
    return exporter.loading_problem(plan) or plan


def _shortfall(plan: Plan, own: Plan) -> str | None:
    held = {info.name for info in plan.quantized}
    left = [info for info in own.quantized if info.name not in held]
    share = sum(info.size for info in left) / sum(info.size for info in own.quantized)
    if share <= _MOST_LEFT_IN_FLOAT:
        return None
    name = max(left, key=lambda info: info.size).name
    return f"{share:.0%} of the weights would stay floats, such as {name} ({plan.kept[name]})"
