"""Converts MX and NVFP4 layers, whose codes and scales have the same bytes in both libraries."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec
from anyquant_plugins.models.formats.compressed_tensors.arguments import READABLE_BLOCK_FLOATS


def layer_specs(info: TensorInfo) -> dict[str, ArraySpec]:
    assert info.scheme is not None
    rows, columns = info.shape
    _, bits, _, _, scale_dtype = READABLE_BLOCK_FLOATS[info.scheme.preset]
    codes = {"_packed": ArraySpec("uint8", (rows, columns * bits // 8))}
    specs = codes if bits < 8 else {"": ArraySpec("float8_e4m3fn", info.shape)}
    specs["_scale"] = ArraySpec(scale_dtype, info.scheme.scale_shape(info.shape))
    if info.scheme.tensor_scale is not None:
        specs["_global_scale"] = ArraySpec("float32", (1,))
    return specs


def layer_arrays(info: TensorInfo, q: aq.QuantizedTensor) -> dict[str, NDArray[Any]]:
    scales = q.parts["scale"]
    streams = {"": q.data, "_packed": q.data, "_scale": scales.data}
    if scales.scale is not None:
        streams["_global_scale"] = 1 / scales.scale.reshape(1)
    return {
        suffix: streams[suffix].view(getattr(ml_dtypes, dtype, dtype)).reshape(shape)
        for suffix, (dtype, shape) in layer_specs(info).items()
    }


def layer_from(info: TensorInfo, read: Callable[[str], NDArray[Any]]) -> aq.QuantizedTensor:
    scheme, arrays = info.scheme, {suffix: read(suffix) for suffix in layer_specs(info)}
    assert scheme is not None
    storage, outer = scheme.parts["scale"], None
    assert storage is not None
    if "_global_scale" in arrays:
        if not 2.0**-126 <= (reciprocal := arrays["_global_scale"].reshape(())) < np.inf:
            raise aq.FileFormatError(f"its global scale is {reciprocal}, not a positive number")
        outer = aq.Params(1 / reciprocal)
    scales = aq.QuantizedTensor.from_codes(arrays["_scale"].view(np.uint8), storage, outer)
    data = arrays["_packed" if "_packed" in arrays else ""].view(np.uint8).reshape(-1)
    return aq.QuantizedTensor(scheme, info.shape, info.dtype, data, {"scale": scales})
