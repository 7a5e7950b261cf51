"""Which layers are quantized and in which scheme, and why the others are not."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from anyquant.errors import OptionError, SelectionError
from anyquant.models.layers import ORDINARY_LAYERS, Role, Weight
from anyquant.models.problems import Problems
from anyquant.models.recipe import NameIndex, Recipe
from anyquant.models.settings import DEFAULT_SCHEME, Settings
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme

_UNQUANTIZABLE = (Role.NOT_FLOAT, Role.EMPTY)
REACHED_BY_RULES = (Role.EMBEDDING, Role.HEAD, Role.TOWER)
IGNORED, KEPT_BY_RULE = "ignored on request", "kept by the recipe"
DEFAULT_GROUPS = (128, 64, 32)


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
    index = NameIndex(weights)
    ignored = _matching(settings.ignore, index, "ignore", problems)
    included = _matching(settings.include, index, "include", problems)
    included |= {other for name in included for other in weights[name].tied}
    recipe = settings.scheme or Recipe(DEFAULT_SCHEME)
    usual = {
        n: recipe.scheme for n, w in weights.items() if n in included or w.role in ORDINARY_LAYERS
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
            kept[name] = KEPT_BY_RULE
        elif reason := obstacle(weight):
            kept[name] = reason
            if name in usual:
                blocked.append(name)
            else:
                notices.append(f"{name} stays unquantized, despite its rule: {reason}")
        else:
            schemes[name] = wanted[name]

    for pattern in settings.include:
        found = index.matching(pattern) if included else []
        if found and not any(name in schemes for name in found):
            why = f"{found[0]} was included but cannot be quantized: {kept[found[0]]}"
            problems.add(SelectionError(why))
    for tied in dict.fromkeys(weights[name].tied for name in schemes):
        if len({schemes.get(name) for name in tied}) > 1:
            raise OptionError(
                f"{' and '.join(tied)} share one weight; give them one scheme, or keep them all"
            )
    if settings.bits is not None and any(recipe.rules.values()):
        notices.append("The bits budget overrides the bit widths that the recipe's rules give.")
    if settings.scheme is not None:
        return Selection(recipe.scheme, schemes, kept, blocked, notices)
    scheme, notice = _default_scheme([weights[name].width for name in schemes])
    return Selection(scheme, dict.fromkeys(schemes, scheme), kept, blocked, [*notices, notice])


def _reached_by_rules(weights: Mapping[str, Weight], index: NameIndex, recipe: Recipe) -> list[str]:
    """Return the weights besides ordinary layers that a rule may select.

    A router counts only if a rule is meant for it, and not if the rule matches its whole block.
    """
    reached = [name for name, weight in weights.items() if weight.role in REACHED_BY_RULES]
    for pattern in recipe.rules:
        found = index.matching(pattern)
        if all(weights[name].role not in (*ORDINARY_LAYERS, *REACHED_BY_RULES) for name in found):
            reached += [name for name in found if weights[name].role is Role.ROUTER]
    return reached


def _matching(
    patterns: Sequence[str], index: NameIndex, option: str, problems: Problems
) -> set[str]:
    found = set()
    for pattern in patterns:
        hits = set(index.matching(pattern))
        if not hits:
            example = f", whose names are like {index.names[0]!r}" if index.names else ""
            problems.add(
                OptionError(f"the {option} pattern {pattern!r} matches no tensor{example}")
            )
        found |= hits
    return found


def _default_scheme(widths: Sequence[int]) -> tuple[Scheme, str]:
    fitting = [size for size in DEFAULT_GROUPS if math.gcd(*widths) % size == 0]
    scheme = get_scheme(f"int4-g{fitting[0] if fitting else DEFAULT_GROUPS[-1]}")
    sizes = "128, 64 and 32"
    why = f"its group size is the largest of {sizes} that" if fitting else f"none of {sizes}"
    return scheme, f"No scheme was given, so {scheme} is used: {why} divides every layer's width."
