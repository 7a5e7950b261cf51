"""The ``minmax``, ``mse``, ``balanced`` and ``thorough`` methods of the IQ presets."""

from functools import partial

from anyquant import Params, QuantizedTensor
from anyquant.common.arrays import is_chunked, is_lazy, widen
from anyquant.common.progress import steps_of
from anyquant.dispatch.codecs import by_chunks, decode_blocks
from anyquant.extend import Array, Blocks, clamp, divide, namespace, replace
from anyquant.methods.mse import column_weights
from anyquant_plugins.ggml.fit import LARGEST_VALUE, outlier_weights, run
from anyquant_plugins.ggml.iq.codec import IqCodec, halving_sum, levels_of
from anyquant_plugins.ggml.iq.types import RECORD
from anyquant_plugins.ggml.shapes import reshaped

_PIECE = 2**18 // RECORD
# The longer search also tries these multiples of the scale that a record's peak gives.
_SHORT, _LONG = (1.0,), (1.0, 0.8, 1.2)


def fitted(blocks: Blocks) -> QuantizedTensor:
    """Take each record's scale from its peak, find the best codes for it, and refit it."""
    return _quantized(blocks, None, _SHORT, False)


def mse(blocks: Blocks, *, importance: Array | None = None) -> QuantizedTensor:
    """Try several scales. ``importance`` weights each column's squared error."""
    return _quantized(blocks, importance, _LONG, False)


def balanced(blocks: Blocks, *, importance: Array | None = None) -> QuantizedTensor:
    """Try one scale, and count the errors of a row's outliers for more."""
    return _quantized(blocks, importance, _SHORT, True)


def thorough(blocks: Blocks, *, importance: Array | None = None) -> QuantizedTensor:
    """Improve on ``balanced`` with the longer search of ``mse``."""
    return _quantized(blocks, importance, _LONG, True)


def _quantized(
    blocks: Blocks, importance: Array | None, stretches: tuple[float, ...], favours_outliers: bool
) -> QuantizedTensor:
    x, scheme, codec = blocks.values, blocks.scheme, blocks.scheme.codec
    assert isinstance(codec, IqCodec)
    xp, shape = namespace(x), tuple(x.shape)
    blocks.check()
    columns = None if importance is None else column_weights(importance, x)
    rows, pieces = reshaped(x, (-1, shape[-1])), []
    step = rows.shape[0] if is_lazy(x) else max(_PIECE * RECORD // shape[-1], 1)
    for part in steps_of(rows.shape[0], step, f"Encoding {codec.name}"):
        records = _finite(reshaped(widen(rows[part, :]), (-1, RECORD)))
        if favours_outliers:
            weights = run(outlier_weights, records, columns, shape[-1])
        else:
            weights = xp.ones_like(reshaped(records, (-1, shape[-1])))
            weights = weights if columns is None else weights * columns
        pieces.append(_searched(codec, records, reshaped(weights, (-1, RECORD)), stretches))
    codes, scales = (xp.concat(own) for own in zip(*pieces, strict=True))
    params = Params(reshaped(scales, scheme.scale_shape(shape)))
    return QuantizedTensor.from_codes(reshaped(codes, scheme.code_shape(shape)), scheme, params)


def _finite(records: Array) -> Array:
    """Replace NaN by zero, and an infinity by its record's peak."""
    xp = namespace(records)
    peaks = xp.max(replace(xp.abs(records), ~xp.isfinite(records), 0), axis=1, keepdims=True)
    peaks = clamp(peaks, high=LARGEST_VALUE)
    return clamp(replace(records, xp.isnan(records), 0), -peaks, peaks)


def _searched(
    codec: IqCodec, records: Array, weights: Array, stretches: tuple[float, ...]
) -> tuple[Array, Array]:
    """Return the bytes and the scale of each record."""
    xp, best = namespace(records), list[Array]()
    for stretch in stretches:
        scales = codec.scales(records, stretch)
        codes = _encoded(codec, levels_of(records, scales), weights)
        levels = decode_blocks(codes, codec)
        fit = divide(*(halving_sum(weights * levels * x) for x in (records, levels)))
        scales = codec.stored(clamp(fit, 0, 2 * scales))
        errors = records - levels * scales[:, None]
        tried = [codes, scales[:, None], halving_sum(weights * errors * errors)[:, None]]
        pairs = zip(tried, best, strict=False)
        best = [xp.where(tried[2] < best[2], new, old) for new, old in pairs] or tried
    return best[0], best[1][:, 0]


def _encoded(codec: IqCodec, levels: Array, weights: Array) -> Array:
    xp = namespace(levels)
    if not is_chunked(levels):
        return codec.encode(levels, weights)
    both = xp.concat([levels, weights], axis=1)
    return by_chunks(partial(_encoded_halves, codec), both, codec.nbytes, xp.uint8)


def _encoded_halves(codec: IqCodec, both: Array) -> Array:
    return codec.encode(both[:, :RECORD], both[:, RECORD:])
