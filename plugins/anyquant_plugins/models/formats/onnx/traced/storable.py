"""Restates a model's codes and scales in the types that ONNX stores, without changing a level."""

import dataclasses

import numpy as np

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.formats.floating import FP32
from anyquant_plugins.models.formats.onnx.forms import check_scheme
from anyquant_plugins.models.formats.onnx.schemes import as_unsigned
from anyquant_plugins.models.frameworks.adapter import Activation

_INTEGER_WIDTHS = (4, 8, 16)
_ROW = (None,)


def storable_weight(q: aq.QuantizedTensor) -> aq.QuantizedTensor:
    """Return the matrix in NumPy, with float32 scales and integers of a width that ONNX has."""
    scheme = q.scheme
    if isinstance(element := scheme.element, aq.Int):
        element = aq.Int(next(n for n in _INTEGER_WIDTHS if n >= element.bits), element.signed)
    stored = dataclasses.replace(scheme, element=element)
    if scheme.scaled:
        stored = dataclasses.replace(stored, scale_dtype=FP32)
    if stored.axis is not None:
        stored = dataclasses.replace(stored, block=stored.block_shape(q.shape), axis=None)
    check_scheme(stored, shown=scheme)
    q = q.to("numpy")
    return aq.QuantizedTensor.from_codes(q.codes, stored, plain_params(q))


def unsigned_weight(q: aq.QuantizedTensor) -> aq.QuantizedTensor:
    """Return an int8 matrix as uint8 with the same values, and any other as it is."""
    stored, params = as_unsigned(q.scheme), plain_params(q)
    shift = int(stored.element.max - q.scheme.element.max)
    if not shift:
        return q
    if params.zero_point is not None:
        params = aq.Params(params.scale, params.zero_point.astype(np.float32) + shift)
    codes = (q.codes.astype(np.int16) + shift).astype(np.uint8)
    return aq.QuantizedTensor.from_codes(codes, stored, params)


def storable_activation(activation: Activation) -> Activation:
    """Return static int8 as uint8 with the same levels, which ONNX Runtime's kernels take."""
    scheme, params = activation.scheme, activation.params
    assert params is not None
    stored = as_unsigned(dataclasses.replace(scheme, scale_dtype=FP32))
    zero_point = (scheme.zero_point or 0) if params.zero_point is None else params.zero_point
    shifted = int(zero_point) + int(stored.element.max - scheme.element.max)
    return Activation(stored, aq.Params(np.float32(float(params.scale)), np.float32(shifted)))


def plain_params(q: aq.QuantizedTensor) -> aq.Params:
    return aq.Params(q.scale, q.zero_point if q.scheme.asymmetric else None)


def by_rows(q: aq.QuantizedTensor) -> aq.QuantizedTensor:
    """Return the matrix with scales that no two rows share."""
    if q.scheme.block_shape(q.shape)[0] == 1:
        return q
    scheme = dataclasses.replace(q.scheme, block=_ROW if q.scheme.per_tensor else (1,))
    grid = scheme.scale_shape(q.shape)
    params = plain_params(q).map(lambda part: np.broadcast_to(part, grid).copy())
    return aq.QuantizedTensor.from_codes(q.codes, scheme, params)


def as_filter(q: aq.QuantizedTensor, shape: Shape) -> aq.QuantizedTensor | None:
    """Return a convolution's matrix in the filter's shape, or None if its rows have groups."""
    scheme = q.scheme
    if not scheme.per_tensor:
        if scheme.scale_shape(q.shape) != (shape[0], 1):
            return None
        scheme = dataclasses.replace(scheme, block=None, axis=0)
    params = plain_params(q).map(lambda part: np.reshape(part, scheme.scale_shape(shape)))
    return aq.QuantizedTensor.from_codes(q.codes.reshape(shape), scheme, params)
