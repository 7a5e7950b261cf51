"""Budgets of bits, bytes or loss. Bytes are spent on the layers where they lower the loss most."""

import heapq
import math
import re
import statistics
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import NamedTuple

from anyquant.common.arrays import Array, clamp, namespace
from anyquant.common.options import check_count, check_number
from anyquant.errors import OptionError, naming
from anyquant.formats.integer import Int
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant_plugins.models.calibration.layer_method import weighted_mse
from anyquant_plugins.models.calibration.runner import Group, Runner, Sensitivity
from anyquant_plugins.models.policy.layers import Role

GOOD_LOSS = math.inf  # This stands for the default goal, which depends on the model's outputs.
_WIDTHS = (2, 3, 4, 5, 6, 8)
_SAMPLED_VALUES, _FEWEST_ROWS = 2**15, 8
# Without data, the error of a head or an embedding is weighted by this fraction of the ordinary
# layers' total weight.
_SHARES = {Role.HEAD: 1 / 3, Role.EMBEDDING: 1 / 30}
_EXPERT = re.compile(r"(?<=experts\.)\d+")

Schemes = dict[str, Scheme | None]
"""The scheme of each layer. None leaves a layer as it is."""


@dataclass(frozen=True)
class Budget:
    """At most one limit: on the ``bits`` per quantized weight, an output's bytes, or the loss."""

    bits: float | None = None
    size: int | None = None
    max_loss: float | None = None

    def loss_goal(self, good: float) -> float:
        """Return the goal for a model whose measure calls a loss of up to ``good`` small."""
        assert self.max_loss is not None
        return good if self.max_loss == GOOD_LOSS else self.max_loss

    @property
    def chooses_schemes(self) -> bool:
        """Whether every tensor's scheme is chosen, those of the embedding and the head too."""
        return self.size is not None or self.max_loss is not None

    @classmethod
    def parse(
        cls, bits: float | None, size: int | str | None = None, max_loss: float | None = None
    ) -> "Budget":
        size = parse_size(size) if isinstance(size, str) else size
        if size is not None:
            check_count("size", size)
        limits = {"size": size, "bits": bits, "max_loss": max_loss}
        if len(given := [name for name, limit in limits.items() if limit is not None]) > 1:
            raise OptionError(f"{given[0]} and {given[1]} are two budgets; give one of them")
        if max_loss is not None:
            check_number("max_loss", max_loss, lambda x: 0 < x < math.inf, "a positive number")
        if bits is not None:
            check_number("bits", bits, lambda value: 2 <= value <= 16, "from 2 to 16")
        return cls(bits, size, None if max_loss is None else float(max_loss))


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
Choices = Mapping[Group, Sequence[Scheme | None]]
"""The schemes, by ascending size, of which each group of layers gets one."""


class _MenuItem(NamedTuple):
    """One way to store a group of layers. A group's menu lists these by ascending size."""

    schemes: Schemes
    size: int
    loss: float

    @classmethod
    def of(cls, schemes: Schemes, costs: Costs) -> "_MenuItem":
        sizes, losses = zip(*(costs[name][scheme] for name, scheme in schemes.items()), strict=True)
        return cls(schemes, sum(sizes), sum(losses))


def within_bits(
    runner: Runner,
    schemes: Mapping[str, Scheme],
    bits: float,
    allows: Callable[[Scheme], bool] = lambda _: True,
) -> dict[str, Scheme]:
    """Return the schemes in the integer widths that have the least estimated loss within ``bits``.

    Layers that share an input get the same width, because runtimes fuse them.
    """
    widths = {name: in_each_width(scheme, name) for name, scheme in schemes.items()}
    usable = [at for at in range(len(_WIDTHS)) if all(allows(own[at]) for own in widths.values())]
    if not usable:
        raise OptionError("the runtime runs no bit width of this scheme on a fast kernel")
    widths = {name: [own[at] for at in usable] for name, own in widths.items()}
    groups, count = groups_of(runner, schemes), 0
    costs: dict[str, dict[Scheme | None, Cost]] = {}
    for name, weight, sensitivity in with_sensitivities(runner, schemes):
        count += math.prod(weight.shape)
        with naming(name):
            costs[name] = {scheme: cost_of(weight, scheme, sensitivity) for scheme in widths[name]}
    menus = [
        [
            _MenuItem.of({name: widths[name][at] for name in group}, costs)
            for at in range(len(usable))
        ]
        for group in groups
    ]
    if (least := 8 * sum(menu[0].size for menu in menus)) > bits * count:
        raise OptionError(f"bits={bits} is too few: the least is {least / count:.2f}")
    chosen = _spend(menus, bits * count / 8)
    return {name: scheme for name in schemes if (scheme := chosen[name])}


