"""Choosing the output format when the user names none, and checking a job against its format."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anyquant.errors import AnyquantError, BackendError, OptionError, SchemeError
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.exporters.abilities import mixtures_of
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter, check_runs
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import make_plan
from anyquant_plugins.models.checkpoint.sources.runtime import ask_runtimes
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.conventions import ask_conventions
from anyquant_plugins.models.policy.layers import Role
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.settings import Settings

OWN_FORMAT = "anyquant"
# Above this share of the weights, the user is told about those that the format leaves as floats.
_NOTABLE_SHARE = 0.1
# The default gives up the usual format if that takes over 65% of the model's size in 16 bits, and
# ours saves a fifth of it, and enough bytes to matter.
_MOST_BYTES_PER_VALUE, _LEAST_SAVED_SHARE, _LEAST_SAVED_BYTES = 1.3, 0.2, 10**7


def named_format(output: Path, format: str | None) -> str | None:
    """Return the format that ``format`` or the output's suffix names. Raise if they disagree."""
    format = None if format is None else _canonical(format)
    entry = registry().find("exporters", output.suffix[1:])
    if entry is None or entry.value.suffix != output.suffix.lower():
        return format
    if format not in (None, entry.name):
        raise OptionError(f"{output.name} names the format {entry.name}, not {format}; rename it")
    return entry.name


def _canonical(format: str) -> str:
    registry().get("exporters", format)  # This refuses an unknown name.
    return registry().canonical("exporters", format)


def check_format(format: str, settings: Settings, output: Path) -> None:
    """Raise if the format cannot hold what the settings ask for, whatever the model."""
    schemes = [*settings.schemes, settings.activations, settings.kv_cache]
    check_stored(format, schemes, has_cache_scales=settings.kv_cache is not None)
    for scheme in settings.schemes:
        registry().get("exporters", format).check(scheme, settings.activations, output)


def check_stored(format: str, schemes: Iterable[Scheme | None], has_cache_scales: bool) -> None:
    """Raise if the format would drop a transform, a codec or the scales of a KV cache."""
    exporter: Exporter = registry().get("exporters", format)
    for scheme in filter(None, schemes):
        try:
            check_runs(exporter, format, scheme)
        except SchemeError as error:
            holders = " or ".join(_formats_holding(scheme))
            raise SchemeError(f"{error}, which needs the {holders} format") from None
    if has_cache_scales and not exporter.stores_kv_cache:
        raise OptionError(f"the {format} format has no place for the scales of a KV cache")


def _formats_holding(scheme: Scheme) -> Iterator[str]:
    yield OWN_FORMAT
    for entry in registry().entries("exporters"):
        with suppress(AnyquantError):  # It refuses the scheme, or its extra is not installed.
            check_runs(entry.value, entry.name, scheme)
            entry.value.check(scheme, None, Path())
            if entry.name != OWN_FORMAT:
                yield entry.name


def default_format(checkpoint: Checkpoint, job: Job, output: Path) -> tuple[str, list[str]]:
    """Return the format that the model's library loads by itself if that works, or else our own.

    The second result holds a notice if the library's format was passed over, or if it leaves many
    weights as floats. It is passed over if it would leave most layers or, when the user names
    no scheme, if they would make the output much larger.
    """
    config = checkpoint.config
    usual = None if config is None else ask_conventions(lambda c: c.default_format(config))
    if usual is None or usual == OWN_FORMAT:
        return OWN_FORMAT, []
    usual = _canonical(usual)
    code = ask_runtimes(lambda r: r.loading_code(checkpoint, OWN_FORMAT, os.fspath(output)))
    if not code and not any(scheme.has_runs for scheme in job.settings.schemes):
        return usual, []
    own = _trial(checkpoint, replace(job, format=OWN_FORMAT), output)
    if isinstance(own, str):
        return usual, []
    plan = _trial(checkpoint, replace(job, format=usual), output)
    instead = f"The {OWN_FORMAT} format is used instead of {usual}"
    if isinstance(plan, str):
        return OWN_FORMAT, [f"{instead}: {plan}."]
    held = {info.name for info in plan.quantized}
    left = [info for info in own.quantized if info.name not in held]
    is_wasteful = job.settings.is_default and _is_wasteful(plan, own)
    if (share := _share(left, own)) <= _NOTABLE_SHARE and not is_wasteful:
        return usual, []
    name = max(left, key=lambda info: info.size).name
    floats = f"{share:.0%} of the weights as floats, such as {name} ({own.roles[name]})"
    if is_wasteful or not held or _leaves_most_layers(left, own):
        return OWN_FORMAT, [f"{instead}, which keeps {floats}."]
    return usual, [f"{usual} keeps {floats}. --format {OWN_FORMAT} quantizes them too."]


def _is_wasteful(usual: Plan, own: Plan) -> bool:
    size, smaller = (sum(info.nbytes for info in plan.tensors) for plan in (usual, own))
    is_large = size > _MOST_BYTES_PER_VALUE * sum(info.size for info in usual.tensors)
    return is_large and size - smaller >= max(_LEAST_SAVED_SHARE * size, _LEAST_SAVED_BYTES)


def _trial(checkpoint: Checkpoint, job: Job, output: Path) -> Plan | str:
    """Return the job's plan, or the reason that it could not be written or would not load."""
    exporter, problems = job.exporter, Problems(dry_run=True)
    try:
        check_format(job.format, job.settings, output)
        plan = make_plan(checkpoint, job, problems)
        if not plan.quantized and job.format != OWN_FORMAT:
            return plan  # The model has layers to quantize, but this format holds none of them.
        if problems.messages:
            return problems.messages[0]
        exporter.review(plan)
    except AnyquantError as error:
        return str(error)
    return exporter.loading_problem(plan) or plan


def _share(layers: list[TensorInfo], own: Plan) -> float:
    return sum(info.size for info in layers) / sum(info.size for info in own.quantized)


def _leaves_most_layers(left: list[TensorInfo], own: Plan) -> bool:
    """Embeddings do not count, nor do the few convolutions that start a vision or speech model."""
    layers = [info for info in left if own.roles[info.name] is not Role.EMBEDDING]
    others = [info for info in layers if own.roles[info.name] is not Role.CONVOLUTION]
    counted = others if len(layers) - len(others) < len(own.quantized) / 4 else layers
    total = sum(info.size for info in own.quantized if own.roles[info.name] is not Role.EMBEDDING)
    return sum(info.size for info in counted) > total / 2


def named_mixture(scheme: object, exporter: Exporter | None) -> str | None:
    """Return the exporter's mixture that the scheme names. Raise if it names another format's."""
    if not isinstance(scheme, str) or not (name := scheme.strip().lower()).isidentifier():
        return None
    if name in mixtures_of(exporter):
        return name
    with suppress(SchemeError):
        get_scheme(name)
        return None
    for entry in registry().entries("exporters"):
        with suppress(BackendError):  # The exporter's extra may not be installed.
            if name in mixtures_of(entry.value):
                raise SchemeError(
                    f"{name} is a mixture of the {entry.name} format; give the output that format"
                )
    return None
