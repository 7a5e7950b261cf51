"""Converts between a quantized layer and the arrays that compressed-tensors stores."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.ops.packing import pack_codes, unpack_codes
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec
from anyquant_plugins.models.formats.compressed_tensors.arguments import (
    PACKED,
    READABLE_BLOCK_FLOATS,
    is_by_rows,
    scheme_of,
    strategy_of,
)

_SCALE_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_WORD = 32


def layer_specs(info: TensorInfo, storage: str) -> dict[str, ArraySpec]:
    """Return the dtype and shape of each stored array, keyed by its suffix to the weight's name."""
    scheme = scheme_of(info)
    assert scheme.scale_dtype is not None
    if scheme.preset in READABLE_BLOCK_FLOATS:
        return _block_float_specs(info)
    (rows, columns), bits = info.shape, scheme.element.bits
    grid = (1,) if strategy_of(scheme)["strategy"] == "tensor" else scheme.scale_shape(info.shape)
    specs = {"_scale": ArraySpec(_SCALE_DTYPES[scheme.scale_dtype.name], grid)}
    if storage == PACKED:
        specs["_packed"] = ArraySpec("int32", (rows, _words(columns, bits)))
        specs["_shape"] = ArraySpec("int64", (2,))
    else:
        integer = isinstance(scheme.element, aq.Int)
        specs[""] = ArraySpec("int8" if integer else "float8_e4m3fn", info.shape)
    if _packs_zero_points(scheme, storage):
        specs["_zero_point"] = ArraySpec("int32", (_words(rows, bits), grid[1]))
    elif scheme.asymmetric:
        specs["_zero_point"] = ArraySpec("int8", grid)
    return specs


def layer_arrays(info: TensorInfo, q: aq.QuantizedTensor, storage: str) -> dict[str, NDArray[Any]]:
    """Return the stored arrays for ``q``, which may hold only some of the layer's rows."""
    q, rows = q.to("numpy"), info.first_rows(q.shape[0])
    if q.scheme.preset in READABLE_BLOCK_FLOATS:
        return _block_float_arrays(rows, q)
    specs = layer_specs(rows, storage)
    element, (scale_dtype, grid) = q.scheme.element, specs["_scale"]
    assert q.scale is not None
    arrays = {"_scale": q.scale.astype(getattr(ml_dtypes, scale_dtype, scale_dtype)).reshape(grid)}
    if not isinstance(element, aq.Int):
        return {**arrays, "": q.codes.view(ml_dtypes.float8_e4m3fn)}
    if storage == PACKED:
        arrays["_packed"] = _packed_codes(q, element)
        arrays["_shape"] = np.array(info.shape, np.int64)
    else:
        arrays[""] = _signed(q.codes, element)
    if q.scheme.asymmetric:
        assert q.zero_point is not None
        zero_point = _signed(q.zero_point, element).reshape(grid)
        if _packs_zero_points(q.scheme, storage):
            zero_point = _pack_rows(zero_point.T, element.bits).T
        arrays["_zero_point"] = zero_point
    return arrays


def layer_from(
    info: TensorInfo, storage: str, read: Callable[[str], NDArray[Any]]
) -> aq.QuantizedTensor:
    """Build a quantized tensor from the stored arrays, which ``read`` returns by suffix."""
    scheme = scheme_of(info)
    if scheme.preset in READABLE_BLOCK_FLOATS:
        return _block_float_layer(info, read)
    (rows, columns), bits = info.shape, scheme.element.bits
    if storage == PACKED:
        codes = _unpack_rows(read("_packed"), bits, columns)
    else:
        codes = read("").view(np.int8 if isinstance(scheme.element, aq.Int) else np.uint8)
    zero_point = read("_zero_point") if scheme.asymmetric else None
    if zero_point is not None and _packs_zero_points(scheme, storage):
        zero_point = _unpack_rows(zero_point.T, bits, rows).T
    params = aq.Params(read("_scale"), zero_point)
    return aq.QuantizedTensor.from_codes(codes, scheme, params, info.dtype)


def _packs_zero_points(scheme: aq.Scheme, storage: str) -> bool:
    return scheme.asymmetric and storage == PACKED and is_by_rows(scheme)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // _WORD)


