"""The quantization grid of each weight under fixed params, and sequential rounding onto it."""

import anyquant as aq
from anyquant.common.arrays import Array, floats, namespace, replace
from anyquant.definition.tiling import tiling_of
from anyquant.ops.levels import levels_of

SWEEP = 128  # This many columns are rounded before one matrix product passes their errors on.
_AT_ONCE = 16


class WeightGrid:
    """Each weight's scale, zero point and offset, from the params of ``q``.

    All arrays are transposed to (inputs, outputs), so a column of the weight is a row here.
    """

    def __init__(self, q: aq.QuantizedTensor) -> None:
        params, tiling = q.params, tiling_of(q.scheme, q.shape)
        assert params is not None
        self._xp = xp = namespace(params.scale)
        self._q, self.params = q, params

        def per_weight(part: Array) -> Array:
            spread = xp.reshape(xp.broadcast_to(tiling.spread(part), tiling.view), q.shape)
            return transposed(spread)

        spread = params.map(per_weight)
        self.scale = spread.scale
        self.origin = xp.zeros_like(self.scale) if spread.offset is None else spread.offset
        self.zero = xp.zeros_like(self.scale) if spread.zero_point is None else spread.zero_point
        self._inverse = 1 / replace(self.scale, self.scale == 0, float("inf"))
        self._shift = self.zero - self.origin * self._inverse
        self._base = self.origin - self.zero * self.scale
        self._is_integer = isinstance(q.scheme.element, aq.Int)
        self._levels = floats(levels_of(q.scheme.element), self.scale)
        self._middles = (self._levels[1:] + self._levels[:-1]) / 2
        self._ends = float(self._levels[0]), float(self._levels[-1])

    def sweep(
        self, columns: Array, wanted: Array, anchors: Array, coupling: Array
    ) -> tuple[Array, Array]:
        """Round ``columns`` in sequence. Return their levels, and their errors from ``anchors``.

        A column's target is ``wanted`` plus the earlier columns' errors, weighted by its row of
        ``coupling``.
        """
        xp, count = self._xp, wanted.shape[0]
        levels, errors = xp.empty_like(wanted), xp.zeros_like(wanted)
        for start in range(0, count, _AT_ONCE):
            part = slice(start, min(start + _AT_ONCE, count))
            owed = coupling[part, :start] @ errors[:start, :]
            levels[part, :], errors[part, :] = self._settle(
                columns[part], wanted[part, :] + owed, anchors[part, :], coupling[part, part]
            )
        return levels, errors

    def _settle(
        self, columns: Array, wanted: Array, anchors: Array, coupling: Array
    ) -> tuple[Array, Array]:
        """Compute what ``sweep`` returns by re-rounding all the columns until no level changes.

        Each round fixes at least one more column, and a few rounds usually fix all. That takes far
        fewer array operations than going column by column.
        """
        xp = self._xp
        inverse, shift, scale, base = (
            xp.take(part, columns, axis=0)
            for part in (self._inverse, self._shift, self.scale, self._base)
        )
        aim, anchors, earlier = wanted * inverse + shift, anchors - base, xp.tril(coupling, k=-1)
        levels = self._nearest(aim)
        for _ in range(wanted.shape[0] - 1):
            errors, before = anchors - levels * scale, levels
            levels = self._nearest(aim + (earlier @ errors) * inverse)
            if xp.max(xp.abs(levels - before)) == 0:
                return levels, errors
        return levels, anchors - levels * scale

    def _nearest(self, level: Array) -> Array:
        xp = self._xp
        if self._is_integer:
            return xp.round(xp.clip(level, *self._ends))
        places = xp.searchsorted(self._middles, xp.reshape(level, (-1,)))
        return xp.reshape(xp.take(self._levels, places), level.shape)

    def decoded(self, levels: Array) -> Array:
        return levels * self.scale + self._base

    def tensor(self, levels: Array, params: aq.Params | None = None) -> aq.QuantizedTensor:
        codes = aq.encode(transposed(levels), self._q.scheme.element)
        return aq.QuantizedTensor.from_codes(codes, self._q.scheme, params or self.params)


def transposed(matrix: Array) -> Array:
    """Return the transpose, with contiguous rows in libraries that have a memory layout."""
    xp = namespace(matrix)
    return xp.reshape(xp.reshape(matrix.T, (-1,)), matrix.shape[::-1])
