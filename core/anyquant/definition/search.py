"""The scale search: rounds of candidate ranges, each round centred on the best so far."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter

from anyquant.common.arrays import (
    FLOAT32_MAX,
    Array,
    clamp,
    device_of,
    flatten,
    floats,
    lookup,
    namespace,
    replace,
)
from anyquant.definition import codes
from anyquant.definition.ranges import Range
from anyquant.definition.scales import Fitter, extreme_sign
from anyquant.formats.floating import Float
from anyquant.formats.integer import Int
from anyquant.formats.power import PowerOfTwo
from anyquant.formats.protocol import Format
from anyquant.scheme import Params, Scheme

CANDIDATES = 16  # per round: one vector of a CPU kernel

Round = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class SearchPlan:
    """Per round, the factors on the low and high end of the best range so far.

    The first candidate of the first round is the min/max scale itself. With ``signed``, all
    others take the sign that gives the block's extreme the format's extra negative level.
    """

    rounds: tuple[Round, ...]
    signed: bool
    # A winner must beat min/max by more than a float32 sum can be wrong.
    margin: float = 1 - 2.0**-14
    # Ranges are held within this, so that the factors cannot overflow them.
    largest_bound: float = FLOAT32_MAX / 8
    # Errors are measured in units of the block's amax held in these, so that squares are finite.
    unit_bounds: tuple[float, float] = (2.0**-100, 2.0**100)


@lru_cache(maxsize=256)
def plan_search(
    scheme: Scheme, block_size: int, negative_scales: bool, thorough: bool = False
) -> SearchPlan:
    """A ``thorough`` plan has several times the rounds, for when each is cheap."""
    element = scheme.element
    centre = scheme.zero_point or 0
    lopsided = isinstance(element, Int) and centre - element.min > element.max - centre
    storage = scheme.parts["scale"]
    # From 8 bits on the extra level gains too little to be worth a surprising sign.
    signed = negative_scales and lopsided and element.bits < 8 and not scheme.two_sided
    signed = signed and (storage is None or storage.element.min == -storage.element.max)
    lowest, highest = _log_bounds(element, block_size, signed)
    if isinstance(scheme.scale_dtype, PowerOfTwo) and not scheme.two_sided:
        neighbours = [1.0, 2.0, *[0.5] * (CANDIDATES - 2)]
        return SearchPlan((tuple((factor, factor) for factor in neighbours),), signed)
    stored = storage and storage.element
    if isinstance(stored, Float) and stored.mantissa_bits <= 3 and not scheme.two_sided:
        return SearchPlan(_line_rounds(min(lowest, -0.25), highest, math.inf)[:1], signed)
    precision = 0.004 if thorough else 0.02
    if not scheme.two_sided:
        return SearchPlan(_line_rounds(lowest, highest, precision), signed)
    if not thorough or element.bits >= 8:
        return SearchPlan(_grid_rounds(lowest, precision), signed)
    return SearchPlan(_sweeps(lowest, highest, precision), signed, largest_bound=FLOAT32_MAX / 256)


def _log_bounds(element: Format, block_size: int, signed: bool) -> tuple[float, float]:
    """The logarithms of the smallest and largest factor worth trying."""
    levels = 2.0 ** (element.bits - 1)
    # Shrinking the range by f costs (1 - f)^2 on a lone extreme and leaves f^2 * noise on the
    # rest, which is least at f = 1 / (1 + noise). Twice that reach covers uneven blocks.
    noise = block_size / (12 * levels**2)
    lowest = -min(math.log1p(2 * noise) + 1 / levels, math.log(2 * block_size) / 2)
    if not isinstance(element, Int):  # uneven levels: a wider range can suit the bulk better
        return min(lowest, -0.15) if element.bits < 6 else max(lowest, -0.15), 0.6
    return lowest, min(0.5 / levels if signed else 1 / levels, 0.25)


def _spaced(lowest: float, highest: float, count: int) -> list[float]:
    return [math.exp(lowest + (highest - lowest) * i / (count - 1)) for i in range(count)]


def _line_rounds(lowest: float, highest: float, precision: float) -> tuple[Round, ...]:
    rounds = [[1.0, *_spaced(highest, lowest, CANDIDATES - 1)]]
    reach = (highest - lowest) / (CANDIDATES - 2)
    while len(rounds) < 2 or reach > precision:
        rounds.append(_spaced(reach, -reach, CANDIDATES + 2)[1:-1])
        reach *= 2 / (CANDIDATES + 1)
    return tuple(tuple((factor, factor) for factor in factors) for factors in rounds)


def _grid_rounds(lowest: float, precision: float) -> tuple[Round, ...]:
    side = math.isqrt(CANDIDATES)
    rounds = [_spaced(0, lowest, side)]
    reach = -lowest / (side - 1)
    while len(rounds) < 3 or reach > precision:
        rounds.append(_spaced(reach * 0.75, -reach * 0.75, side))
        reach /= 2
    return tuple(tuple((low, high) for low in ends for high in ends) for ends in rounds)


def _sweeps(lowest: float, highest: float, precision: float) -> tuple[Round, ...]:
    """Both ends together, then each alone, ever more closely.

    A zero point moves in whole steps, which leaves dips that a coarse grid misses.
    """
    rounds, reach = list(_line_rounds(lowest, highest, math.inf)), 1.0
    while reach > 4 * precision:
        factors = _spaced(reach, -reach, CANDIDATES)
        rounds.append(tuple((factor, 1.0) for factor in factors))
        rounds.append(tuple((1.0, factor) for factor in factors))
        rounds.append(
            tuple((factor, factor) for factor in _spaced(reach / 2, -reach / 2, CANDIDATES))
        )
        reach /= 4
    return tuple(rounds)


def error_weights(extent: Range, plan: SearchPlan) -> Array:
    """Per block, the factor on each difference before it is squared."""
    xp = namespace(extent.low)
    amax = xp.maximum(-flatten(extent.low), flatten(extent.high))
    return xp.ones_like(amax) / clamp(amax, *plan.unit_bounds)


def squared_errors(
    rows: Array, element: Format, candidates: Params, weights: Array, importance: Array | None
) -> Array:
    """Per candidate and block, the weighted squared error over the finite values of a row."""
    xp = namespace(rows)
    absent = ~xp.isfinite(rows)
    rows = replace(rows, absent, 0)
    errors = []
    for params in each_candidate(candidates):
        difference = (rows - codes.round_trip(rows, element, params)) * weights[:, None]
        squares = difference * difference
        squares = squares if importance is None else squares * importance
        errors.append(xp.sum(replace(squares, absent, 0), axis=1))
    return xp.stack(errors)


def each_candidate(candidates: Params) -> Iterator[Params]:
    """Params of shape (candidates, blocks), one at a time in the shape (blocks, 1)."""
    for index in range(candidates.scale.shape[0]):
        yield candidates.map(itemgetter((index, slice(None), None)))


def search(
    extent: Range,
    scheme: Scheme,
    plan: SearchPlan,
    score: Callable[[Params], Array],
    outer: Params | None = None,
) -> Params:
    """Per block, the candidate with the lowest score, or min/max where none beats it.

    ``score`` maps params of shape (candidates, blocks) to non-negative numbers of that shape.
    """
    xp = namespace(extent.low)
    fitter = Fitter.around(extent, scheme, outer=outer)
    low, high = flatten(extent.low), flatten(extent.high)
    minmax = fitter.fit(low, high)
    sign = extreme_sign(low, high) if plan.signed else xp.ones_like(low)
    low, high = (clamp(end, -plan.largest_bound, plan.largest_bound) for end in (low, high))
    middle = low * 0.5 + high * 0.5 if scheme.has_offset else xp.zeros_like(low)

    best, best_score, minmax_score = minmax, xp.full_like(low, math.inf), None
    below, above, count = low - middle, high - middle, low.shape[0]
    for factors in plan.rounds:
        table = floats(factors, low)
        belows, aboves = table[:, :1] * below, table[:, 1:] * above
        tried = fitter.fit(middle + belows, middle + aboves)
        tried = Params(tried.scale * sign, tried.zero_point, tried.offset)
        if minmax_score is None:
            first = floats([[index] for index in range(len(factors))], low) == 0
            tried = _choose(first, minmax, tried)
        scores = score(tried)
        minmax_score = scores[0, :] if minmax_score is None else minmax_score

        winner = xp.argmin(scores, axis=0) * count + xp.arange(count, device=device_of(low))
        top = _take(scores, winner)
        better = top < best_score
        won = tried.map(partial(_take, winner=winner))
        best, best_score = _choose(better, won, best), xp.where(better, top, best_score)
        below = xp.where(better, _take(belows, winner), below)
        above = xp.where(better, _take(aboves, winner), above)

    assert minmax_score is not None
    best = _choose(best_score < minmax_score * plan.margin, best, minmax)
    return fitter.finish(best, tuple(extent.low.shape))


def _take(per_candidate: Array, winner: Array) -> Array:
    return lookup(flatten(per_candidate), winner)


def _choose(where: Array, chosen: Params, other: Params) -> Params:
    xp = namespace(where)
    pairs = zip(
        (chosen.scale, chosen.zero_point, chosen.offset),
        (other.scale, other.zero_point, other.offset),
        strict=True,
    )
    return Params(*(None if a is None else xp.where(where, a, b) for a, b in pairs))
