"""The scale search, which tries rounds of candidate ranges, each centred on the best so far."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter

from anyquant.common.array_type import SupportsArrayAPI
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

CANDIDATES = 16  # The candidates of one round fill one SIMD vector in the CPU kernels.

Round = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class SearchPlan:
    """The candidates that a scale search tries.

    Attributes:
        rounds: for each round, the pairs of factors that multiply the low and the high end of
            the best range so far. The very first candidate is the min/max scale itself.
        signed: whether the other candidates choose the scale's sign so that a block's value of
            largest magnitude gets the format's extra negative level.
        margin: a candidate wins only if its error is below this fraction of the min/max error,
            so that the rounding of a float32 sum cannot decide.
        largest_bound: ranges are clamped to this magnitude, so that no factor overflows them.
        unit_bounds: errors are divided by the block's amax, clamped to these bounds, so that
            their squares stay finite.
    """

    rounds: tuple[Round, ...]
    signed: bool
    margin: float = 1 - 2.0**-14
    largest_bound: float = FLOAT32_MAX / 8
    unit_bounds: tuple[float, float] = (2.0**-100, 2.0**100)


@lru_cache(maxsize=256)
def plan_search(
    scheme: Scheme, block_size: int, negative_scales: bool, thorough: bool = False
) -> SearchPlan:
    """Plan the search for a scheme. ``thorough`` adds rounds, for when scoring is cheap."""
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
    """Return the logarithms of the smallest and the largest factor worth trying."""
    levels = 2.0 ** (element.bits - 1)
    # Scaling the range by f gives a clipping error of (1 - f)^2 on one outlier and a rounding
    # error of f^2 * noise on the other values. Their sum is least at f = 1 / (1 + noise).
    # Doubling the noise leaves room for blocks that do not fit this model.
    noise = block_size / (12 * levels**2)
    lowest = -min(math.log1p(2 * noise) + 1 / levels, math.log(2 * block_size) / 2)
    if not isinstance(element, Int):  # With non-uniform levels, a wider range can fit better.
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
    """Return rounds that vary each end of the range alone and both together, in finer steps.

    A zero point moves in whole steps, so the error has local minima that a coarse grid misses.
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
    """Return each block's 1 / amax, which multiplies its errors before they are squared."""
    xp = namespace(extent.low)
    amax = xp.maximum(-flatten(extent.low), flatten(extent.high))
    return xp.ones_like(amax) / clamp(amax, *plan.unit_bounds)


def squared_errors(
    rows: SupportsArrayAPI,
    element: Format,
    candidates: Params,
    weights: Array,
    importance: SupportsArrayAPI | None,
) -> Array:
    """Return the weighted squared error of each candidate on each row's finite values."""
    xp = namespace(rows)
    absent = ~xp.isfinite(rows)
    rows = replace(rows, absent, 0)
    errors = []
    for params in each_candidate(candidates):
        difference = (rows - codes.round_trip(rows, element, params)) * weights[:, None]
        # A format without a zero can miss a tiny block by far more than the block's own size.
        difference = clamp(difference, -(2.0**50), 2.0**50)
        squares = difference * difference
        squares = squares if importance is None else squares * importance
        errors.append(xp.sum(replace(squares, absent, 0), axis=1))
    return xp.stack(errors)


def each_candidate(candidates: Params) -> Iterator[Params]:
    """Split params of shape (candidates, blocks) into params of shape (blocks, 1)."""
    for index in range(candidates.scale.shape[0]):
        yield candidates.map(itemgetter((index, slice(None), None)))


def search(
    extent: Range,
    scheme: Scheme,
    plan: SearchPlan,
    score: Callable[[Params], Array],
    outer: Params | None = None,
) -> Params:
    """Return each block's lowest-scoring candidate, or its min/max params if none is better.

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
            first = xp.arange(len(factors), device=device_of(low))[:, None] == 0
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


def _take(per_candidate: SupportsArrayAPI, winner: SupportsArrayAPI) -> Array:
    return lookup(flatten(per_candidate), winner)


def _choose(where: SupportsArrayAPI, chosen: Params, other: Params) -> Params:
    xp = namespace(where)
    pairs = zip(
        (chosen.scale, chosen.zero_point, chosen.offset),
        (other.scale, other.zero_point, other.offset),
        strict=True,
    )
    return Params(*(None if a is None else xp.where(where, a, b) for a, b in pairs))
