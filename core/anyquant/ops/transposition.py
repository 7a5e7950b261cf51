"""Matrices that are stored as (in, out)."""

import dataclasses

from anyquant.common.arrays import Array
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor


def transposed(scheme: Scheme) -> Scheme:
    """The scheme with the same blocks on a matrix's transpose."""
    if scheme.per_tensor:
        return scheme
    return dataclasses.replace(scheme, block=scheme.block_shape((1, 1))[::-1], axis=None)


def transpose(value: Array | QuantizedTensor) -> Array | QuantizedTensor:
    if not isinstance(value, QuantizedTensor):
        return value.T if value.ndim == 2 else value
    params = value.params and value.params.map(transpose)
    return QuantizedTensor.from_codes(value.codes.T, transposed(value.scheme), params, value.dtype)
