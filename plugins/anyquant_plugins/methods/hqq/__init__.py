"""Half-quadratic quantization (Badri and Shaji, 2023), whose loss tolerates a few large errors.

It lowers the sum of ``|error| ** p`` by alternating two steps: split off the outlying part of each
error, then refit the params to the rest by least squares. The paper refits only a real-valued zero
point. An integer zero point barely moves, so this refits the scale instead, along with any offset,
which also suits symmetric schemes. Scales as coarse as MX's and NVFP4's round back unchanged.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyquant as aq
from anyquant.common.arrays import widen
from anyquant.common.options import check_count, check_number
from anyquant.common.waits import is_unreadable
from anyquant.definition.given_params import settle_params
from anyquant.extend import (
    Array,
    Blocks,
    Register,
    Rounding,
    Tiling,
    accelerated,
    clamp,
    namespace,
    replace,
)
from anyquant_backends.lazy_kernels import LazyKernels

_FIRST_PENALTY, _GROWTH = 10.0, 1.01
SETTLED = 2.0**-12  # A block is done once its params move by less than this share of its scale.
_MOST_ITERATIONS = 5000  # The penalty must stay within float32.


def hqq(blocks: Blocks, *, p: float = 0.7, iterations: int = 20) -> aq.Params:
    """Return each block's best params over the iterations. Their loss never exceeds minmax's."""
    p = check_number("p", p, lambda power: 0 < power <= 1, "in (0, 1]")
    check_count("iterations", iterations, most=_MOST_ITERATIONS)
    scheme, penalties = blocks.scheme, tuple(_FIRST_PENALTY * _GROWTH**n for n in range(iterations))
    fixed: dict[str, Any] = {"scale_params": blocks.scale_params} if blocks.scale_params else {}
    first = aq.quantize(blocks.values, scheme, nonfinite="saturate", **fixed).params
    assert first is not None
    # A last turn only measures the loss of the params that the one before it found.
    turns = p, (*penalties, penalties[-1])
    best: aq.Params | None = accelerated("hqq.refined", blocks.rows, scheme, first, *turns)
    return best or _refined(blocks, first, *turns)


def _refined(blocks: Blocks, first: aq.Params, p: float, penalties: Sequence[float]) -> aq.Params:
    xp, scheme = namespace(blocks.values), blocks.scheme
    # Values are divided by the first scale, so that the penalty means the same for any tensor.
    unit, tiling = xp.abs(first.scale), Tiling.of(scheme, blocks.values.shape)
    values, best, best_loss, tried = widen(blocks.values), first, None, first
    is_moving = unit > 0
    for penalty in penalties:
        decoded = blocks.kernels.round_trip(values, scheme, tried, Rounding())[0]
        offset = xp.zeros_like(unit) if tried.offset is None else tried.offset
        means = _means(blocks.rows, tiling.rows(decoded), unit, offset, p, penalty)
        loss, kept, levels, overlap, energy = (xp.reshape(own, blocks.scale_shape) for own in means)
        if best_loss is not None:
            best = _choose(loss < best_loss, tried, best)
        best_loss = loss if best_loss is None else xp.minimum(loss, best_loss)
        if scheme.has_offset:  # A shift takes the place of the levels' mean.
            overlap, energy = overlap - kept * levels, energy - levels * levels
        stretch = clamp(overlap / clamp(energy, low=2.0**-40), -0.5, 0.5)
        offset = None if tried.offset is None else offset + (kept - stretch * levels) * unit
        moved = dataclasses.replace(tried, scale=tried.scale + tried.scale * stretch, offset=offset)
        moved = settle_params(moved, scheme, tiling.shape, values)
        move = sum(xp.abs(new - getattr(tried, name)) for name, new in moved._arrays().items())
        is_moving = is_moving & (move > unit * SETTLED)
        if not is_unreadable(is_moving) and not xp.any(is_moving):
            break
        tried = _choose(is_moving, moved, tried)
    return best


def _means(
    rows: Array, decoded: Array, unit: Array, offset: Array, p: float, penalty: float
) -> list[Array]:
    """Return each block's mean loss, kept error and level, and the levels' products with those."""
    xp = namespace(rows)
    absent, unit = xp.isnan(rows), xp.reshape(unit, (-1, 1))
    count = clamp(xp.sum(xp.astype(~absent, xp.float32), axis=1), low=1)
    error, levels = (rows - decoded) / unit, (decoded - xp.reshape(offset, (-1, 1))) / unit
    size = clamp(xp.abs(error), low=2.0**-40)
    powered = size**p
    # This is each error minus its outlying part, which the shrinkage operator removes.
    kept = xp.sign(error) * xp.minimum(size, powered / size / penalty)
    terms = powered, kept, levels, kept * levels, levels * levels
    return [xp.sum(replace(own, absent, 0), axis=1) / count for own in terms]


def _choose(where: Array, chosen: aq.Params, other: aq.Params) -> aq.Params:
    xp = namespace(where)
    offset = None if other.offset is None else xp.where(where, chosen.offset, other.offset)
    return dataclasses.replace(
        other, scale=xp.where(where, chosen.scale, other.scale), offset=offset
    )


@aq.hookimpl
def anyquant_methods(register: Register) -> None:
    register("hqq", lambda: hqq)


@aq.hookimpl
def anyquant_kernels(register: Register) -> None:
    register("hqq", partial(LazyKernels, f"{__name__}.cpu", "hqq."), library="numpy")
