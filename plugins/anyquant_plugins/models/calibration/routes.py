"""Finds the streams whose basis can change. The wiring suggests them, and a trial run decides."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np

from anyquant.common.arrays import Array, namespace
from anyquant_plugins.models.calibration.bases import Route, joined, rotation, scaling
from anyquant_plugins.models.calibration.wiring import Edits, Wiring

_TOLERANCE = 1e-3
_MOST_BRANCHES = 4  # A layer's input joins at most a few outputs, such as queries, keys and values.


class RouteFinder:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._nodes = wiring, wiring.nodes
        self._readers = defaultdict[str, list[str]](list)
        for name, node in self._nodes.items():
            for source in node.sources:
                self._readers[source].append(name)

    def rotatable(self) -> list[Route]:
        """Return the residual streams, and then the values of each attention layer."""
        routes = []
        for producers, readers in self._junctions:
            norms = tuple(name for name in readers if self._nodes[name].kind == "norm")
            behind = (name for norm in norms for name in self._readers[norm])
            consumers = tuple(dict.fromkeys(n for n in (*readers, *behind) if n not in norms))
            width = self._nodes[producers[0]].outputs
            kinds = {self._nodes[name].kind for name in producers}
            if len(producers) > 1 and "norm" not in kinds and (norms or "embedding" in kinds):
                route = Route(producers, consumers, width, width, norms)
                trials = (route, route._replace(keeps_mean=True))
                routes += next(filter(None, (self._holding([r], self._turn) for r in trials)), [])
        heads = [route for route in self._branches() if route.block > 1]
        return routes + self._holding(heads, self._turn)

    def scalable(self) -> list[Route]:
        """Return the streams whose channels can be scaled, in the order they run."""
        sums = [self._route(*junction) for junction in self._junctions if len(junction[0]) > 1]
        routes = self._holding(sums, self._stretch)
        joint = {name for route in routes for name in route.producers}
        alone = [route for route in self._branches() if route.producers[0] not in joint]
        order = {name: place for place, name in enumerate(self._nodes)}
        routes += self._holding(alone, self._stretch)
        return sorted(routes, key=lambda route: order[route.producers[0]])

    @cached_property
    def _junctions(self) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        """The sets of nodes whose outputs meet, each with the nodes that read the result."""
        meeting = {name: {name} for name in self._nodes}
        for node in self._nodes.values():
            merged = set[str]().union(*{id(meeting[n]): meeting[n] for n in node.sources}.values())
            meeting |= dict.fromkeys(merged, merged)
        junctions = defaultdict(list)
        for name in self._nodes:
            junctions[id(meeting[name])].append(name)
        return [
            (tuple(names), tuple(dict.fromkeys(r for name in names for r in self._readers[name])))
            for names in junctions.values()
        ]

    def _branches(self) -> Iterator[Route]:
        for producers, _ in self._junctions:
            for name in producers if len(producers) <= _MOST_BRANCHES else ():
                yield self._route((name,), tuple(self._readers[name]))

    def _route(self, producers: tuple[str, ...], consumers: tuple[str, ...]) -> Route:
        first = self._nodes[producers[0]]
        return Route(producers, consumers, first.outputs, first.head_size or 1)

    def _holding(self, routes: Iterable[Route], trial: Callable[[Route], Edits]) -> list[Route]:
        """Return the routes that pass their trial. Those of like blocks are tried at once."""

        def holds(tried: list[Route]) -> bool:
            moved = {name for route in tried for name in (*route.producers, *route.norms)}
            return self.changed_output(joined(*map(trial, tried)), moved) is None

        alike, passed = defaultdict(list), []
        for route in filter(self._is_plausible, routes):
            alike[re.sub(r"\d+\.", ".", repr(route[:2]))].append(route)
        for group in alike.values():
            if holds(group):
                passed += group
            elif len(group) > 1 and (holds(group[:1]) or holds(group[-1:])):
                passed += [route for route in group if holds([route])]
        return passed

    def _is_plausible(self, route: Route) -> bool:
        nodes, names = self._nodes, (*route.producers, *route.norms, *route.consumers)
        if not route.consumers or any(nodes[name].kind != "layer" for name in route.consumers):
            return False
        if any(nodes[name].outputs != route.width for name in (*route.producers, *route.norms)):
            return False
        if any(nodes[name].inputs % route.width for name in route.consumers):
            return False
        # Only an embedding and its head may be untied, and only for a residual stream.
        tied = sorted(nodes[name].kind for name in names for _ in nodes[name].tied)
        if tied and not (route.producers[1:] and tied == ["embedding", "layer"]):
            return False
        # A module that the trial does not reach, such as an idle expert, may use the stream too.
        parent = _common_parent(names)
        return not any(f"{name}.".startswith(parent) for name in self._wiring.unreached)

    def _turn(self, route: Route) -> Edits:
        # A small matrix is as good a trial as a full one, and much cheaper to apply.
        size = next(n for n in range(min(4, route.block), route.block + 1) if route.block % n == 0)
        matrix = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size)))[0]
        return rotation(route, matrix.astype(np.float32), self._wiring, {})

    @staticmethod
    def _stretch(route: Route) -> Edits:
        powers = np.random.default_rng(0).integers(-3, 4, route.width)
        return scaling(route, np.exp2(powers).astype(np.float32))

    @cached_property
    def _expected(self) -> Mapping[str | int, Array]:
        return self._wiring.probe({})

    def changed_output(self, edits: Edits, moved: Collection[str]) -> str | None:
        """Return what the edits change, other than the outputs of the ``moved`` nodes, or None."""
        expected, actual = self._expected, self._wiring.probe(edits)
        for key in (key for key in expected if key not in moved):
            if not _is_close(actual.get(key), expected[key]):
                return f"the output of {key}" if isinstance(key, str) else "the model's output"
        return None


def _common_parent(names: Iterable[str]) -> str:
    """Return the start that all the names share, up to and including a dot."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    parent = ""
    for level in levels:
        if len(set(level)) > 1:
            break
        parent += f"{level[0]}."
    return parent


def _is_close(actual: Array | None, expected: Array) -> bool:
    if actual is None or actual.shape != expected.shape:
        return False
    xp = namespace(expected)
    # Models mark impossible classes with infinity or with the most negative float.
    is_known, zeros = xp.abs(expected) < 1e18, xp.zeros_like(expected)
    actual, expected = (xp.where(is_known, x, zeros) for x in (actual, expected))
    distance, size = (float(xp.linalg.vector_norm(x)) for x in (actual - expected, expected))
    return math.isfinite(distance) and distance <= _TOLERANCE * size
