"""Turns a size into a recipe, whose output is measured by the format's own layout."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from anyquant.errors import AnyquantError, OptionError, SelectionError
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.trees.recipe import DottedNames, Recipe
from anyquant_plugins.models.checkpoint.advice import NOTABLE_FLOATS
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter, is_sizable
from anyquant_plugins.models.checkpoint.output.manifest import manifest_size
from anyquant_plugins.models.checkpoint.plan.format_choice import OWN_FORMAT, default_format
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import make_plan
from anyquant_plugins.models.checkpoint.plan.runtime_choice import needs_one_scheme
from anyquant_plugins.models.checkpoint.size_budget.candidates import Candidates, candidates_of
from anyquant_plugins.models.checkpoint.size_budget.losses import costs_of, measure_sensitivities
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.policy.budget import Schemes, within_size
from anyquant_plugins.models.policy.layers import ORDINARY_LAYERS
from anyquant_plugins.models.policy.problems import Problems

_FULL = 0.97  # An output that takes less than this share of its size gets a notice.
_USUAL_BYTES_PER_VALUE = 0.75  # A loss goal chooses its format before its size is known.
_CACHE_SCALE_BYTES = 256  # This covers a module's two scales, with their entries in the header.


def check_sizable(job: Job) -> None:
    if not is_sizable(job.exporter):
        limit = "size" if job.settings.budget.max_loss is None else "loss"
        raise OptionError(
            f"the {job.format} format offers no schemes to meet a {limit}; give --scheme"
        )


def sized(
    checkpoint: Checkpoint, job: Job, output: Path, chooses_format: bool, progress: Progress | None
) -> tuple[Job, list[str]]:
    """Return the job with the recipe of least estimated loss within its size, and notices."""
    size = job.settings.budget.size
    assert size is not None
    sizing, notices = sizing_for(checkpoint, job, output, chooses_format)
    sizing.check(size)
    sensitivities = measure_sensitivities(checkpoint, list(sizing.candidates), job)
    estimated = sizing.plan_for(sizing.smallest()).importances
    costs = costs_of(checkpoint, sizing.candidates, sensitivities, progress, estimated)
    schemes = within_size(sizing.groups, costs, size, sizing.size_of)
    if (used := sizing.size_of(schemes)) < _FULL * size:
        notices.append(
            f"The output takes {used / size:.0%} of the size, as no scheme with less error fits."
        )
    return sizing.job_for(schemes), notices


def sizing_for(
    checkpoint: Checkpoint, job: Job, output: Path, chooses_format: bool
) -> tuple["Sizing", list[str]]:
    """Return the choices that the job's budget has, and notices about the format."""
    notices: list[str] = []
    if chooses_format:
        job, notices = _with_format(checkpoint, job, output)
    return Sizing.of(checkpoint, job, output), notices


def _with_format(checkpoint: Checkpoint, job: Job, output: Path) -> tuple[Job, list[str]]:
    """Choose the library's usual format, unless it would waste the size on floats or not load."""
    probe = replace(job.settings, scheme=job.settings.scheme or Recipe("int8-row"))
    usual, notices = default_format(checkpoint, replace(job, settings=probe), output)
    if usual == OWN_FORMAT:
        return job, notices
    trial = replace(job, format=usual)
    try:
        check_sizable(trial)
        sizing = Sizing.of(checkpoint, trial, output)
        if (size := job.settings.budget.size) is not None:
            sizing.check(size)
        plan = sizing.plan_for(sizing.smallest())
        floats = sum(info.nbytes for info in plan.tensors if info.scheme is None)
        reason, gain = sizing.problem_when_mixed(), "give less error at this size"
        if size is None:
            values = sum(info.size for info in plan.quantized)
            size, gain = floats + int(_USUAL_BYTES_PER_VALUE * values), "be smaller at this loss"
        if floats > NOTABLE_FLOATS * size:
            reason = f"its floats alone would take {floats / size:.0%} of the size"
    except AnyquantError as error:
        reason = str(error)
    if reason is None:
        return trial, [f"--format {OWN_FORMAT} would {gain}."]
    return job, [f"The {OWN_FORMAT} format is used instead of {usual}: {reason}."]


