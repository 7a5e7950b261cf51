"""Which layers are quantized and in which scheme, and why the others are not."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from anyquant.errors import OptionError, SelectionError
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.trees.recipe import DottedNames, Recipe
from anyquant_plugins.models.policy.layers import ORDINARY_LAYERS, Role, Weight
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.settings import Settings

_UNQUANTIZABLE = (Role.NOT_FLOAT, Role.EMPTY)
REACHED_BY_RULES = (Role.EMBEDDING, Role.HEAD, Role.TOWER)
IGNORED, KEPT_BY_RULE = "ignored on request", "kept by the recipe"
KEPT_BY_BUDGET = "kept by the budget or a rule"
DEFAULT_GROUPS = (128, 64, 32)
_SMALL = "small convolution, whose error would cost much and save little"
_LARGE_TABLE, _SMALL_CONVOLUTIONS = 0.02, 0.015  # These are shares of the model's values.
_TIED_TABLE = "int8-g64"  # Logits magnify a table's error, so it gets finer scales.


class Selection(NamedTuple):
    scheme: Scheme  # This is the scheme of the layers that no rule names.
    schemes: dict[str, Scheme]
    kept: dict[str, str]  # This gives the reason for each weight that stays as it is.
    blocked: list[str]  # These ordinary layers are kept only because of an obstacle.
    notices: list[str]


def select_layers(
    weights: Mapping[str, Weight],
    settings: Settings,
    obstacle: Callable[[Weight], str | None],
    problems: Problems,
) -> Selection:
    """Choose each weight's scheme, or give the reason that it stays unquantized.

    ``obstacle`` returns why a weight cannot be quantized, or None. It is called only for the
    weights that the settings select.
    """
    index = DottedNames(weights)
    ignored = _matching(settings.ignore, index, "ignore", problems)
    included = _matching(settings.include, index, "include", problems)
    included |= {other for name in included for other in weights[name].tied}
    included |= {name for name, weight in weights.items() if weight.is_quantized}
    recipe, tables = settings.recipe, set[str]()
    small = _small_convolutions(weights) - included if settings.is_default else set()
    if settings.is_default and settings.activations is None:
        tables = _large_tables(weights, ignored) - included
    usual = {
        name: recipe.scheme
        for name, weight in weights.items()
        if name in included or name in tables or weight.role in ORDINARY_LAYERS
    }
    wanted = usual
    with problems.noting():
        wanted = recipe.assign(usual, _reached_by_rules(weights, index, recipe))

    schemes, kept, blocked, notices = {}, {}, [], []
    for name, weight in weights.items():
        if name in ignored:
            kept[name] = IGNORED
        elif weight.role in _UNQUANTIZABLE or not (name in usual or name in wanted):
            kept[name] = str(weight.role)
        elif name not in wanted:
            kept[name] = KEPT_BY_BUDGET if settings.budget.chooses_schemes else KEPT_BY_RULE
        elif name in small:
            kept[name] = _SMALL
        elif reason := obstacle(weight):
            kept[name] = reason
            if name not in usual:
                notices.append(f"{name} stays unquantized, despite its rule: {reason}")
            elif name not in tables:
                blocked.append(name)
        else:
            schemes[name] = wanted[name]
    if any(weights[name].predicts for name in tables & schemes.keys()):
        schemes |= dict.fromkeys(tables & schemes.keys(), get_scheme(_TIED_TABLE))

    for pattern in settings.include:
        matched = index.matching(pattern) if included else []
        if matched and not any(name in schemes for name in matched):
            why = f"{matched[0]} was included but cannot be quantized: {kept[matched[0]]}"
            problems.add(SelectionError(why))
    for tied in dict.fromkeys(weights[name].tied for name in schemes):
        if len({schemes.get(name) for name in tied}) > 1:
            raise OptionError(
                f"{' and '.join(tied)} share one weight; give them one scheme, or keep them all"
            )
    if settings.budget.bits is not None and any(recipe.rules.values()):
        notices.append("The bits budget overrides the bit widths that the recipe's rules give.")
    if settings.scheme is not None or settings.budget.bits is None:
        return Selection(recipe.scheme, schemes, kept, blocked, notices)
    scheme = _budget_scheme([weights[name].width for name in schemes])
    return Selection(scheme, dict.fromkeys(schemes, scheme), kept, blocked, notices)


def _large_tables(weights: Mapping[str, Weight], ignored: set[str]) -> set[str]:
    """Return the embeddings that the default quantizes, and the layers that share their weights.

    Small tables, such as those of positions, would save little, and their errors reach every token.
    """
    tables = [weight for weight in weights.values() if weight.role is Role.EMBEDDING]
    largest = max((table.size for table in tables), default=0)
    least = max(largest / 2, _LARGE_TABLE * sum(weight.size for weight in weights.values()))
    groups = [{table.name, *table.tied} for table in tables if table.size >= least]
    return {name for group in groups if not group & ignored for name in group}


def _small_convolutions(weights: Mapping[str, Weight]) -> set[str]:
    """Return the smallest convolutions, which the default keeps. Those of one size go together.

    They are a network's first layers, whose errors every later one magnifies.
    """
    sizes = {name: w.size for name, w in weights.items() if w.role is Role.CONVOLUTION}
    room, largest = _SMALL_CONVOLUTIONS * sum(weight.size for weight in weights.values()), -1
    for size, count in sorted(Counter(sizes.values()).items()):
        if (room := room - size * count) >= 0:
            largest = size
    return {name for name, size in sizes.items() if 0 < size <= largest}


def _reached_by_rules(
    weights: Mapping[str, Weight], index: DottedNames, recipe: Recipe
) -> list[str]:
    """Return the weights besides ordinary layers that a rule may select.

    A router counts only if a rule is meant for it, and not if the rule matches its whole block.
    """
    reached = [name for name, weight in weights.items() if weight.role in REACHED_BY_RULES]
    for pattern in recipe.rules:
        matched = index.matching(pattern)
        if all(weights[name].role not in (*ORDINARY_LAYERS, *REACHED_BY_RULES) for name in matched):
            reached += [name for name in matched if weights[name].role is Role.ROUTER]
    return reached


def _matching(
    patterns: Sequence[str], index: DottedNames, option: str, problems: Problems
) -> set[str]:
    matched = set()
    for pattern in patterns:
        hits = set(index.matching(pattern))
        if not hits:
            example = f", whose names are like {index.names[0]!r}" if index.names else ""
            problems.add(
                OptionError(f"the {option} pattern {pattern!r} matches no tensor{example}")
            )
        matched |= hits
    return matched


def _budget_scheme(widths: Sequence[int]) -> Scheme:
    """Return the scheme whose bit width a budget varies, in the largest groups that fit."""
    fitting = (size for size in DEFAULT_GROUPS if math.gcd(*widths) % size == 0)
    return get_scheme(f"int4-g{next(fitting, DEFAULT_GROUPS[-1])}")
