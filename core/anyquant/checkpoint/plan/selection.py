"""Which of a checkpoint's tensors are quantized, and why the others are not."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anyquant.checkpoint.exporters.exporter import Exporter, Plan
from anyquant.checkpoint.plan.job import Job
from anyquant.checkpoint.plan.quantized_source import is_quantized, runtime_scales
from anyquant.checkpoint.sources.pieces import read_pieces
from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.common.arrays import namespace
from anyquant.errors import CheckpointError, OptionError
from anyquant.models.conventions import tied_head
from anyquant.models.layers import Role
from anyquant.models.problems import Problems
from anyquant.models.recipe import Recipe, matches
from anyquant.scheme import Scheme

_UNQUANTIZABLE = (Role.NOT_FLOAT, Role.EMPTY)
_BY_DEFAULT = (Role.LINEAR, Role.CONV1D, Role.CONVOLUTION)
_BY_RULE = (Role.EMBEDDING, Role.HEAD, Role.TOWER)


class Choice(NamedTuple):
    schemes: dict[str, Scheme]
    kept: dict[str, str]  # name: why
    dropped: set[str]
    notices: list[str]


def choose_layers(
    draft: Plan, exporter: Exporter, recipe: Recipe, job: Job, problems: Problems
) -> Choice:
    checkpoint, roles = draft.checkpoint, draft.roles
    tied = tied_head(checkpoint, roles)
    # A tied head is in no file, but is the commonest thing to ignore.
    absent = ["lm_head.weight"] if tied and "lm_head.weight" not in roles else []
    ignored = _matching(job.ignore, [*roles, *absent], "ignore", problems)
    included = _matching(job.include, roles, "include", problems)
    copy = None
    if tied and tied[1] and (problems.dry_run or _same_values(checkpoint, tied[0], tied[1])):
        copy = tied[1]
    shared = {tied[0], copy} if tied and (copy or not tied[1]) else set()
    usual = dict.fromkeys(n for n in roles if n in included or roles[n] in _BY_DEFAULT)
    wanted = dict.fromkeys(usual, recipe.scheme)
    with problems.noting():
        wanted = recipe.assign(usual, [*(n for n in roles if roles[n] in _BY_RULE), *absent])

    converting, dropped = is_quantized(checkpoint), runtime_scales(checkpoint)
    kept, schemes = {}, {}
    for name, info in checkpoint.tensors.items():
        role, reason = roles[name], None
        if name in dropped:
            reason = "a scale of the source's activations, so not stored"
        elif name == copy:
            reason = "the same as the embedding it is tied to, so stored once"
            dropped.add(name)
        elif name in ignored:
            reason = "ignored on request"
        elif role in _UNQUANTIZABLE or not (name in usual or name in wanted):
            reason = str(role)
        elif name not in wanted:
            reason = "kept by the recipe"
        elif converting and info.scheme is None and name not in included:
            reason = "not quantized in the source"
        elif name in shared and exporter.shares_tied_weights:
            reason = "tied to the output head, which runtimes need unquantized"
        else:
            reason = exporter.obstacle(info, role, draft)
        if reason:
            kept[name] = reason
        else:
            schemes[name] = wanted[name]

    for pattern in job.include:
        found = [name for name in roles if matches(pattern, name)] if included else []
        if found and not any(name in schemes for name in found):
            why = f"{found[0]} was included but cannot be quantized: {kept[found[0]]}"
            problems.add(CheckpointError(why))
    if not schemes:
        reasons = "; ".join(f"{why} ({n})" for why, n in Counter(kept.values()).most_common())
        problems.add(
            CheckpointError(
                f"{checkpoint.source.name} has nothing to quantize. "
                f"Its tensors are: {reasons or 'none'}"
            )
        )
    notices = [
        f"{name} stays as it is, despite its rule: "
        + kept.get(name, "it is tied to the embedding, and not stored")
        for name in wanted
        if name not in usual and name not in ignored and (name in kept or name in absent)
    ]
    return Choice(schemes, kept, dropped, notices)


def _matching(
    patterns: Sequence[str], names: Iterable[str], option: str, problems: Problems
) -> set[str]:
    found, names = set(), list(names)
    for pattern in patterns:
        hits = {name for name in names if matches(pattern, name)}
        if not hits:
            why = f"the {option} pattern {pattern!r} matches no tensor"
            problems.add(OptionError(f"{why}; `anyquant inspect` lists their names"))
        found |= hits
    return found


def _same_values(checkpoint: Checkpoint, first: str, second: str) -> bool:
    if checkpoint.tensors[first].scheme or checkpoint.tensors[second].scheme:
        return False
    pairs = zip(read_pieces(checkpoint, first), read_pieces(checkpoint, second), strict=True)
    return all(bool(namespace(a).all(a == b)) for a, b in pairs)
