"""Choosing each layer's precision to meet a size."""

import dataclasses
import heapq
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from anyquant.common.arrays import namespace, size_of
from anyquant.errors import OptionError, naming
from anyquant.formats.integer import Int
from anyquant.models.calibration.runner import Group, Runner, Sensitivity
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme

_WIDTHS = (2, 3, 4, 5, 6, 8)


class _Choice(NamedTuple):
    size: int  # bits
    damage: float
    width: int


def allocate(runner: Runner, schemes: Mapping[str, Scheme], bits: float) -> dict[str, Scheme]:
    """Integer widths of least damage, at no more than ``bits`` per weight with their scales.

    Layers with one input, which runtimes fuse, get one width. Blocks and scales stay as given.
    """
    for name, scheme in schemes.items():
        if not isinstance(scheme.element, Int) or scheme.preset or scheme.zero_point is not None:
            raise OptionError(f"a size in bits varies plain integer widths; {name} is {scheme}")
    ran = runner.groups(schemes)
    grouped = {name for group in ran for name in group}
    groups = [*ran, *((name,) for name in schemes if name not in grouped)]
    sensitivities = runner.sensitivities(schemes)
    usual = _median_sensitivity(sensitivities)
    measured = [_choices(runner, group, schemes, sensitivities, usual) for group in groups]
    menus, count = [menu for menu, _ in measured], sum(size for _, size in measured)
    spare = bits * count - sum(menu[0].size for menu in menus)
    if spare < 0:
        raise OptionError(f"bits={bits} is too few: the least is {bits - spare / count:.2f}")

    def upgrades(index: int, rung: int) -> list[tuple[float, int, int, int]]:
        now = menus[index][rung]
        return [
            ((to.damage - now.damage) / max(to.size - now.size, 1), index, rung, step)
            for step, to in enumerate(menus[index])
            if step > rung
        ]

    # Always the upgrade that removes the most damage per bit, among those that still fit.
    rungs, queue = [0] * len(menus), sorted(u for i in range(len(menus)) for u in upgrades(i, 0))
    while queue:
        _, index, rung, step = heapq.heappop(queue)
        cost = menus[index][step].size - menus[index][rung].size
        if rung == rungs[index] and cost <= spare:
            rungs[index], spare = step, spare - cost
            for upgrade in upgrades(index, step):
                heapq.heappush(queue, upgrade)
    widths = {
        name: menu[rung].width
        for group, menu, rung in zip(groups, menus, rungs, strict=True)
        for name in group
    }
    return {name: _with_width(scheme, widths[name]) for name, scheme in schemes.items()}


def _with_width(scheme: Scheme, width: int) -> Scheme:
    assert isinstance(scheme.element, Int)
    return dataclasses.replace(scheme, element=Int(width, scheme.element.signed))


def _choices(
    runner: Runner,
    group: Group,
    schemes: Mapping[str, Scheme],
    sensitivities: Mapping[str, Sensitivity],
    usual: float,
) -> tuple[list[_Choice], int]:
    """What each width costs a group, and its number of weights."""
    sizes, damages, count = [0] * len(_WIDTHS), [0.0] * len(_WIDTHS), 0
    for name in group:
        weight = runner.weight(name)
        xp, count = namespace(weight), count + size_of(weight)
        rows, columns = sensitivities.get(name) or Sensitivity(
            xp.full_like(weight[:, 0], usual), xp.ones_like(weight[0, :])
        )
        for index, width in enumerate(_WIDTHS):
            with naming(name):
                q = quantize(
                    weight, _with_width(schemes[name], width), method="mse", importance=columns
                )
            sizes[index] += 8 * q.nbytes
            damages[index] += float(xp.sum(rows * ((q.dequantize() - weight) ** 2 @ columns)))
    return list(map(_Choice, sizes, damages, _WIDTHS)), count


def _median_sensitivity(sensitivities: Mapping[str, Sensitivity]) -> float:
    """A layer that no gradient reached counts as sensitive as the median one."""
    means = [
        float(namespace(rows).mean(rows)) * float(namespace(columns).mean(columns))
        for rows, columns in sensitivities.values()
    ]
    return statistics.median(means or [1.0])
