"""Checks one quantized layer against the source's weight, a piece at a time.

Most methods round each weight to the nearest level of its block, which can be checked exactly.
Calibrated methods move weights further, by an amount that no scheme bounds. But they keep the
direction and the gain of the layer, its blocks and most of its channels, and damage does not.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.common.arrays import Array, clamp, namespace, replace, widen
from anyquant.definition.tiling import tiling_of
from anyquant.evaluation.outputs import pairs_of
from anyquant.evaluation.verification.products import Products
from anyquant.models.layers import Role
from anyquant.ops.quantization import quantize
from anyquant.tensor import QuantizedTensor

_WRONG_GAIN = math.sqrt(2)  # This lies halfway between a right scale and a doubled one.
_NEAREST = 1.02  # Ties and rounded scales leave a block within this factor of the least error.
_SCALE_ROUNDING = 2.0**-10  # An encoder may choose codes before it rounds the scale to 16 bits.
_MOST = 0.9
_FALSE_ALARMS = 1e-6  # Normal noise makes any block of a piece look wrong less often than this.
_UNRELATED = 0.5  # This share of the cosine that the scheme gives is far above that of chance.
_OFF_GAIN = 0.15
_OFF_SHARE, _WRONG_SHARE = 0.25, 0.05  # These shares of the input channels may have such gains.
_RESCALED = "has rescaled input channels, and no other tensor makes up for them"


@dataclass
class StoredLayer:
    """A quantized tensor, and the factors by which equalization multiplied the source's weight."""

    source: Checkpoint
    output: Checkpoint
    name: str
    input_factors: Array | None = None
    output_factors: Array | None = None

    @property
    def is_rescaled(self) -> bool:
        factors = (self.input_factors, self.output_factors)
        return any(each is not None and namespace(each).any(each != 1) for each in factors)

    @property
    def _is_transposed(self) -> bool:
        return self.source.roles.get(self.name) is Role.CONV1D

    def pieces(self, kept: Array | None = None) -> Iterator[tuple[Array, Array, QuantizedTensor]]:
        """Yield each piece's expected values, its decoded values and its stored form.

        Input channels for which ``kept`` is 0 become zeros.
        """
        start = 0
        for original, stored in pairs_of(self.source, self.output, self.name):
            assert isinstance(stored, QuantizedTensor)
            w = self._times(widen(original), start, self.output_factors, self.input_factors)
            q = stored.dequantize("float32")
            yield self._times(w, start, None, kept), self._times(q, start, None, kept), stored
            start += math.prod(w.shape[:-1])

    def _times(self, x: Array, start: int, outputs: Array | None, inputs: Array | None) -> Array:
        of_rows, of_columns = (inputs, outputs) if self._is_transposed else (outputs, inputs)
        x = x if of_columns is None else x * of_columns
        return x if of_rows is None else x * of_rows[start : start + x.shape[0], None]

    def channels(self) -> tuple[Products, Products]:
        """Return the sums of each input channel and of each output channel."""
        columns, rows = [], []
        for w, q, _ in self.pieces():
            xp = namespace(w)
            w, q = (xp.reshape(each, (-1, *each.shape[-1:])) for each in (w, q))
            columns.append(Products.of(w, q, axis=0))
            rows.append(Products.of(w, q, axis=-1))
        both = reduce(Products.plus, columns), Products(*map(xp.concat, zip(*rows, strict=True)))
        return both[::-1] if self._is_transposed else both


