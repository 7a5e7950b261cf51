"""Turns a size into a recipe, whose output is measured by the format's own layout."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from anyquant.errors import AnyquantError, CheckpointError, OptionError, SelectionError
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.trees.recipe import DottedNames, Recipe
from anyquant_plugins.models.checkpoint.advice import NOTABLE_FLOATS
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.output.manifest import manifest_size
from anyquant_plugins.models.checkpoint.plan.format_choice import OWN_FORMAT, default_format
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import make_plan
from anyquant_plugins.models.checkpoint.size_budget.candidates import Candidates, candidates_of
from anyquant_plugins.models.checkpoint.size_budget.losses import costs_of, measure_sensitivities
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, is_quantized, roles_of
from anyquant_plugins.models.policy.budget import Schemes, within_size
from anyquant_plugins.models.policy.layers import ORDINARY_LAYERS, Role
from anyquant_plugins.models.policy.problems import Problems

_FULL = 0.97
_CACHE_SCALE_BYTES = 256  # This covers a module's two scales, with their entries in the header.


def check_sizable(job: Job) -> None:
    exporter = job.exporter
    if not isinstance(exporter, StreamingExporter) or not exporter.size_choices(Role.LINEAR, 4096):
        raise OptionError(
            f"the {job.format} format offers no schemes to meet a size; give --scheme"
        )


def sized(
    checkpoint: Checkpoint, job: Job, output: Path, chooses_format: bool, progress: Progress | None
) -> tuple[Job, list[str]]:
    """Return the job with the recipe of least estimated loss within its size, and notices."""
    size = job.settings.budget.size
    assert size is not None
    if is_quantized(checkpoint):
        raise CheckpointError(
            f"{checkpoint.source.name} is already quantized; give a size to the original model"
        )
    notices: list[str] = []
    if chooses_format:
        job, notices = _with_format(checkpoint, job, size, output)
    sizing = _Sizing.of(checkpoint, job, output)
    sizing.check(size)
    sensitivities = measure_sensitivities(checkpoint, list(sizing.candidates), job)
    costs = costs_of(checkpoint, sizing.candidates, sensitivities, progress)
    schemes = within_size(sizing.groups, costs, size, sizing.size_of)
    if (used := sizing.size_of(schemes)) < _FULL * size:
        notices.append(
            f"The output takes {used / size:.0%} of the size, as no scheme with less error fits."
        )
    return sizing.job_for(schemes), notices


def _with_format(
    checkpoint: Checkpoint, job: Job, size: int, output: Path
) -> tuple[Job, list[str]]:
    """Choose the library's usual format, unless it would waste the size on floats or not load."""
    probe = replace(job.settings, scheme=job.settings.scheme or Recipe("int8-row"))
    usual, notices = default_format(checkpoint, replace(job, settings=probe), output)
    if usual == OWN_FORMAT:
        return job, notices
    trial = replace(job, format=usual)
    try:
        check_sizable(trial)
        sizing = _Sizing.of(checkpoint, trial, output)
        sizing.check(size)
        plan = sizing.plan_for(sizing.smallest())
        floats = sum(info.nbytes for info in plan.tensors if info.scheme is None)
        reason = sizing.problem_when_mixed()
        if floats > NOTABLE_FLOATS * size:
            reason = f"its floats alone would take {floats / size:.0%} of the size"
    except AnyquantError as error:
        reason = str(error)
    if reason is None:
        return trial, [f"--format {OWN_FORMAT} would give less error at this size."]
    return job, [f"The {OWN_FORMAT} format is used instead of {usual}: {reason}."]


@dataclass(frozen=True)
class _Sizing:
    checkpoint: Checkpoint
    job: Job
    exporter: StreamingExporter
    candidates: dict[str, Candidates]
    ordinary: list[str]  # These layers are quantized unless a rule keeps them.
    # The tensors of a group get one scheme, from among those that are listed with it.
    groups: dict[tuple[str, ...], list[Scheme | None]]

    @classmethod
    def of(cls, checkpoint: Checkpoint, job: Job, output: Path) -> "_Sizing":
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
        groups = {}
        for names in fused.values():
            sizes = [candidates[name].sizes for name in names]
            shared = [scheme for scheme in sizes[0] if all(scheme in own for own in sizes)]
            groups[tuple(names)] = sorted(shared, key=lambda s: sum(own[s] for own in sizes))
        ordinary = [name for name, role in roles_of(checkpoint).items() if role in ORDINARY_LAYERS]
        return cls(checkpoint, job, exporter, candidates, ordinary, groups)

    def smallest(self) -> Schemes:
        return {name: schemes[0] for names, schemes in self.groups.items() for name in names}

    def check(self, size: int) -> None:
        if (least := self.size_of(self.smallest())) > size:
            shown = f"{math.ceil(least / 1e4) / 100:g}MB" if least >= 1e6 else f"{least}B"
            raise OptionError(
                f"no output of {size:,} bytes is possible; the smallest in the {self.job.format} "
                f"format needs --size {shown}"
            )

    def problem_when_mixed(self) -> str | None:
        """Return why the model's library would not load an output that has several schemes."""
        names, schemes = next(iter(self.groups.items()))
        plan = self.plan_for(self.smallest() | dict.fromkeys(names, schemes[-2:][0]))
        self.exporter.review(plan)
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
        return make_plan(self.checkpoint, self.exporter, self.job_for(schemes), Problems())

    def size_of(self, schemes: Schemes) -> int:
        """Return the bytes in all the output's files."""
        plan = self.plan_for(schemes)
        sizes = {n: file.size for n, file in self.exporter.lay_out(plan, self.job.as_file).items()}
        # The attention modules are known only once the model is loaded. Each has several layers.
        cache = _CACHE_SCALE_BYTES * len(plan.quantized) if self.job.settings.kv_cache else 0
        return sum(sizes.values()) + cache + (0 if self.job.as_file else manifest_size(sizes))
