"""Budgets of bits or bytes, which are spent on the layers where they lower the loss most."""

import heapq
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

from anyquant.common.arrays import Array, namespace
from anyquant.common.options import check_count, check_number
from anyquant.errors import OptionError, naming
from anyquant.formats.integer import Int
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant_plugins.models.calibration.layer_method import weighted_mse
from anyquant_plugins.models.calibration.runner import Group, Runner, Sensitivity
from anyquant_plugins.models.policy.layers import Role

_WIDTHS = (2, 3, 4, 5, 6, 8)
# Without data, the error of a head or an embedding is weighted by this fraction of the ordinary
# layers' total weight.
_SHARES = {Role.HEAD: 1 / 3, Role.EMBEDDING: 1 / 30}
_EXPERT = re.compile(r"(?<=experts\.)\d+")

Schemes = dict[str, Scheme | None]
"""The scheme of each layer. None leaves a layer as it is."""


@dataclass(frozen=True)
class Budget:
    """The most ``bits`` per quantized weight, or the most bytes in an output, or neither."""

    bits: float | None = None
    size: int | None = None

    @classmethod
    def parse(cls, bits: float | None, size: int | str | None = None) -> "Budget":
        size = parse_size(size) if isinstance(size, str) else size
        if size is not None:
            check_count("size", size)
            if bits is not None:
                raise OptionError("size and bits are two budgets; give one of them")
        if bits is not None:
            check_number("bits", bits, lambda value: 2 <= value <= 16, "from 2 to 16")
        return cls(bits, size)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not match:
        raise OptionError(f"a size is written as 500MB, 2.5GB or 1GiB, not {text!r}")
    number, prefix, binary = match.groups()
    return int(Decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


class Cost(NamedTuple):
    """A layer's bytes in a scheme, and an estimate of what its error adds to the loss."""

    size: int
    loss: float


Costs = Mapping[str, Mapping[Scheme | None, Cost]]


class _MenuItem(NamedTuple):
    """One way to store a group of layers. A group's menu lists these by ascending size."""

    schemes: Schemes
    size: int
    loss: float

    @classmethod
    def of(cls, schemes: Schemes, costs: Costs) -> "_MenuItem":
        sizes, losses = zip(*(costs[name][scheme] for name, scheme in schemes.items()), strict=True)
        return cls(schemes, sum(sizes), sum(losses))


def within_bits(runner: Runner, schemes: Mapping[str, Scheme], bits: float) -> dict[str, Scheme]:
    """Return the schemes in the integer widths that have the least estimated loss within ``bits``.

    Layers that share an input get the same width, because runtimes fuse them.
    """
    widths = {name: in_each_width(scheme, name) for name, scheme in schemes.items()}
    groups = runner.groups(schemes)
    grouped = {name for group in groups for name in group}
    groups = [*groups, *((name,) for name in schemes if name not in grouped)]
    sensitivities = runner.sensitivities(schemes)
    usual, count = _median_sensitivity(sensitivities), 0
    costs: dict[str, dict[Scheme | None, Cost]] = {}
    for name in schemes:
        weight = runner.weight(name)
        xp, count = namespace(weight), count + math.prod(weight.shape)
        sensitivity = sensitivities.get(name) or Sensitivity(
            xp.full_like(weight[:, 0], usual), xp.ones_like(weight[0, :])
        )
        with naming(name):
            costs[name] = {scheme: cost_of(weight, scheme, sensitivity) for scheme in widths[name]}
    menus = [
        [
            _MenuItem.of({name: widths[name][at] for name in group}, costs)
            for at in range(len(_WIDTHS))
        ]
        for group in groups
    ]
    if (least := 8 * sum(menu[0].size for menu in menus)) > bits * count:
        raise OptionError(f"bits={bits} is too few: the least is {least / count:.2f}")
    chosen = _spend(menus, bits * count / 8)
    return {name: scheme for name in schemes if (scheme := chosen[name])}


def within_size(
    groups: Mapping[Group, Sequence[Scheme | None]],
    costs: Costs,
    size: int,
    measure: Callable[[Schemes], int],
) -> Schemes:
    """Give each group one of its schemes, whose sizes ascend, for the least loss within ``size``.

    ``measure`` returns the size of the whole output, whose headers depend on the choice too.
    """
    menus = []
    for names, schemes in groups.items():
        menus.append(menu := list[_MenuItem]())
        for choice in (_MenuItem.of(dict.fromkeys(names, scheme), costs) for scheme in schemes):
            if not menu or choice.loss < menu[-1].loss:
                menu.append(choice)
    smallest = {name: schemes[0] for names, schemes in groups.items() for name in names}
    least, most = (sum(menu[end].size for menu in menus) for end in (0, -1))
    budget = min(least + size - measure(smallest), most - 1)  # Something must be quantized.
    while budget >= least:
        chosen = _spend(menus, budget)
        if (excess := measure(chosen) - size) <= 0:
            return chosen
        budget = _MenuItem.of(chosen, costs).size - excess
    return smallest


def _spend(menus: Sequence[Sequence[_MenuItem]], budget: float) -> Schemes:
    """Choose from each menu, within a budget of bytes that the first choices fit.

    The upgrade that removes the most loss per added byte comes first, among those that still fit.
    """
    chosen, spare = [0] * len(menus), budget - sum(menu[0].size for menu in menus)

    def upgrades(index: int, current: int) -> list[tuple[float, int, int, int]]:
        now = menus[index][current]
        return [
            ((to.loss - now.loss) / max(to.size - now.size, 1), index, current, target)
            for target, to in enumerate(menus[index])
            if target > current
        ]

    queue = sorted(upgrade for index in range(len(menus)) for upgrade in upgrades(index, 0))
    while queue:
        _, index, current, target = heapq.heappop(queue)
        added = menus[index][target].size - menus[index][current].size
        if current == chosen[index] and added <= spare:
            chosen[index], spare = target, spare - added
            for upgrade in upgrades(index, target):
                heapq.heappush(queue, upgrade)
    choices = (menu[at] for menu, at in zip(menus, chosen, strict=True))
    return {name: scheme for choice in choices for name, scheme in choice.schemes.items()}


def in_each_width(scheme: Scheme, subject: str) -> list[Scheme]:
    """Return the scheme in each integer width. Its blocks and its scales' format stay."""
    element = scheme.element
    if not isinstance(element, Int) or scheme.preset or scheme.zero_point is not None:
        raise OptionError(f"a budget needs plain integer schemes, but {subject} is {scheme}")
    return [replace(scheme, element=Int(width, element.signed)) for width in _WIDTHS]


def cost_of(weight: Array, scheme: Scheme, sensitivity: Sensitivity) -> Cost:
    """Quantize a float32 matrix, and return its bytes and how much it would raise the loss."""
    rows, columns = sensitivity
    q = quantize(weight, scheme, **weighted_mse(scheme, columns))
    errors = (q.dequantize() - weight) ** 2
    return Cost(q.nbytes, float(namespace(weight).sum(rows * (errors @ columns))))


def _median_sensitivity(sensitivities: Mapping[str, Sensitivity]) -> float:
    """Return the median layer's sensitivity, which is used for layers that got no gradient."""
    means = [
        float(namespace(rows).mean(rows)) * float(namespace(columns).mean(columns))
        for rows, columns in sensitivities.values()
    ]
    return statistics.median(means or [1.0])


def importances_by_role(roles: Mapping[str, Role]) -> dict[str, float]:
    """Estimate without data how much each weight's relative squared error raises the loss.

    A layer adds noise in proportion to its output, whatever its size, so each counts once. A token
    meets only a few experts, so those of a layer count once together.
    """
    places = {name: _EXPERT.sub("", name) for name, role in roles.items() if role not in _SHARES}
    counts = Counter(places.values())
    return {
        name: 1 / counts[places[name]] if name in places else max(_SHARES[role] * len(counts), 1)
        for name, role in roles.items()
    }
