"""GGUF's reference encoding of the _0 and _1 types.

The scale spans the block's range, and codes are computed before the scale is rounded to fp16.
"""

from anyquant.common.arrays import pick
from anyquant.extend import Array, clamp, divide, namespace, pack_codes, replace
from anyquant_plugins.ggml.assembly import check_half, pack_halves
from anyquant_plugins.ggml.fit import as_rows, reciprocal
from anyquant_plugins.ggml.schemes import Grid

# Adding this and truncating rounds ties away from zero; adding 0.5 would also lift 0.49999997.
ALMOST_HALF = 0.5 - 2.0**-25


def span(x: Array, grid: Grid) -> tuple[Array, ...]:
    """Encode whole, finite blocks. Return the packed codes, scales and any offsets."""
    xp, rows = namespace(x), as_rows(x, grid.size)
    parts = block_scales(rows, grid)
    for part, values in zip(("scale", "minimum"), parts, strict=False):
        check_half(values, part)
    levels = (rows - parts[1] if grid.has_offset else rows) * reciprocal(parts[0])
    if grid.bits == 8:
        nudge = replace(xp.full_like(levels, ALMOST_HALF), levels < 0, -ALMOST_HALF)
        codes = xp.trunc(levels + nudge)
    else:
        codes = xp.trunc(levels + (0.5 - grid.lowest)) + grid.lowest
    codes = xp.astype(clamp(codes, high=grid.highest), xp.int32)
    return pack_codes(codes, grid.element), *map(pack_halves, parts)


def block_scales(x: Array, grid: Grid) -> tuple[Array, ...]:
    """Return each block's scale and any offset as columns, not yet rounded to fp16."""
    xp, rows = namespace(x), as_rows(x, grid.size)
    if grid.has_offset:
        low, high = xp.min(rows, axis=1, keepdims=True), xp.max(rows, axis=1, keepdims=True)
        # Libraries disagree on min(0.0, -0.0), and the sign ends up in the stored bytes.
        negative = xp.any(xp.signbit(rows), axis=1, keepdims=True)
        low = xp.where(negative, -xp.abs(low), low)
        return divide(xp.abs(high - low), grid.highest), low
    if grid.bits == 8:
        return (divide(xp.max(xp.abs(rows), axis=1, keepdims=True), grid.highest),)
    return (divide(pick(rows, xp.argmax(xp.abs(rows), axis=1, keepdims=True)), grid.lowest),)
