"""Arranges layers in a grid by depth and by their place in a block."""

import re
from collections import defaultdict
from dataclasses import dataclass

from anyquant_plugins.models.evaluation.results import MeasuredLayer
from anyquant_plugins.models.policy.layers import module_name

_NUMBERED = re.compile(r"(?:(.*?)\.)??([0-9]{1,9})(?:\.(.*))?", re.DOTALL)
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")


@dataclass(frozen=True)
class DepthMap:
    """The layers by projection and depth. Of layers that share a cell, the worst is kept.

    The experts of a mixture-of-experts layer share a cell.
    """

    depths: list[int]
    rows: dict[str, dict[int, MeasuredLayer]]


def depth_map(layers: list[MeasuredLayer]) -> DepthMap | None:
    """Return the grid, or None if no layer has a depth: the first numeric part of its name."""
    places: dict[tuple[str, str], dict[int, MeasuredLayer]] = defaultdict(dict)
    for layer in sorted(layers, key=lambda layer: layer.error.sqnr_db):
        if match := _NUMBERED.fullmatch(module_name(layer.name)):
            stack, depth, projection = match.groups("")
            places[stack, _NUMBER.sub("*", projection)].setdefault(int(depth), layer)
    if not places:
        return None
    one_stack = len({stack for stack, _ in places}) == 1
    rows = {
        (projection or stack) if one_stack else f"{stack}.{projection}".strip("."): row
        for (stack, projection), row in sorted(places.items())
    }
    return DepthMap(sorted({depth for row in rows.values() for depth in row}), rows)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key under which layer 2 comes before layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) * (place % 2), part) for place, part in enumerate(parts)]