def check_rounding(layer: StoredLayer) -> tuple[bool, str | None]:
    """Return whether the weights were rounded to the nearest levels, and any problem.

    If they were not, the problem stands only for a layer that equalization did not rescale.
    """
    blocks = nearest = wrong = 0
    totals = []
    for w, q, stored in layer.pieces():
        xp = namespace(w)
        if not xp.all(xp.isfinite(q)):
            return True, "decodes to NaN or infinity"
        best = quantize(w, stored.scheme, params=stored.params).dequantize("float32")
        w, q, best = (_blocks(each, stored) for each in (w, q, best))
        sums = Products.of(w, q, axis=1)
        error, least = (xp.sum((each - w) ** 2, axis=1) for each in (q, best))
        least = least + sums.original * _SCALE_ROUNDING**2
        blocks += int(xp.count_nonzero(sums.original > 0))
        nearest += int(xp.count_nonzero((sums.original > 0) & (error <= _NEAREST * least)))
        wrong += int(xp.count_nonzero(error > 2 * least))
        totals.append(sums.total())
    if wrong and 2 * nearest >= blocks:
        return False, f"has codes that do not fit their scale in {wrong} of its {blocks} blocks"
    if nearest < _MOST * blocks:
        return False, None
    total = reduce(Products.plus, totals)
    # Clipping outliers lowers the gain. Codes for a smaller scale would not have been the nearest.
    is_too_large = float(total.gain) > _WRONG_GAIN
    return True, _gain_problem(total) if is_too_large else _direction_problem(layer, total)


def check_moved(layer: StoredLayer) -> str | None:
    """Return what no calibrated method would have done to the layer, or None."""
    inputs, _ = layer.channels()
    xp, gains = namespace(inputs.shared), inputs.gain
    off, wrong = (int(xp.count_nonzero(x)) for x in (abs(gains - 1) > _OFF_GAIN, _is_wrong(gains)))
    if off > _OFF_SHARE * gains.shape[0] or wrong > max(_WRONG_SHARE * gains.shape[0], 1):
        total = inputs.total()
        if _is_wrong(total.gain):
            return _direction_problem(layer, total) or _gain_problem(total)
        return _direction_problem(layer, total) or _RESCALED
    # Compensating for earlier layers can multiply a channel with huge activations several times.
    kept = xp.astype(~_is_wrong(gains), xp.float32)
    total = Products(*(each * kept for each in inputs)).total()
    if problem := _direction_problem(layer, total):
        return problem
    noise, count = float(total.error) / layer.output.tensors[layer.name].size, 0
    for w, q, stored in layer.pieces(kept):
        count += _misscaled_blocks(w, q, stored, noise)
    return f"has a wrong scale in {count} of its blocks" if count else None


def _is_wrong(gain: Array) -> Array:
    return (gain > _WRONG_GAIN) | (gain < 1 / _WRONG_GAIN)


def _blocks(values: Array, stored: QuantizedTensor) -> Array:
    rows = tiling_of(stored.scheme, stored.shape).rows(values)
    return replace(rows, namespace(rows).isnan(rows), 0.0)


def _gain_problem(total: Products) -> str:
    return f"decodes to about {float(total.stored / total.original) ** 0.5:.2g} times its values"


def _direction_problem(layer: StoredLayer, total: Products) -> str | None:
    """Describe a layer that resembles the source far less than its scheme's plain rounding does."""
    if (cosine := float(total.cosine)) >= _UNRELATED:
        return None
    rounded = ((w, quantize(w, q.scheme).dequantize("float32")) for w, _, q in layer.pieces())
    usual = float(reduce(Products.plus, (Products.of(w, q, -1).total() for w, q in rounded)).cosine)
    if cosine >= _UNRELATED * usual:
        return None
    return f"has a cosine of {cosine:.2f} with the source's, where its scheme gives {usual:.2f}"


def _misscaled_blocks(w: Array, q: Array, stored: QuantizedTensor, noise: float) -> int:
    """Count the blocks whose gain is wrong by more than the layer's or their own noise explains."""
    w, q = _blocks(w, stored), _blocks(q, stored)
    xp, sums = namespace(w), Products.of(w, q, axis=1)
    # A scale that is too large also enlarges the block's noise, which must not excuse it.
    energy = clamp(sums.stored, high=sums.original)
    gain, own_noise = sums.gain, energy * (1 - sums.cosine**2) / max(w.shape[1] - 1, 1)
    # Among more blocks, chance reaches more standard deviations. This is their square.
    limit = 2 * math.log(max(w.shape[0], 1) / _FALSE_ALARMS)
    is_significant = (gain - 1) ** 2 * sums.original > limit * clamp(own_noise, noise)
    return int(xp.count_nonzero(is_significant & (gain > _WRONG_GAIN)))