def _signed(codes: NDArray[Any], element: aq.Int) -> NDArray[Any]:
    """Shift unsigned codes or zero points into the signed range, the only one that the format has.

    Shifting both by the same amount leaves the dequantized values unchanged.
    """
    codes = codes.astype(np.int8, copy=False)
    return codes if element.signed else codes + np.int8(-(1 << (element.bits - 1)))


def _packed_codes(q: aq.QuantizedTensor, element: aq.Int) -> NDArray[Any]:
    bits = element.bits
    if _WORD % bits or q.shape[1] * bits % _WORD:
        return _pack_rows(_signed(q.codes, element), bits)
    # Rows fill whole words, so anyquant's packed bytes differ only in each code's sign bit.
    signs = sum(1 << bit for bit in range(bits - 1, 8, bits)) if element.signed else 0
    data: NDArray[np.uint8] = q.data
    return (data ^ np.uint8(signs)).view("<i4").reshape(q.shape[0], -1)


def _pack_rows(codes: NDArray[Any], bits: int) -> NDArray[Any]:
    """Offset the codes to be unsigned, and pack each row densely into whole int32 words."""
    rows, columns = codes.shape
    fields = np.zeros((rows, -(-columns // _WORD) * _WORD), np.uint8)
    np.add(codes.view(np.uint8), np.uint8(1 << (bits - 1)), out=fields[:, :columns])
    packed: NDArray[np.uint8] = pack_codes(fields, aq.Int(bits, signed=False))
    return packed.view("<i4").reshape(rows, -1)[:, : _words(columns, bits)]


def _unpack_rows(words: NDArray[Any], bits: int, columns: int) -> NDArray[Any]:
    rows, padded = len(words), -(-columns // _WORD) * _WORD
    whole = np.zeros((rows, _words(padded, bits)), "<i4")
    whole[:, : words.shape[1]] = words
    fields: NDArray[np.uint8] = unpack_codes(
        whole.reshape(-1).view(np.uint8), aq.Int(bits, signed=False), rows * padded
    )
    return (fields.reshape(rows, padded)[:, :columns] - np.uint8(1 << (bits - 1))).view(np.int8)


def _block_float_specs(info: TensorInfo) -> dict[str, ArraySpec]:
    """The codes and scales of MX and NVFP4 have the same bytes in both libraries."""
    scheme, (rows, columns) = scheme_of(info), info.shape
    _, bits, _, _, scale_dtype = READABLE_BLOCK_FLOATS[scheme.preset]
    codes = {"_packed": ArraySpec("uint8", (rows, columns * bits // 8))}
    specs = codes if bits < 8 else {"": ArraySpec("float8_e4m3fn", info.shape)}
    specs["_scale"] = ArraySpec(scale_dtype, scheme.scale_shape(info.shape))
    if scheme.tensor_scale is not None:
        specs["_global_scale"] = ArraySpec("float32", (1,))
    return specs


def _block_float_arrays(info: TensorInfo, q: aq.QuantizedTensor) -> dict[str, NDArray[Any]]:
    scales = q.parts["scale"]
    streams = {"": q.data, "_packed": q.data, "_scale": scales.data}
    if scales.scale is not None:
        streams["_global_scale"] = 1 / scales.scale.reshape(1)
    return {
        suffix: streams[suffix].view(getattr(ml_dtypes, dtype, dtype)).reshape(shape)
        for suffix, (dtype, shape) in _block_float_specs(info).items()
    }


def _block_float_layer(info: TensorInfo, read: Callable[[str], NDArray[Any]]) -> aq.QuantizedTensor:
    scheme, arrays = scheme_of(info), {suffix: read(suffix) for suffix in _block_float_specs(info)}
    storage, outer = scheme.parts["scale"], None
    assert storage is not None
    if "_global_scale" in arrays:
        if not 2.0**-126 <= (reciprocal := arrays["_global_scale"].reshape(())) < np.inf:
            raise aq.FileFormatError(f"its global scale is {reciprocal}, not a positive number")
        outer = aq.Params(1 / reciprocal)
    scales = aq.QuantizedTensor.from_codes(arrays["_scale"].view(np.uint8), storage, outer)
    data = arrays["_packed" if "_packed" in arrays else ""].view(np.uint8).reshape(-1)
    return aq.QuantizedTensor(scheme, info.shape, info.dtype, data, {"scale": scales})
