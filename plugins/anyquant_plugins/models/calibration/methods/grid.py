"""The quantization grid of each weight under fixed params, and sequential rounding onto it."""

import anyquant as aq
from anyquant.common.arrays import Array, Shape, device_of, floats, is_on_device, namespace, replace
from anyquant.ops.levels import levels_of

SWEEP = 128  # This many columns are rounded before one matrix product passes their errors on.
# This many are rounded together. That repeats some work, and saves a GPU many launches.
_AT_ONCE, _AT_ONCE_ON_DEVICE = 16, 128


class WeightGrid:
    """The scale, zero point and offset of each weight in a matrix of ``shape``.

    All arrays are transposed to (inputs, outputs), so a column of the weight is a row here.
    """

    def __init__(self, scheme: aq.Scheme, shape: Shape, params: aq.Params | None) -> None:
        assert params is not None
        self._xp = xp = namespace(params.scale)
        self.scheme, self.shape, self.params = scheme, shape, params
        # Only one row is kept for each group of columns.
        rows, self._groups = (
            xp.arange(length, device=device_of(params.scale)) // (extent or length)
            for length, extent in zip(shape, scheme.block_shape(shape), strict=True)
        )
        bands = -(-shape[0] // (scheme.block_shape(shape)[0] or shape[0]))
        own = params.map(
            lambda part: transposed(xp.take(xp.reshape(part, (bands, -1)), rows, axis=0))
        )
        origin, self._zero = (
            xp.zeros_like(own.scale) if part is None else part
            for part in (own.offset, own.zero_point)
        )
        self._scale, self._base = own.scale, origin - self._zero * own.scale
        self._inverse = 1 / replace(own.scale, own.scale == 0, float("inf"))
        self._shift = self._zero - origin * self._inverse
        self._levels = floats(levels := levels_of(scheme.element), own.scale)
        self._middles = (self._levels[1:] + self._levels[:-1]) / 2
        self._ends = float(levels[0]), float(levels[-1])
        self._at_once = _AT_ONCE_ON_DEVICE if is_on_device(own.scale) else _AT_ONCE

    def sweep(
        self, columns: Array, wanted: Array, anchors: Array, coupling: Array
    ) -> tuple[Array, Array]:
        """Round ``columns`` in sequence. Return their levels, and their errors from ``anchors``.

        A column's target is ``wanted`` plus the earlier columns' errors, weighted by its row of
        ``coupling``.
        """
        xp, count = self._xp, wanted.shape[0]
        if count <= self._at_once:
            return self._settle(columns, wanted, anchors, coupling)
        levels, errors = xp.empty_like(wanted), xp.empty_like(wanted)
        for part in slices(count, SWEEP if count > SWEEP else self._at_once):
            owed = coupling[part, : part.start] @ errors[: part.start, :]
            levels[part, :], errors[part, :] = self.sweep(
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
        inverse, shift, scale, base = self._at(
            xp.take(self._groups, columns), self._inverse, self._shift, self._scale, self._base
        )
        aim, anchors, earlier = wanted * inverse + shift, anchors - base, xp.tril(coupling, k=-1)
        levels = self._nearest(aim)
        for _ in range(wanted.shape[0] - 1):
            errors, before = anchors - levels * scale, levels
            levels = self._nearest(aim + (earlier @ errors) * inverse)
            if xp.max(xp.abs(levels - before)) == 0:
                return levels, errors
        return levels, anchors - levels * scale

    def _at(self, groups: Array, *parts: Array) -> list[Array]:
        return [self._xp.take(part, groups, axis=0) for part in parts]

    def _nearest(self, level: Array) -> Array:
        xp = self._xp
        if isinstance(self.scheme.element, aq.Int):
            return xp.round(xp.clip(level, *self._ends))
        places = xp.searchsorted(self._middles, xp.reshape(level, (-1,)))
        return xp.reshape(xp.take(self._levels, places), level.shape)

    def steps(self, levels: Array, part: slice) -> Array:
        """Return the part of some columns' values that their scales multiply."""
        zero, scale = self._at(self._groups[part], self._zero, self._scale)
        return (levels[part, :] - zero) * scale

    def tensor(self, levels: Array) -> aq.QuantizedTensor:
        codes = aq.encode(transposed(levels), self.scheme.element)
        return aq.QuantizedTensor.from_codes(codes, self.scheme, self.params)


def slices(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def transposed(matrix: Array) -> Array:
    """Return the transpose, with contiguous rows in libraries that have a memory layout."""
    xp = namespace(matrix)
    return xp.reshape(xp.reshape(matrix.T, (-1,)), matrix.shape[::-1])
