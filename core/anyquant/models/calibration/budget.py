"""Choosing each layer's bit width to meet a budget of bits per weight."""

import dataclasses
import heapq
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from anyquant.common.arrays import namespace, size_of
from anyquant.errors import OptionError, naming
from anyquant.formats.integer import Int
from anyquant.models.calibration.layer_method import weighted_mse
from anyquant.models.calibration.runner import Group, Runner, Sensitivity
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme

_WIDTHS = (2, 3, 4, 5, 6, 8)


class _Choice(NamedTuple):
    size: int  # The size is in bits, and includes the scales.
    loss: float  # This estimates how much the quantization error raises the model's loss.
    width: int


def allocate(runner: Runner, schemes: Mapping[str, Scheme], bits: float) -> dict[str, Scheme]:
    """Return the schemes with integer widths chosen greedily for the least estimated loss.

    The result has at most ``bits`` per weight, including scales. Layers that share an input get the
    same width, because runtimes fuse them. Blocks and scale formats stay as given.
    """
    for name, scheme in schemes.items():
        if not isinstance(scheme.element, Int) or scheme.preset or scheme.zero_point is not None:
            raise OptionError(f"a bits budget needs plain integer schemes, but {name} is {scheme}")
    ran = runner.groups(schemes)
    grouped = {name for group in ran for name in group}
    groups = [*ran, *((name,) for name in schemes if name not in grouped)]
    sensitivities = runner.sensitivities(schemes)
    usual = _median_sensitivity(sensitivities)
    measured = [_choices(runner, group, schemes, sensitivities, usual) for group in groups]
    choices, count = [own for own, _ in measured], sum(size for _, size in measured)
    spare = bits * count - sum(own[0].size for own in choices)
    if spare < 0:
        raise OptionError(f"bits={bits} is too few: the least is {bits - spare / count:.2f}")

    def upgrades(index: int, current: int) -> list[tuple[float, int, int, int]]:
        now = choices[index][current]
        return [
            ((to.loss - now.loss) / max(to.size - now.size, 1), index, current, target)
            for target, to in enumerate(choices[index])
            if target > current
        ]

    # Take the upgrade that removes the most loss per added bit, among those that still fit.
    chosen = [0] * len(choices)
    queue = sorted(u for i in range(len(choices)) for u in upgrades(i, 0))
    while queue:
        _, index, current, target = heapq.heappop(queue)
        cost = choices[index][target].size - choices[index][current].size
        if current == chosen[index] and cost <= spare:
            chosen[index], spare = target, spare - cost
            for upgrade in upgrades(index, target):
                heapq.heappush(queue, upgrade)
    widths = {
        name: own[current].width
        for group, own, current in zip(groups, choices, chosen, strict=True)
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
    """Return the group's size and loss at each width, and its number of weights."""
    sizes, losses, count = [0] * len(_WIDTHS), [0.0] * len(_WIDTHS), 0
    for name in group:
        weight = runner.weight(name)
        xp, count = namespace(weight), count + size_of(weight)
        rows, columns = sensitivities.get(name) or Sensitivity(
            xp.full_like(weight[:, 0], usual), xp.ones_like(weight[0, :])
        )
        for index, width in enumerate(_WIDTHS):
            with naming(name):
                scheme = _with_width(schemes[name], width)
                q = quantize(weight, scheme, **weighted_mse(scheme, columns))
            sizes[index] += 8 * q.nbytes
            losses[index] += float(xp.sum(rows * ((q.dequantize() - weight) ** 2 @ columns)))
    return list(map(_Choice, sizes, losses, _WIDTHS)), count


def _median_sensitivity(sensitivities: Mapping[str, Sensitivity]) -> float:
    """Return the median layer's sensitivity, which is used for layers that got no gradient."""
    means = [
        float(namespace(rows).mean(rows)) * float(namespace(columns).mean(columns))
        for rows, columns in sensitivities.values()
    ]
    return statistics.median(means or [1.0])
