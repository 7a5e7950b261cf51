"""Choosing each layer's bit width to meet a budget of bits per weight."""

import statistics
from collections.abc import Mapping

from anyquant.common.arrays import namespace, size_of
from anyquant.errors import OptionError, naming
from anyquant.scheme import Scheme
from anyquant_plugins.models.calibration.runner import Group, Runner, Sensitivity
from anyquant_plugins.models.policy.budget import (
    WIDTHS,
    Choice,
    estimated_loss,
    in_each_width,
    least_size,
    spend,
)


def allocate(runner: Runner, schemes: Mapping[str, Scheme], bits: float) -> dict[str, Scheme]:
    """Return the schemes with integer widths chosen greedily for the least estimated loss.

    The result has at most ``bits`` per weight, including scales. Layers that share an input get the
    same width, because runtimes fuse them. Blocks and scale formats stay as given.
    """
    widths = {name: in_each_width(scheme, name) for name, scheme in schemes.items()}
    ran = runner.groups(schemes)
    grouped = {name for group in ran for name in group}
    groups = [*ran, *((name,) for name in schemes if name not in grouped)]
    sensitivities = runner.sensitivities(schemes)
    usual = _median_sensitivity(sensitivities)
    measured = [_choices(runner, group, widths, sensitivities, usual) for group in groups]
    choices, count = [own for own, _ in measured], sum(size for _, size in measured)
    if (least := least_size(choices)) > bits * count:
        raise OptionError(f"bits={bits} is too few: the least is {least / count:.2f}")
    chosen = zip(groups, spend(choices, bits * count), strict=True)
    positions = {name: position for group, position in chosen for name in group}
    return {name: widths[name][positions[name]] for name in schemes}


def _choices(
    runner: Runner,
    group: Group,
    widths: Mapping[str, list[Scheme]],
    sensitivities: Mapping[str, Sensitivity],
    usual: float,
) -> tuple[list[Choice], int]:
    """Return the group's size in bits and its loss at each width, and its number of weights."""
    sizes, losses, count = [0] * len(WIDTHS), [0.0] * len(WIDTHS), 0
    for name in group:
        weight = runner.weight(name)
        xp, count = namespace(weight), count + size_of(weight)
        sensitivity = sensitivities.get(name) or Sensitivity(
            xp.full_like(weight[:, 0], usual), xp.ones_like(weight[0, :])
        )
        for index, scheme in enumerate(widths[name]):
            with naming(name):
                q, loss = estimated_loss(weight, scheme, sensitivity)
            sizes[index], losses[index] = sizes[index] + 8 * q.nbytes, losses[index] + loss
    return list(map(Choice, sizes, losses)), count


def _median_sensitivity(sensitivities: Mapping[str, Sensitivity]) -> float:
    """Return the median layer's sensitivity, which is used for layers that got no gradient."""
    means = [
        float(namespace(rows).mean(rows)) * float(namespace(columns).mean(columns))
        for rows, columns in sensitivities.values()
    ]
    return statistics.median(means or [1.0])
