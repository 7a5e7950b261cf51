"""Deciding, from headers alone, what happens to each tensor."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Sequence

from anyquant.arrays import namespace
from anyquant.checkpoint.exporter import Exporter, Plan
from anyquant.checkpoint.role import Role
from anyquant.checkpoint.roles import assign_roles, module_name, tied_head
from anyquant.checkpoint.source import Checkpoint
from anyquant.errors import CheckpointError, OptionError, naming
from anyquant.formats.floating import FP32
from anyquant.names import get_scheme
from anyquant.recipe import Recipe, matches
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo

DEFAULT_SCHEME = "int4-g128"
_DEFAULT_GROUPS = (128, 64, 32)
_UNQUANTIZABLE = (Role.NOT_FLOAT, Role.EMPTY)
_BY_DEFAULT = (Role.LINEAR, Role.CONV1D)
_BY_RULE = (Role.EMBEDDING, Role.HEAD, Role.TOWER)


def make_plan(
    checkpoint: Checkpoint,
    exporter: Exporter,
    recipe: Recipe | None,
    activations: Scheme | None,
    ignore: Sequence[str],
    include: Sequence[str],
) -> Plan:
    if any(info.scheme for info in checkpoint.tensors.values()):
        raise CheckpointError(
            f"{checkpoint.source.name} is already quantized; use the original model, "
            "or run `anyquant dequantize` first to quantize it again on purpose"
        )
    roles = assign_roles(checkpoint)
    rules = recipe or Recipe(DEFAULT_SCHEME)
    draft = Plan(checkpoint, rules.scheme, activations, [], roles, {}, [])
    tied = tied_head(checkpoint, roles)
    # A tied head is in no file, but is the commonest thing to ignore.
    absent = ["lm_head.weight"] if tied and "lm_head.weight" not in roles else []
    ignored = _matching(ignore, [*roles, *absent], "ignore")
    included = _matching(include, roles, "include")
    copy = tied[1] if tied and tied[1] and _same_values(checkpoint, tied[0], tied[1]) else None
    shared = {tied[0], copy} if tied and (copy or not tied[1]) else set()
    usual = dict.fromkeys(n for n in roles if n in included or roles[n] in _BY_DEFAULT)
    schemes = rules.assign(usual, [*(n for n in roles if roles[n] in _BY_RULE), *absent])

    kept, chosen = {}, []
    for name, info in checkpoint.tensors.items():
        role, reason = roles[name], None
        if name in ignored:
            reason = "ignored on request"
        elif role in _UNQUANTIZABLE or not (name in usual or name in schemes):
            reason = str(role)
        elif name not in schemes:
            reason = "kept by the recipe"
        elif name in shared and exporter.shares_tied_weights:
            reason = "tied to the output head, which runtimes need unquantized"
        else:
            reason = exporter.obstacle(info, role, draft)
        if name == copy:
            kept[name] = "the same as the embedding it is tied to, so stored once"
        elif reason:
            kept[name] = reason
        else:
            chosen.append(info)
    _check_choice(checkpoint, chosen, kept, include)

    widths = {
        info.name: info.shape[0 if roles[info.name] is Role.CONV1D else -1]
        for info in chosen
        if info.shape
    }
    notices = [
        f"{name} stays as it is, despite its rule: "
        + kept.get(name, "it is tied to the embedding, and not stored")
        for name in schemes
        if name not in usual and name not in ignored and (name in kept or name in absent)
    ]
    scheme, schemes = rules.scheme, {info.name: schemes[info.name] for info in chosen}
    if recipe is None:
        scheme, notice = _default_scheme(math.gcd(*widths.values()))
        schemes = dict.fromkeys(schemes, scheme)
        notices.append(notice)
    for each in dict.fromkeys(schemes.values()) if exporter.whole_groups else ():
        check_widths(each, {name: widths[name] for name in widths if schemes[name] == each})
    stored = {i.name: _layer_scheme(schemes[i.name], i, roles[i.name]) for i in chosen}
    tensors = [
        dataclasses.replace(info, scheme=stored.get(name))
        for name, info in checkpoint.tensors.items()
        if name != copy
    ]
    if activations is not None and activations.per_tensor:
        tensors += [part for info in chosen for part in _input_params(info, activations)]
    return Plan(checkpoint, scheme, activations, tensors, roles, kept, notices)


def reviewed(plan: Plan, exporter: Exporter) -> Plan:
    return dataclasses.replace(plan, notices=plan.notices + exporter.review(plan))


def _input_params(layer: TensorInfo, activations: Scheme) -> list[TensorInfo]:
    dtypes = {"scale": "float32", **({"zero_point": "int8"} if activations.asymmetric else {})}
    module = module_name(layer.name)
    return [TensorInfo(f"{module}.input_{part}", (1,), dtype) for part, dtype in dtypes.items()]


def _matching(patterns: Sequence[str], names: Iterable[str], option: str) -> set[str]:
    found, names = set(), list(names)
    for pattern in patterns:
        hits = {name for name in names if matches(pattern, name)}
        if not hits:
            raise OptionError(
                f"the {option} pattern {pattern!r} matches no tensor; "
                "`anyquant inspect` lists their names"
            )
        found |= hits
    return found


def _same_values(checkpoint: Checkpoint, first: str, second: str) -> bool:
    a, b = checkpoint.read(first), checkpoint.read(second)
    return bool(namespace(a).all(a == b))


def _check_choice(
    checkpoint: Checkpoint, chosen: list[TensorInfo], kept: dict[str, str], include: Sequence[str]
) -> None:
    for pattern in include:
        if not any(matches(pattern, info.name) for info in chosen):
            name = next(name for name in kept if matches(pattern, name))
            raise CheckpointError(f"{name} was included but cannot be quantized: {kept[name]}")
    if not chosen:
        reasons = "; ".join(f"{why} ({n})" for why, n in Counter(kept.values()).most_common())
        raise CheckpointError(
            f"{checkpoint.source.name} has nothing to quantize. "
            f"Its tensors are: {reasons or 'none'}"
        )


def _default_scheme(common_width: int) -> tuple[Scheme, str]:
    fitting = [size for size in _DEFAULT_GROUPS if common_width % size == 0]
    scheme = get_scheme(f"int4-g{fitting[0] if fitting else _DEFAULT_GROUPS[-1]}")
    sizes = "128, 64 and 32"
    why = f"the largest of {sizes} that divides" if fitting else f"none of {sizes} divides"
    return scheme, f"No scheme was given, so {scheme} is used: {why} every layer."


def check_widths(scheme: Scheme, widths: dict[str, int]) -> None:
    group = scheme.block[-1] if scheme.block else None
    misfits = [f"{name} ({width})" for name, width in widths.items() if group and width % group]
    if not group or not misfits:
        return
    common = math.gcd(*widths.values())
    fitting = [size for size in (128, 64, 32, 16) if common % size == 0]
    remedy = f"groups of {fitting[0]} fit every layer" if fitting else "use -row"
    more = f" and {len(misfits) - 4} more" if len(misfits) > 4 else ""
    raise CheckpointError(
        f"this format needs whole groups, but {group} does not divide the width of "
        f"{', '.join(misfits[:4])}{more}; {remedy}, or ignore those layers"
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
    return transposed(scheme) if role is Role.CONV1D else scheme  # blocks follow the input axis


def transposed(scheme: Scheme) -> Scheme:
    """The scheme with the same blocks on a matrix's transpose."""
    if scheme.per_tensor:
        return scheme
    return dataclasses.replace(scheme, block=scheme.block_shape((1, 1))[::-1], axis=None)
