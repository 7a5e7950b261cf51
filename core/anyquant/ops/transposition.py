"""Transposes schemes and quantized matrices, for weights stored as (inputs, outputs)."""

import dataclasses
from typing import Any

from anyquant.common.arrays import flatten, namespace
from anyquant.dispatch.lookup import working_on
from anyquant.ops.operands import Operand, data_of
from anyquant.ops.packing import pack_codes
from anyquant.ops.reshape import with_part_schemes
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor


def transposed(scheme: Scheme) -> Scheme:
    """Return the scheme that has the same blocks on the transposed matrix."""
    changes: dict[str, Any] = {"run_axis": -3 - scheme.run_axis} if scheme.has_runs else {}
    if not scheme.per_tensor:
        changes |= {"block": scheme.block_shape((1, 1))[::-1], "axis": None}
    return dataclasses.replace(scheme, **changes) if changes else scheme


def transposed_with_parts(scheme: Scheme) -> Scheme:
    """Do what ``transposed`` does, also to the blocks of quantized scales and offsets."""
    if scheme.per_tensor:
        return transposed(scheme)
    nested = {name: transposed_with_parts(own) for name, own in scheme.parts.items() if own}
    return with_part_schemes(transposed(scheme), nested)


def transpose(value: Operand) -> Operand:
    """Swap the last two axes, if there are two. A quantized tensor keeps its codes and scales."""
    if value.ndim < 2:
        return value
    xp = namespace(data_of(value))
    if not isinstance(value, QuantizedTensor):
        return xp.matrix_transpose(value)
    with working_on(value.data):
        codes = xp.matrix_transpose(value.codes)
        data = pack_codes(codes, value.scheme.element) if value.size else value.data
        parts = {name: _transposed_part(part) for name, part in value.parts.items()}
    scheme = transposed_with_parts(value.scheme)
    shape = (*value.shape[:-2], value.shape[-1], value.shape[-2])
    return QuantizedTensor(scheme, shape, value.dtype, data, parts)


def _transposed_part(part: Operand) -> Operand:
    if isinstance(part, QuantizedTensor) or part.ndim < 2:
        return transpose(part)
    turned = namespace(part).matrix_transpose(part)
    return namespace(part).reshape(flatten(turned), turned.shape)  # Kernels need C order.