def groups_of(runner: Runner, names: Collection[str]) -> list[Group]:
    """Return all the layers, grouped by shared input."""
    groups = runner.groups(names)
    grouped = {name for group in groups for name in group}
    return [*groups, *((name,) for name in names if name not in grouped)]


def with_sensitivities(
    runner: Runner, names: Collection[str]
) -> Iterator[tuple[str, Array, Sensitivity]]:
    """Yield each layer's name, weight and sensitivity."""
    sensitivities = runner.sensitivities(names)
    usual = _median_sensitivity(sensitivities)
    for name in names:
        xp = namespace(weight := runner.weight(name))
        assumed = Sensitivity(xp.full_like(weight[:, 0], usual), xp.ones_like(weight[0, :]))
        yield name, weight, sensitivities.get(name, assumed)


def within_size(
    groups: Choices, costs: Costs, size: int, measure: Callable[[Schemes], int]
) -> Schemes:
    """Give each group one of its schemes, whose sizes ascend, for the least loss within ``size``.

    ``measure`` returns the size of the whole output, whose headers depend on the choice too.
    """
    menus = _menus(groups, costs)
    smallest = {name: schemes[0] for names, schemes in groups.items() for name in names}
    least, most = (sum(menu[end].size for menu in menus) for end in (0, -1))
    budget = min(least + size - measure(smallest), most - 1)  # Something must be quantized.
    while budget >= least:
        chosen = _spend(menus, budget)
        if (excess := measure(chosen) - size) <= 0:
            return chosen
        budget = _MenuItem.of(chosen, costs).size - excess
    return smallest


def within_estimate(groups: Choices, costs: Costs, loss: float) -> tuple[Schemes, Cost]:
    """Return the smallest choice whose estimated loss is within ``loss``, or else the largest."""
    menus = _menus(groups, costs)
    least, most = (sum(menu[end].size for menu in menus) for end in (0, -1))
    budgets = range(least, max(most, least + 1))  # Something must be quantized.

    def chosen(budget: int) -> _MenuItem:
        return _MenuItem.of(_spend(menus, budget), costs)

    at = bisect_left(budgets, True, hi=len(budgets) - 1, key=lambda b: chosen(b).loss <= loss)
    choice = chosen(budgets[at])
    return choice.schemes, Cost(choice.size, choice.loss)


def _menus(groups: Choices, costs: Costs) -> list[list[_MenuItem]]:
    """Return each group's choices, without those that a smaller one beats."""
    menus = []
    for names, schemes in groups.items():
        menus.append(menu := list[_MenuItem]())
        for choice in (_MenuItem.of(dict.fromkeys(names, scheme), costs) for scheme in schemes):
            if not menu or choice.loss < menu[-1].loss:
                menu.append(choice)
    return menus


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


def row_step(rows: int, width: int) -> int:
    """Return the spacing of the rows from which a matrix's costs are estimated."""
    return max(rows // max(_SAMPLED_VALUES // width, _FEWEST_ROWS), 1)


def of_sampled_rows(sensitivity: Sensitivity, step: int) -> Sensitivity:
    """Return the sensitivity with which every ``step``-th row stands for the whole matrix."""
    rows, columns = sensitivity
    total = float(namespace(rows).sum(rows))
    rows = clamp(rows[::step], low=total / rows.shape[0] / 4)
    return Sensitivity(rows * (total / namespace(rows).sum(rows)), columns)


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
