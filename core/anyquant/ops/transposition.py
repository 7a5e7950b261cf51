"""Transposes schemes and quantized matrices, for weights stored as (inputs, outputs)."""

import dataclasses

from anyquant.common.arrays import Array
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor


def transposed(scheme: Scheme) -> Scheme:
    """Return the scheme that has the same blocks on the transposed matrix."""
    if scheme.per_tensor:
        return scheme
    return dataclasses.replace(scheme, block=scheme.block_shape((1, 1))[::-1], axis=None)


def transpose(value: Array | QuantizedTensor) -> Array | QuantizedTensor:
    if not isinstance(value, QuantizedTensor):
        return value.T if value.ndim == 2 else value
    params = value.params and value.params.map(transpose)
    return QuantizedTensor.from_codes(value.codes.T, transposed(value.scheme), params, value.dtype)
