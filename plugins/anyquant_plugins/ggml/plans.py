"""The candidates that each search tries. Distances are in levels, so they suit any model."""

from functools import cache
from itertools import product
from typing import NamedTuple

from anyquant_plugins.ggml.fit import Pairs, Trials
from anyquant_plugins.ggml.schemes import Grid


class ScaleSearch(NamedTuple):
    trials: Trials
    moves: Pairs  # Steps away from the nearest scale and offset counts. The first wins a tie.
    spares: tuple[int, ...]  # How far below the top count to put a group's largest scale.


@cache
def plan_for(grid: Grid, thorough: bool, signed: bool = True) -> ScaleSearch:
    if grid.has_offset:
        trials = Trials(_both_ends(grid, thorough), 2, signed=False)
    else:
        trials = Trials(_extremes(grid, thorough, signed), 1, signed)
    if not grid.nested:
        return ScaleSearch(trials, ((0, 0),), (0,))
    steps = (0, -1, 1, -2, 2) if thorough else (0, -1, 1)
    moves = tuple((a, b) for a in steps for b in (steps if grid.has_offset else (0,)))
    return ScaleSearch(trials, moves, (0, 1, 2, 3) if thorough else (0,))


def _spaced(first: float, last: float, count: int) -> list[float]:
    return [first + (last - first) * index / (count - 1) for index in range(count)]


def _both_ends(grid: Grid, thorough: bool) -> Pairs:
    """Return placements that move each end of the range by a fraction of a level, in or out."""
    overhangs = _spaced(-0.75, 0.75, 9) if thorough else _spaced(-1 / 3, 1 / 3, 3)
    # Using one level fewer puts a level in the middle, where a symmetric range has its zeros.
    pairs = [(0.0, 0.0), (0.0, -1.0), *(pair for pair in product(overhangs, repeat=2) if any(pair))]
    return tuple(((grid.highest + below + above) / grid.highest, -below) for below, above in pairs)


def _extremes(grid: Grid, thorough: bool, signed: bool) -> Pairs:
    """Return placements of the largest magnitude, from just past the last level to inside it."""
    level = 2 / 2**grid.bits
    beyond, inside, count = (1, grid.bits - 2, 42) if thorough else (0.5, grid.bits - 3, 5)
    gains = [1.0, *_spaced(1 + beyond * level, 1 - inside * level, count)]
    if signed and (grid.table or thorough):  # The opposite sign may fit the other values better.
        gains += [gain * grid.highest / grid.lowest for gain in gains]
    return tuple((gain, 0.0) for gain in gains)
