"""The arrays that compressed-tensors stores for a quantized layer, by their suffixes."""

import numpy as np

import anyquant as aq
from anyquant_plugins.models.formats.compressed_tensors.arguments import (
    PACKED,
    READABLE_BLOCK_FLOATS,
    is_by_rows,
)
from anyquant_plugins.models.formats.packed.fields import (
    CODES,
    SCALE,
    TENSOR_SCALE,
    ZERO_POINT,
    Field,
    Fixed,
    Recoding,
)
from anyquant_plugins.models.formats.packed.words import Matrix


def _reciprocal(data: Matrix) -> Matrix:
    if not 2.0**-126 <= (scale := data.view("<f4")).item() < np.inf:
        raise aq.FileFormatError(f"its global scale is {scale.item()}, not a positive number")
    return np.asarray(1 / scale).view(np.uint8)


_FLOAT_CODES = Field("", CODES, "float8_e4m3fn")
_SHAPE = Fixed("_shape", lambda info: np.array(info.shape, np.int64))
_GLOBAL_SCALE = Field(
    "_global_scale", TENSOR_SCALE, recodings=(Recoding(_reciprocal, _reciprocal),)
)
_PACKED_ZEROS = Field("_zero_point", ZERO_POINT, "int32", by_outputs=True, is_transposed=True)
_ZEROS = Field("_zero_point", ZERO_POINT, "int8", is_signed=True, is_bytes=True)


def layout_of(scheme: aq.Scheme, storage: str) -> list[Field | Fixed]:
    """``scheme`` has no rotation, and ``storage`` is what the config calls ``format``."""
    layout: list[Field | Fixed]
    if scheme.preset in READABLE_BLOCK_FLOATS:
        _, bits, _, _, scale_dtype = READABLE_BLOCK_FLOATS[scheme.preset]
        codes = Field("_packed", CODES, "uint8") if bits < 8 else _FLOAT_CODES
        layout = [codes, Field("_scale", SCALE, scale_dtype)]
        return layout + [_GLOBAL_SCALE] * (scheme.tensor_scale is not None)
    layout = [Field("_scale", SCALE)]
    if storage == PACKED:
        layout += [Field("_packed", CODES, "int32"), _SHAPE]
    elif isinstance(scheme.element, aq.Int):
        layout.append(Field("", CODES, "int8", is_signed=True, is_bytes=True))
    else:
        layout.append(_FLOAT_CODES)
    if scheme.asymmetric:
        layout.append(_PACKED_ZEROS if storage == PACKED and is_by_rows(scheme) else _ZEROS)
    return layout
