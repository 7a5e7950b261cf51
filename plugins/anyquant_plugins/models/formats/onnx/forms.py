"""Converts between schemes and the inputs and attributes of DequantizeLinear."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.formats.floating import FP32
from anyquant.formats.packing import code_dtype_name
from anyquant.ops.packing import pack_codes, unpack_codes
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.onnx.stored import TensorData, bits_of, numpy_dtype

FLOAT_TYPES = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16}
_SCALE_FORMATS: dict[int, aq.Format] = {
    TensorProto.FLOAT: FP32,
    TensorProto.FLOAT16: aq.get_format("fp16"),
}
# Each format that ONNX Runtime dequantizes maps to its ONNX type and the first opset with it.
ELEMENTS = {
    "int8": (TensorProto.INT8, 13),
    "uint8": (TensorProto.UINT8, 13),
    "int4": (TensorProto.INT4, 21),
    "uint4": (TensorProto.UINT4, 21),
    "int16": (TensorProto.INT16, 21),
    "uint16": (TensorProto.UINT16, 21),
    "fp8_e4m3": (TensorProto.FLOAT8E4M3FN, 19),
    "fp8_e4m3fnuz": (TensorProto.FLOAT8E4M3FNUZ, 19),
    "fp8_e5m2": (TensorProto.FLOAT8E5M2, 19),
    "fp8_e5m2fnuz": (TensorProto.FLOAT8E5M2FNUZ, 19),
}
FIRST_OPSET, _HALF_SCALES_OPSET, _BLOCKS_OPSET = 13, 19, 21
_SIGN_BITS = {4: 0x88, 8: 0x80}  # Each mask has the top bit of every code in a byte.


class Form(NamedTuple):
    """The shape of the scales, and the DequantizeLinear attributes that say how they apply."""

    grid: Shape
    attributes: dict[str, int]


def check_scheme(scheme: aq.Scheme, shown: aq.Scheme | None = None) -> None:
    """Raise if DequantizeLinear cannot express the scheme, which the user knows as ``shown``."""
    integer = isinstance(scheme.element, aq.Int)
    if _element_name(scheme) not in ELEMENTS or not scheme.scaled:
        problem = f"its elements are {', '.join(ELEMENTS)}, with scales"
    elif scheme.has_offset or (scheme.asymmetric and not integer):
        problem = "it has no offsets, and zero points only for integers"
    elif scheme.scale_dtype not in _SCALE_FORMATS.values():
        problem = "its scales are plain float32 or float16"
    elif len(scheme.block or ()) > 1 and scheme.block != (None, 1):
        problem = "its groups lie along one axis; use -row or -gN"
    else:
        return
    raise aq.SchemeError(f"ONNX Runtime cannot run {shown or scheme}: {problem}")


def _element_name(scheme: aq.Scheme) -> str:
    element = scheme.element
    return (aq.Int(element.bits, element.signed) if isinstance(element, aq.Int) else element).name


def element_type(scheme: aq.Scheme) -> int:
    return int(ELEMENTS[_element_name(scheme)][0])


def opset_for(scheme: aq.Scheme, form: Form, dtype: str) -> int:
    return max(
        ELEMENTS[_element_name(scheme)][1],
        _HALF_SCALES_OPSET if dtype == "float16" else 0,
        _BLOCKS_OPSET if "block_size" in form.attributes else 0,
    )


def form_of(scheme: aq.Scheme, shape: Shape, by_rows: bool = False) -> Form:
    """Return the form for a tensor of this shape.

    With ``by_rows``, per-row scales are written as blocked scales, so that Gather can select them.
    """
    if scheme.per_tensor:
        return Form((), {})
    block = scheme.block_shape(shape)
    wide = [axis for axis, size in enumerate(block) if size != 1]
    if by_rows and wide == [1]:
        return Form(scheme.scale_shape(shape), {"axis": -1, "block_size": block[1] or shape[1]})
    if block.count(None) == len(shape) - 1 and 1 in block:
        return Form((shape[block.index(1)],), {"axis": block.index(1)})
    if len(wide) > 1:
        raise aq.SchemeError(f"ONNX has no form for {scheme} on shape {shape}; use -row")
    axis = wide[0] if wide else len(shape) - 1
    return Form(scheme.scale_shape(shape), {"axis": axis, "block_size": block[axis] or shape[axis]})


def stored_params(
    params: aq.Params, scheme: aq.Scheme, grid: Shape, dtype: str
) -> list[TensorData]:
    """Return the scale and zero point. Even a zero is needed, as it sets QuantizeLinear's type."""
    scale = TensorData.of(np.reshape(params.scale, grid), FLOAT_TYPES[dtype])
    shift = (scheme.zero_point or 0) if params.zero_point is None else params.zero_point
    codes = np.zeros(grid, code_dtype_name(scheme.element))
    codes[...] = np.reshape(shift, grid if np.size(shift) > 1 else ())
    data = np.asarray(pack_codes(codes.reshape(-1), scheme.element)).tobytes()
    return [scale, TensorData(element_type(scheme), grid, data)]


