"""The values that each weight may take under fixed params, column by column."""

import anyquant as aq
from anyquant.extend import Array, floats, levels_of, namespace, replace, tiling_of


class Grid:
    """Arrays are transposed, so that a column of the weights is a row here: (inputs, outputs)."""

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
        self._whole = isinstance(q.scheme.element, aq.Int)
        self._levels = floats(levels_of(q.scheme.element), self.scale)
        self._middles = (self._levels[1:] + self._levels[:-1]) / 2
        self._ends = self._levels[0], self._levels[-1]

    def nearest(self, values: Array, column: int) -> tuple[Array, Array]:
        """The levels nearest to a column's wanted values, and what they decode to."""
        xp, level = self._xp, values * self._inverse[column, :] + self._shift[column, :]
        if self._whole:
            level = xp.round(xp.minimum(xp.maximum(level, self._ends[0]), self._ends[1]))
        else:
            level = xp.take(self._levels, xp.searchsorted(self._middles, level))
        return level, level * self.scale[column, :] + self._base[column, :]

    def decoded(self, levels: Array) -> Array:
        return levels * self.scale + self._base

    def tensor(self, levels: Array, params: aq.Params | None = None) -> aq.QuantizedTensor:
        codes = aq.encode(transposed(levels), self._q.scheme.element)
        return aq.QuantizedTensor.from_codes(codes, self._q.scheme, params or self.params)


def transposed(matrix: Array) -> Array:
    """With its rows contiguous, where that means anything."""
    xp = namespace(matrix)
    return xp.reshape(xp.reshape(matrix.T, (-1,)), matrix.shape[::-1])
