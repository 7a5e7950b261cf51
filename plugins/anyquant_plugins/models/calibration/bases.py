"""The edits that put a stream into another basis, by scaling or by rotating its channels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from anyquant.common.arrays import Array, namespace, replace
from anyquant.dispatch.lookup import beside
from anyquant_plugins.models.calibration.wiring import Edit, Edits, Weights, Wiring

Change = Callable[[Array], Array]
"""Maps a matrix that has a row for each channel to another of the same shape."""


class Route(NamedTuple):
    """The nodes that write a stream, the norms that it passes, and the layers that read it.

    A layer with more inputs than ``width`` reads each run of ``block`` channels several times, as
    attention does with grouped heads. ``keeps_mean`` is set if a norm subtracts the channels' mean.
    """

    producers: tuple[str, ...]
    consumers: tuple[str, ...]
    width: int
    block: int
    norms: tuple[str, ...] = ()
    keeps_mean: bool = False


def output_rows(weight: Array) -> Array:
    """Return a node's weight as a matrix with a row for each output channel."""
    return namespace(weight).reshape(weight, (weight.shape[0] * weight.shape[1], -1))


def input_rows(weight: Array, route: Route) -> Array:
    """Return a layer's weight as a matrix with a row for each channel of the stream it reads."""
    xp = namespace(weight)
    runs = xp.reshape(_swapped(weight), _runs(weight, route))
    return xp.reshape(_swapped(runs), (route.width, -1))


def _runs(weight: Array, route: Route) -> tuple[int, ...]:
    repeats = weight.shape[0] * weight.shape[2] // route.width
    return route.width // route.block, repeats, route.block, weight.shape[1] * weight.shape[3]


def _swapped(x: Array) -> Array:
    return namespace(x).permute_dims(x, (0, 2, 1, 3))


def _on_outputs(change: Change, values: Weights, keeps_weight: bool = False) -> Weights:
    xp, (weight, bias) = namespace(values.weight), values
    weight = weight if keeps_weight else xp.reshape(change(output_rows(weight)), weight.shape)
    return Weights(weight, None if bias is None else change(bias[:, None])[:, 0])


def _on_inputs(change: Change, route: Route, values: Weights) -> Weights:
    xp, weight = namespace(values.weight), values.weight
    count, repeats, block, rest = _runs(weight, route)
    runs = xp.reshape(change(input_rows(weight, route)), (count, block, repeats, rest))
    return values._replace(weight=_swapped(xp.reshape(_swapped(runs), _swapped(weight).shape)))


def _times(factors: Array, rows: Array) -> Array:
    return rows * beside(factors, rows)[:, None]


def _turned(matrix: Array, rows: Array) -> Array:
    xp = namespace(rows)
    runs = xp.reshape(rows, (-1, matrix.shape[0], rows.shape[1]))
    return xp.reshape(beside(matrix, rows) @ runs, rows.shape)


def _without_gain(values: Weights) -> Weights:
    xp, gain, bias = namespace(values.weight), output_rows(values.weight)[:, 0], values.bias
    bias = None if bias is None else bias / replace(gain, (gain == 0) & (bias == 0), 1.0)
    return Weights(xp.ones_like(values.weight), bias)


def scaling(route: Route, factors: Array) -> dict[str, list[Edit]]:
    """Return the edits that divide each channel of a stream by its factor."""
    divided = partial(_on_outputs, partial(_times, 1 / factors))
    multiplied = partial(_on_inputs, partial(_times, factors), route)
    return joined(
        {name: [divided] for name in route.producers},
        {name: [multiplied] for name in route.consumers},
    )


def rotation(route: Route, matrix: Array, wiring: Wiring, earlier: Edits) -> dict[str, list[Edit]]:
    """Return the edits that multiply each run of a stream's channels by an orthogonal matrix.

    A norm's gain does not commute with a rotation, so it moves into the layers that follow.
    """
    turn = partial(_turned, _keeping_mean(matrix) if route.keeps_mean else matrix)
    gains = {name: output_rows(wiring.edited(name, earlier).weight)[:, 0] for name in route.norms}
    return joined(
        {
            name: [partial(_on_inputs, partial(_times, gains[norm]), route)]
            for name in route.consumers
            for norm in wiring.nodes[name].sources & gains.keys()
        },
        {name: [_without_gain, partial(_on_outputs, turn, keeps_weight=True)] for name in gains},
        {name: [partial(_on_outputs, turn)] for name in route.producers},
        {name: [partial(_on_inputs, turn, route)] for name in route.consumers},
    )


def _keeping_mean(matrix: Array) -> Array:
    """Follow the matrix by the reflection that returns a vector of ones to its place."""
    xp = namespace(matrix)
    normal = xp.sum(matrix, axis=1) - 1
    if (length := float(normal @ normal)) < 1e-6:
        return matrix
    return matrix - (2 / length) * normal[:, None] * (normal @ matrix)


def joined(*parts: Edits) -> dict[str, list[Edit]]:
    edits: dict[str, list[Edit]] = {}
    for part in parts:
        for name, own in part.items():
            edits.setdefault(name, []).extend(own)
    return edits