def as_bytes(codes: TensorData, signed: bool) -> TensorData:
    """Return integer codes as QMoE takes them: unsigned, and packed along the last axis."""
    bits, data = bits_of(codes.data_type), codes.read()
    if signed:  # Flipping the sign bit adds half of the range.
        data ^= _SIGN_BITS[bits]
    shape = (*codes.shape[:-1], codes.shape[-1] * bits // 8)
    return TensorData(TensorProto.UINT8, shape, data.tobytes())


def from_bytes(parts: list[TensorData], bits: int) -> list[TensorData] | None:
    """Return QMoE's codes, scale and zero point as DequantizeLinear takes them, or None."""
    codes, scale, *shift = parts
    if bits not in _SIGN_BITS or any(
        part.data_type != TensorProto.UINT8 or not part.shape for part in (codes, *shift)
    ):
        return None
    kind = ELEMENTS[f"uint{bits}"][0]
    codes, *shift = (
        dataclasses.replace(p, data_type=kind, shape=(*p.shape[:-1], p.shape[-1] * 8 // bits))
        for p in (codes, *shift)
    )
    middle = TensorData(kind, scale.shape, b"")
    middle = dataclasses.replace(middle, place=bytes([_SIGN_BITS[bits]]) * middle.nbytes)
    return [codes, scale, *(shift or [middle])]


def info_from(name: str, parts: list[TensorData], axis: int, block_size: int) -> TensorInfo | None:
    """Describe the tensor that these codes, scale and zero point form, or return None.

    None means that no scheme can express the tensor.
    """
    codes, scale, *shift = parts
    element = next((key for key, (kind, _) in ELEMENTS.items() if kind == codes.data_type), None)
    shape, rank = codes.shape, len(codes.shape)
    if element is None or scale.data_type not in _SCALE_FORMATS or rank < 2 or 0 in shape:
        return None
    asymmetric = any(part.read().any() for part in shift)
    scheme = aq.Scheme(
        aq.get_format(element),
        asymmetric=asymmetric,
        zero_point=0 if element.startswith("uint") and not asymmetric else None,
        scale_dtype=_SCALE_FORMATS[scale.data_type],
    )
    axis %= rank
    if block_size and axis >= rank - 2:
        size = None if block_size == shape[axis] else block_size
        scheme = dataclasses.replace(scheme, block=(size,) if axis == rank - 1 else (size, 1))
    elif math.prod(scale.shape) > 1 and (rank, axis) == (2, 0):
        scheme = dataclasses.replace(scheme, block=(None,))
    elif math.prod(scale.shape) > 1:
        scheme = dataclasses.replace(scheme, axis=axis)
    blocks = math.prod(scheme.scale_shape(shape))
    fits = all(math.prod(part.shape) == blocks for part in parts[1:])
    fits = fits and all(part.data_type == codes.data_type for part in shift)
    if not fits or (block_size and axis < rank - 2):
        return None
    return TensorInfo(name, shape, numpy_dtype(scale.data_type).name, scheme)


def tensor_from(info: TensorInfo, parts: list[TensorData]) -> aq.QuantizedTensor:
    scheme = info.scheme
    assert scheme is not None

    def codes(part: TensorData) -> NDArray[Any]:
        return np.asarray(unpack_codes(part.read(), scheme.element, math.prod(part.shape)))

    grid = scheme.scale_shape(info.shape)
    shift = codes(parts[2]).reshape(grid) if scheme.asymmetric else None
    params = aq.Params(parts[1].array().reshape(grid), shift)
    return aq.QuantizedTensor.from_codes(
        codes(parts[0]).reshape(info.shape), scheme, params, info.dtype
    )
