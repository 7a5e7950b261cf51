"""Pads short blocks and replaces NaN and infinity, since encoders need whole, finite blocks."""

import math
from dataclasses import replace as changed

from anyquant import QuantizedTensor
from anyquant.common.arrays import is_lazy, widen
from anyquant.extend import (
    Array,
    Blocks,
    Shape,
    accelerated,
    device_of,
    namespace,
    pack_codes,
    replace,
)
from anyquant.methods.mse import column_weights
from anyquant_plugins.ggml.fit import as_rows, nearest_codes, outlier_weights, run
from anyquant_plugins.ggml.schemes import grid_of, record_size
from anyquant_plugins.ggml.shapes import reshaped


class Padded:
    """A tensor padded to whole records, with placeholders for padding and non-finite values.

    Attributes:
        values: the blocks, in C order. A placeholder does not change its block's min/max scale.
        weights: float32 error weights that repeat along ``values``, with 0 for placeholders. None
            means that all are 1.
    """

    def __init__(self, blocks: Blocks, importance: Array | None = None) -> None:
        x = blocks.values
        xp = namespace(x)
        self.scheme, self.grid = blocks.scheme, grid_of(blocks.scheme)
        self._original = tuple(x.shape)
        *leading, columns = self._original or (1,)
        self._missing = -columns % record_size(self.scheme)
        self.shape = (*leading, columns + self._missing)
        self.values = x
        self.weights = None if importance is None else column_weights(importance, x)

        finite = accelerated("ggml.all_finite", x)
        if finite is None:
            finite = not is_lazy(x) and bool(xp.all(xp.isfinite(widen(x))))
        blocks.check(finite)
        self._unbounded: Array | None = None
        if finite and not self._missing:
            return

        rows = self._padded_rows(widen(x))
        absent, weights = ~xp.isfinite(rows), xp.ones_like(rows)
        if self.weights is not None:
            weights = self._padded_rows(xp.broadcast_to(self.weights, self._original))
        self.weights = reshaped(replace(weights, absent, 0), (-1,))
        self.values = replace(rows, absent, 0)
        if self.grid.has_offset:
            high = xp.max(replace(rows, absent, -math.inf), axis=1, keepdims=True)
            self.values = xp.where(absent, replace(high, xp.isinf(high), 0), rows)
        if not finite:
            self._unbounded = rows

    def favour_outliers(self) -> None:
        """Weight the errors of large values more, as a model depends most on those weights."""
        self.weights = run(outlier_weights, self.values, self.weights, self.shape[-1])

    def _padded_rows(self, x: Array) -> Array:
        xp = namespace(x)
        x = reshaped(x, (math.prod(self.shape[:-1]), self.shape[-1] - self._missing))
        if self._missing:
            shape = (x.shape[0], self._missing)
            filling = xp.full(shape, math.nan, dtype=x.dtype, device=device_of(x))
            x = xp.concat([x, filling], axis=1)
        return reshaped(x, (-1, self.grid.size))

    def restore(self, q: QuantizedTensor) -> QuantizedTensor:
        """Turn the quantized ``values`` into the original tensor: saturate, and drop padding."""
        if (rows := self._unbounded) is not None:
            xp = namespace(rows)
            bounded = as_rows(replace(rows, xp.isnan(rows), 0), self.grid.size)
            saturated = nearest_codes(bounded, self.grid, q.scale, q.offset)
            codes = xp.astype(reshaped(q.codes, rows.shape), xp.int32)
            codes = xp.where(xp.isfinite(rows), codes, saturated)
            q = changed(q, data=pack_codes(codes, self.scheme.element))
        return _trimmed(q, self._original)


def _trimmed(q: QuantizedTensor, shape: Shape) -> QuantizedTensor:
    if q.shape == shape:
        return q
    codes = q.codes[..., : shape[-1] if shape else 1]
    parts = {name: _trimmed(part, q.scheme.scale_shape(shape)) for name, part in q.parts.items()}
    return changed(q, shape=shape, data=pack_codes(codes, q.scheme.element), parts=parts)
