"""Half-quadratic quantization (Badri and Shaji, 2023), whose loss tolerates a few large errors.

It lowers the sum of ``|error| ** p`` by alternating two steps: split off the outlying part of each
error, then refit the params to the rest by least squares. The paper refits only a real-valued zero
point. An integer zero point barely moves, so this refits the scale instead, along with any offset,
which also suits symmetric schemes. Scales as coarse as MX's and NVFP4's round back unchanged.
"""

import dataclasses
from typing import Any

import anyquant as aq
from anyquant.extend import (
    Array,
    Blocks,
    Register,
    clamp,
    namespace,
    replace,
)

_FIRST_PENALTY, _GROWTH = 10.0, 1.01


def hqq(blocks: Blocks, *, p: float = 0.7, iterations: int = 20) -> aq.Params:
    """Return each block's best params over the iterations. Their loss never exceeds minmax's."""
    if not (isinstance(p, int | float) and 0 < p <= 1):
        raise aq.OptionError(f"p must be in (0, 1], not {p!r}")
    if not (isinstance(iterations, int) and iterations > 0):
        raise aq.OptionError(f"iterations must be a positive integer, not {iterations!r}")
    xp, scheme = namespace(blocks.values), blocks.scheme
    fixed: dict[str, Any] = {"scale_params": blocks.scale_params} if blocks.scale_params else {}
    start = aq.quantize(blocks.values, scheme, nonfinite="saturate", **fixed).params
    first = aq.quantize(blocks.values, scheme, params=start, nonfinite="saturate").params
    assert first is not None
    absent = xp.isnan(blocks.rows)
    count = clamp(xp.sum(xp.astype(~absent, xp.float32), axis=1, keepdims=True), low=1)

    def column(part: Array) -> Array:
        return xp.reshape(part, (blocks.count, 1))

    def mean(terms: Array) -> Array:
        return xp.sum(replace(terms, absent, 0), axis=1, keepdims=True) / count

    # Values are divided by the first scale, so that the penalty means the same for any tensor.
    unit = xp.abs(column(first.scale))
    values = replace(blocks.rows, absent, 0) / unit
    best, best_loss, tried = first, None, first
    for turn in range(iterations + 1):
        q = aq.quantize(blocks.values, scheme, params=tried, nonfinite="saturate")
        assert q.params is not None
        tried, decoded = q.params, Blocks(q.dequantize("float32"), scheme, "saturate").rows
        decoded = replace(decoded, absent, 0) / unit
        error = values - decoded
        size = clamp(xp.abs(error), low=2.0**-40)
        powered = size**p
        loss = xp.reshape(mean(powered), blocks.scale_shape)
        if best_loss is not None:
            best = _choose(loss < best_loss, tried, best)
        best_loss = loss if best_loss is None else xp.minimum(loss, best_loss)

        # This is each error minus its outlying part, which the shrinkage operator removes.
        kept = xp.sign(error) * xp.minimum(size, powered / size / (_FIRST_PENALTY * _GROWTH**turn))
        levels = decoded - (0 if tried.offset is None else column(tried.offset) / unit)
        centred = levels - mean(levels) if scheme.has_offset else levels
        stretch = clamp(
            mean(kept * centred) / clamp(mean(centred * centred), low=2.0**-40), -0.5, 0.5
        )
        shift = xp.reshape(mean(kept - stretch * levels) * unit, blocks.scale_shape)
        scale = tried.scale + tried.scale * xp.reshape(stretch, blocks.scale_shape)
        offset = None if tried.offset is None else tried.offset + shift
        tried = dataclasses.replace(tried, scale=scale, offset=offset)
    return best


def _choose(where: Array, chosen: aq.Params, other: aq.Params) -> aq.Params:
    xp = namespace(where)
    offset = None if other.offset is None else xp.where(where, chosen.offset, other.offset)
    return dataclasses.replace(
        other, scale=xp.where(where, chosen.scale, other.scale), offset=offset
    )


@aq.hookimpl
def anyquant_methods(register: Register) -> None:
    register("hqq", lambda: hqq)
