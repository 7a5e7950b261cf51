"""The custom operators that decode a packed weight in a compiled, exported or traced graph.

Each takes the weight as ``arrays``, in the order of ``array_specs``, and ``header``, the text of
``write_header``. A graph therefore describes its own weights, and runs in any process.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

import anyquant as aq
from anyquant.common.arrays import dtype_name, is_on_device
from anyquant.common.waits import without_waits
from anyquant.ops.products import take_rows
from anyquant.storage.layout import TensorInfo, array_specs, tensor_from
from anyquant.storage.tensor_header import read_header
from anyquant_backends.torch.internals import assert_later


@lru_cache(maxsize=1024)
def layout_of(header: str, dtype: torch.dtype) -> tuple[TensorInfo, dict[str, int]]:
    """Return what the header describes, and the bytes in each of its arrays."""
    scheme, shape = read_header(header.encode())
    info = TensorInfo("", shape, dtype_name(dtype), scheme)
    return info, {
        name: math.prod(spec.shape) * getattr(torch, spec.dtype).itemsize
        for name, spec in array_specs(info).items()
    }


def tensor_of(arrays: Sequence[Tensor], header: str, dtype: torch.dtype) -> aq.QuantizedTensor:
    """Return the quantized tensor that an operator's arguments stand for."""
    info, sizes = layout_of(header, dtype)
    if [array.nbytes for array in arrays] != list(sizes.values()):
        raise aq.ShapeError(f"a layer's buffers do not hold {info.scheme} weights of {info.shape}")
    q: aq.QuantizedTensor = tensor_from(info, dict(zip(sizes, arrays, strict=True)).__getitem__)
    return q


def decode(
    q: aq.QuantizedTensor, rows: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the values of ``q``, or those of the given rows."""
    if rows is not None and not rows.is_meta:
        are_inside = ((rows >= 0) & (rows < len(q))).all()
        problem = f"an index is outside an embedding of {len(q)} rows"
        if is_on_device(rows):  # The device reports it later, as it does for a float embedding.
            assert_later(are_inside, problem)
        elif not are_inside:
            raise IndexError(problem)
    with aq.use_backend("torch"), without_waits(q.data):
        dtype = dtype or getattr(torch, q.dtype)
        values: Tensor = q.dequantize(dtype) if rows is None else take_rows(q, rows, dtype)
    return values


@torch.library.custom_op("anyquant::dequantize", mutates_args=())
def dequantize(
    arrays: list[Tensor], header: str, dtype: torch.dtype, rows: Tensor | None = None
) -> Tensor:
    return decode(tensor_of(arrays, header, dtype), rows).contiguous()


@dequantize.register_fake
def _(arrays: list[Tensor], header: str, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
    shape = layout_of(header, dtype)[0].shape
    return arrays[0].new_empty(shape if rows is None else (rows.shape[0], shape[1]), dtype=dtype)
