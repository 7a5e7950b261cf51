"""Which tensors a size budget may quantize, and the schemes that each of them may get."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from anyquant.errors import SchemeError, ShapeError
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.trees.recipe import DottedNames, Recipe
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import stored_as
from anyquant_plugins.models.checkpoint.plan.runtime_choice import fast_widths, runs_fast
from anyquant_plugins.models.checkpoint.plan.tensor_choice import (
    select_tensors,
    weight_of,
)
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.checkpoint.sources.untying import tied_tensors
from anyquant_plugins.models.policy.layers import Role
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.scale_rules import group_size
from anyquant_plugins.models.policy.selection import REACHED_BY_RULES
from anyquant_plugins.models.policy.settings import Settings


@dataclass(frozen=True)
class Candidates:
    """A tensor, and its size in bytes under each scheme. None stands for leaving it as it is."""

    info: TensorInfo
    role: Role  # An embedding that is also the output head counts as the head.
    sizes: dict[Scheme | None, int]
    stored_scheme: Callable[[Scheme], Scheme]


def candidates_of(
    checkpoint: Checkpoint, exporter: Exporter, settings: Settings, output: Path
) -> dict[str, Candidates]:
    """Return the candidates by tensor name. A tensor that a recipe's rule names has none."""
    roles, recipe, index = roles_of(checkpoint), settings.scheme, DottedNames(checkpoint.tensors)
    widths = recipe and fast_widths(settings, recipe.scheme)
    more = [index.pattern_for(name) for name, role in roles.items() if role in REACHED_BY_RULES]
    widest = replace(settings, scheme=Recipe("int8-row"), include=(*settings.include, *more))
    draft = Plan(checkpoint, widest.schemes[0], settings.activations, [], roles, {}, [])
    selected = select_tensors(draft, exporter, widest, Problems(dry_run=True))[0].schemes
    ruled = {
        name for pattern in (recipe.rules if recipe else ()) for name in index.matching(pattern)
    }
    tied = tied_tensors(checkpoint, roles) or ()
    candidates, schemes = {}, dict[tuple[Role, int], list[Scheme]]()
    for name in (name for name in selected if name not in ruled):
        info, role = checkpoint.tensors[name], roles[name]
        if (key := (role, weight_of(info, role).width)) not in schemes:
            offered = exporter.size_choices(*key)
            wanted = (widths or offered) if offered else []
            held = (own for own in wanted if _is_held(own, exporter, settings, output))
            schemes[key] = [own for own in held if runs_fast(settings, own, role)]
        if sizes := _sizes(info, role, schemes[key], exporter):
            candidates[name] = Candidates(
                info, Role.HEAD if name in tied else role, sizes, exporter.stored_scheme
            )
    return candidates


def _is_held(scheme: Scheme, exporter: Exporter, settings: Settings, output: Path) -> bool:
    with suppress(SchemeError):
        exporter.check(scheme, settings.activations, output)
        return True
    return False


def _sizes(
    info: TensorInfo, role: Role, schemes: list[Scheme], exporter: Exporter
) -> dict[Scheme | None, int]:
    sizes: dict[Scheme | None, int] = {}
    for scheme in schemes:
        if not exporter.whole_groups or weight_of(info, role).width % group_size(scheme) == 0:
            with suppress(ShapeError):
                sizes[scheme] = stored_as(info, scheme, role, exporter).nbytes
    sizes = {scheme: size for scheme, size in sizes.items() if size < info.nbytes}
    return sizes and {**sizes, None: info.nbytes}
