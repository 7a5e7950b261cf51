"""Runs a scale search, and rounds the fitted scales and offsets to what GGUF can store."""

from typing import NamedTuple

from anyquant import QuantizedTensor, Scheme
from anyquant.extend import Array, Rounding, clamp, divide, namespace, pack_codes
from anyquant.formats.floating import FP16
from anyquant_plugins.ggml import fit
from anyquant_plugins.ggml.assembly import assembled, check_half, pack_halves, to_half
from anyquant_plugins.ggml.fit import Multiples, Pairs, run
from anyquant_plugins.ggml.padding import Padded
from anyquant_plugins.ggml.plans import ScaleSearch
from anyquant_plugins.ggml.schemes import group_size
from anyquant_plugins.ggml.shapes import reshaped

# A new choice must beat the best so far by more than the rounding error of a float32 sum.
_MARGIN = 1 - 2.0**-14


class Choice(NamedTuple):
    """Scales and offsets as multiples of an fp16 unit, with a row per super-block.

    In types without nested scales, every count is 1.
    """

    scale_counts: Array
    scale_unit: Array
    offset_counts: Array
    offset_unit: Array
    errors: Array


def search(padded: Padded, plan: ScaleSearch, best: Choice | None = None) -> Choice:
    """Return the plan's best choice for each group, keeping ``best`` unless it is beaten."""
    scale, offset = run(fit.fit, padded.values, padded.weights, padded.grid, plan.trials)
    for spare in plan.spares:
        choice = store(padded, scale, offset, plan.moves, spare, plan.trials.signed, best is None)
        best = choice if best is None else _better(best, choice)
    assert best is not None
    return best


def store(
    padded: Padded,
    scale: Array,
    offset: Array,
    moves: Pairs = ((0, 0),),
    spare: int = 0,
    signed: bool = True,
    must_fit: bool = True,
) -> Choice:
    """Return the best storable params near ``scale`` and ``offset``.

    A value beyond fp16 raises if ``must_fit``, and otherwise saturates.
    """
    xp, storage = namespace(scale), padded.scheme.scale_dtype
    shape = (-1, group_size(padded.scheme))
    scale, offset = reshaped(scale, shape), reshaped(offset, shape)
    ideals, bounds = (scale, offset), (1.0, 1.0)
    if isinstance(storage, Scheme):
        bounds = (storage.element.min if signed else 0, storage.element.max)
        ideals = _scale_unit(scale, bounds, spare), _offset_unit(offset, padded, bounds[1] - spare)
    if must_fit:
        check_half(ideals[0], "scale")
        check_half(ideals[1], "minimum")

    units, multiples = [], []
    for values, ideal in zip((scale, offset), ideals, strict=True):
        if padded.grid.nested:  # The unit is rounded away from zero, so that no count overflows.
            codes = FP16.encode(clamp(xp.abs(ideal), low=FP16.smallest), Rounding("up"))
            unit = xp.copysign(FP16.decode(codes), ideal)
            counts = xp.round(divide(values, unit))
        else:
            unit, counts = to_half(ideal), xp.ones_like(ideal)
        units.append(unit)
        repeated = xp.broadcast_to(unit, counts.shape)
        multiples.append(Multiples(reshaped(counts, (-1,)), reshaped(repeated, (-1,)), *bounds))
    chosen = run(fit.choose, padded.values, padded.weights, padded.grid, *multiples, moves)
    scale_counts, offset_counts, errors = (reshaped(part, shape) for part in chosen)
    return Choice(scale_counts, units[0], offset_counts, units[1], errors)


def reweighed(padded: Padded, choice: Choice) -> Choice:
    """Return the same choice, with its errors recomputed under the weights of ``padded``."""
    xp = namespace(choice.errors)
    scale, offset = (Multiples(xp.ones_like(part), part, 1, 1) for part in _decoded(choice))
    arguments = (padded.weights, padded.grid, scale, offset, ((0, 0),))
    errors = run(fit.choose, padded.values, *arguments)[2]
    return choice._replace(errors=reshaped(errors, choice.errors.shape))


def encoded(padded: Padded, choice: Choice) -> QuantizedTensor:
    xp, scheme = namespace(choice.errors), padded.scheme
    data = run(fit.encode, padded.values, padded.grid, *_decoded(choice))
    parts = []
    for storage, (counts, unit) in zip(scheme.parts.values(), _pairs(choice), strict=False):
        assert storage is not None
        codes = [pack_codes(xp.astype(counts, xp.int32), storage.element)] if storage.scaled else []
        parts.append((*codes, pack_halves(unit)))
    return padded.restore(assembled(scheme, padded.shape, data, *parts))


def _scale_unit(scale: Array, bounds: tuple[float, float], spare: int) -> Array:
    xp, (least, most) = namespace(scale), bounds
    high = xp.max(scale, axis=1, keepdims=True)
    if least == 0:
        return divide(high, most - spare)
    low = xp.min(scale, axis=1, keepdims=True)
    return divide(xp.where(high > -low, high, low), least + spare)


def _offset_unit(offset: Array, padded: Padded, most: float) -> Array:
    xp = namespace(offset)
    if not padded.grid.has_offset:
        return offset[:, :1]
    return divide(-xp.abs(xp.min(offset, axis=1, keepdims=True)), most)


def _pairs(choice: Choice) -> tuple[tuple[Array, Array], ...]:
    return (choice.scale_counts, choice.scale_unit), (choice.offset_counts, choice.offset_unit)


def _decoded(choice: Choice) -> list[Array]:
    return [reshaped(counts * unit, (-1,)) for counts, unit in _pairs(choice)]


def _better(best: Choice, choice: Choice) -> Choice:
    xp = namespace(choice.errors)
    old, new = (xp.sum(one.errors, axis=1, keepdims=True) for one in (best, choice))
    wins = new < old * _MARGIN
    return Choice(*(xp.where(wins, a, b) for a, b in zip(choice, best, strict=True)))