def _groups(
    fused: Mapping[str, list[str]], candidates: Mapping[str, Candidates]
) -> dict[tuple[str, ...], list[Scheme | None]]:
    groups = {}
    for names in fused.values():
        sizes = [candidates[name].sizes for name in names]
        shared = [scheme for scheme in sizes[0] if all(scheme in own for own in sizes)]
        groups[tuple(names)] = sorted(shared, key=lambda s: sum(own[s] for own in sizes))
    return groups


@dataclass(frozen=True)
class Sizing:
    """The schemes that a budget may give a checkpoint's tensors, and the outputs that follow."""

    checkpoint: Checkpoint
    job: Job
    exporter: StreamingExporter
    candidates: dict[str, Candidates]
    ordinary: list[str]  # These layers are quantized unless a rule keeps them.
    # The tensors of a group get one scheme, from among those that are listed with it.
    groups: dict[tuple[str, ...], list[Scheme | None]]

    @classmethod
    def of(cls, checkpoint: Checkpoint, job: Job, output: Path) -> "Sizing":
        exporter = registry().get("exporters", job.format)
        candidates = candidates_of(checkpoint, exporter, job.settings, output)
        if not candidates:
            raise SelectionError(
                f"{checkpoint.source.name} has no tensor whose scheme can be chosen"
            )
        sharing = exporter.sharing_a_scheme([own.info for own in candidates.values()])
        leaders = {info.name: own[0].name for own in sharing for info in own}
        fused = defaultdict(list)
        for name in candidates:
            fused[leaders.get(name, name)].append(name)
        ordinary = [name for name, role in roles_of(checkpoint).items() if role in ORDINARY_LAYERS]
        sizing = cls(checkpoint, job, exporter, candidates, ordinary, _groups(fused, candidates))
        if job.settings.runtime and needs_one_scheme(sizing.mixed_plan(), job):
            return replace(sizing, groups=_groups({"": list(candidates)}, candidates))
        return sizing

    def smallest(self) -> Schemes:
        return {name: schemes[0] for names, schemes in self.groups.items() for name in names}

    def check(self, size: int) -> None:
        if (least := self.size_of(self.smallest())) > size:
            shown = f"{math.ceil(least / 1e4) / 100:g}MB" if least >= 1e6 else f"{least}B"
            raise OptionError(
                f"no output of {size:,} bytes is possible; the smallest in the {self.job.format} "
                f"format needs --size {shown}"
            )

    def mixed_plan(self) -> Plan:
        names, schemes = next(iter(self.groups.items()))
        return self.plan_for(self.smallest() | dict.fromkeys(names, schemes[-2:][0]))

    def problem_when_mixed(self) -> str | None:
        """Return why the model's library would not load an output that has several schemes."""
        self.exporter.review(plan := self.mixed_plan())
        return self.exporter.loading_problem(plan)

    def job_for(self, schemes: Schemes) -> Job:
        """Return the job with these schemes as rules, after the user's own rules."""
        given, index = self.job.settings.scheme, DottedNames(self.checkpoint.tensors)
        rules = dict(given.rules if given else {})
        rules |= {index.pattern_for(name): schemes[name] for name in self.candidates}
        # A layer that no scheme fits would otherwise get the main one.
        ruled = {name for pattern in rules for name in index.matching(pattern)}
        unfit = (name for name in self.ordinary if name not in ruled)
        rules |= dict.fromkeys(map(index.pattern_for, unfit))
        main = Counter(filter(None, schemes.values())).most_common(1)[0][0]
        return replace(self.job, settings=replace(self.job.settings, scheme=Recipe(main, rules)))

    def plan_for(self, schemes: Schemes) -> Plan:
        return make_plan(self.checkpoint, self.job_for(schemes), Problems())

    def size_of(self, schemes: Schemes) -> int:
        """Return the bytes in all the output's files."""
        plan = self.plan_for(schemes)
        sizes = {n: file.size for n, file in self.exporter.lay_out(plan, self.job.as_file).items()}
        # The attention modules are known only once the model is loaded. Each has several layers.
        cache = _CACHE_SCALE_BYTES * len(plan.quantized) if self.job.settings.kv_cache else 0
        return sum(sizes.values()) + cache + (0 if self.job.as_file else manifest_size(sizes))
