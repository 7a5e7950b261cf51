"""Spends a budget of size where it lowers the model's loss most. ``bits`` and ``size`` share it."""

import dataclasses
import heapq
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from anyquant.common.arrays import Array, namespace
from anyquant.errors import OptionError
from anyquant.formats.integer import Int
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.calibration.layer_method import weighted_mse
from anyquant_plugins.models.calibration.runner import Sensitivity
from anyquant_plugins.models.policy.layers import Role

WIDTHS = (2, 3, 4, 5, 6, 8)
# Without data, these count for this share of what all the ordinary layers count for together.
_SHARES = {Role.HEAD: 1 / 3, Role.EMBEDDING: 1 / 30}
_EXPERT = re.compile(r"(?<=experts\.)\d+")


class Choice(NamedTuple):
    """One way to store a group of weights, with an estimate of what its error adds to the loss."""

    size: int
    loss: float


def spend(choices: Sequence[Sequence[Choice]], budget: float) -> list[int]:
    """Return a position in each list of choices, whose sizes ascend. The first ones must fit.

    The upgrade that removes the most loss per added bit comes first, among those that still fit.
    """
    chosen, spare = [0] * len(choices), budget - least_size(choices)

    def upgrades(index: int, current: int) -> list[tuple[float, int, int, int]]:
        now = choices[index][current]
        return [
            ((to.loss - now.loss) / max(to.size - now.size, 1), index, current, target)
            for target, to in enumerate(choices[index])
            if target > current
        ]

    queue = sorted(each for index in range(len(choices)) for each in upgrades(index, 0))
    while queue:
        _, index, current, target = heapq.heappop(queue)
        cost = choices[index][target].size - choices[index][current].size
        if current == chosen[index] and cost <= spare:
            chosen[index], spare = target, spare - cost
            for upgrade in upgrades(index, target):
                heapq.heappush(queue, upgrade)
    return chosen


def least_size(choices: Sequence[Sequence[Choice]]) -> int:
    return sum(own[0].size for own in choices)


def in_each_width(scheme: Scheme, subject: str) -> list[Scheme]:
    """Return the scheme in each integer width. Its blocks and its scales' format stay."""
    element = scheme.element
    if not isinstance(element, Int) or scheme.preset or scheme.zero_point is not None:
        raise OptionError(f"a budget needs plain integer schemes, but {subject} is {scheme}")
    return [dataclasses.replace(scheme, element=Int(width, element.signed)) for width in WIDTHS]


def estimated_loss(
    weight: Array, scheme: Scheme, sensitivity: Sensitivity
) -> tuple[QuantizedTensor, float]:
    """Quantize a float32 matrix, and return the result and how much it would raise the loss."""
    rows, columns = sensitivity
    q = quantize(weight, scheme, **weighted_mse(scheme, columns))
    return q, float(namespace(weight).sum(rows * ((q.dequantize() - weight) ** 2 @ columns)))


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
