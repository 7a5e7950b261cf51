"""Converts NumPy arrays to the few forms that kernels are compiled for."""

from functools import cache

import numpy as np

from anyquant import Params, Scheme
from anyquant.common.arrays import LARGEST_VALUE
from anyquant.extend import Array, DType, Tiling, dtype_name
from anyquant.formats.packing import packed_size
from anyquant_backends.kernels.cpu.codes import CHUNK, BlockParams, Codes, OffsetParams, Values
from anyquant_backends.kernels.cpu.numba_internals import has_feature

NO_FLOATS = np.empty(0, np.float32)
_UNIT = BlockParams(np.ones(1, np.float32), NO_FLOATS)


@cache
def tags() -> dict[str, type]:
    """Map each dtype that kernels read and write directly to the dtype that they see it as."""
    tags: dict[str, type] = {"float32": np.float32, "bfloat16": np.uint16}
    # Elsewhere LLVM converts float16 through library calls that Numba cannot link.
    if has_feature("f16c") or has_feature("neon"):
        tags["float16"] = np.int16
    return tags


def readable(x: np.ndarray) -> np.ndarray:
    """Return ``x`` as a flat array that ``load`` can read, copying it only if necessary.

    16-bit floats are viewed as integers, and other dtypes are converted to float32. The result is
    always read-only, so that one compiled kernel serves every input.
    """
    tag = tags().get(dtype_name(x.dtype))
    if tag is None:
        with np.errstate(over="ignore"):
            x, tag = x.astype(np.float32, order="C"), np.float32
    elif not x.flags.aligned:
        x = x.copy()
    flat: np.ndarray = x.ravel().view(tag)
    flat.setflags(write=False)
    return flat


def writable(x: np.ndarray, dtype: DType) -> np.ndarray:
    """Return ``x`` flat and writable, the one form that records hold. Copy only if necessary."""
    if x.dtype != dtype or not x.flags.carray:
        x = np.array(x, dtype, order="C")
    return x.reshape(-1)


def block_params(params: Params | None) -> BlockParams:
    if params is None:
        return _UNIT
    if params.offset is not None:
        return OffsetParams(writable(params.scale, np.float32), writable(params.offset, np.float32))
    zero_point = NO_FLOATS if params.zero_point is None else writable(params.zero_point, np.float32)
    return BlockParams(writable(params.scale, np.float32), zero_point)


def new_data(count: int, bits: int) -> np.ndarray:
    return np.empty(packed_size(count, bits), np.uint8)


def codes_of(data: np.ndarray, bits: int) -> Codes:
    """Return the record of a packed stream, with a scratch buffer for one thread."""
    if bits == 16:
        data = writable(data.view(np.uint16), np.uint16)
    return Codes(data, np.empty(CHUNK if bits < 8 else 0, data.dtype), bits)


def new_values(count: int, dtype: DType) -> Values:
    name = dtype_name(dtype)
    return Values(np.empty(count, tags().get(name, np.float32)), np.float32(LARGEST_VALUE[name]))


def finished(values: Values, dtype: DType) -> np.ndarray:
    direct = dtype_name(dtype) in tags()
    array: np.ndarray = values.array.view(dtype) if direct else values.array.astype(dtype)
    return array


class Output:
    """The output of encoding ``x``: packed codes or, if ``decoded``, their values."""

    def __init__(self, x: np.ndarray, scheme: Scheme, decoded: bool) -> None:
        self._shape, self._dtype, self._bits = x.shape, x.dtype, scheme.element.bits
        self._values = new_values(x.size, x.dtype) if decoded else None
        self._data: Array = None if decoded else new_data(x.size, self._bits)

    def sink(self) -> Codes | Values:
        """Return the record that one thread writes to."""
        return codes_of(self._data, self._bits) if self._values is None else self._values

    def result(self) -> Array:
        if self._values is None:
            return self._data
        return finished(self._values, self._dtype).reshape(self._shape)


def new_params(scheme: Scheme, tiling: Tiling) -> BlockParams:
    shifted = scheme.two_sided or scheme.zero_point is not None
    zero_point = np.empty(tiling.count, np.float32) if shifted else NO_FLOATS
    record = OffsetParams if scheme.has_offset else BlockParams
    return record(np.empty(tiling.count, np.float32), zero_point)


def shaped_params(params: BlockParams, tiling: Tiling, outer: Params | None) -> Params:
    (scale, zero_point), shape = params, tiling.scale_shape
    shifts = zero_point.reshape(shape) if zero_point.size else None
    if isinstance(params, OffsetParams):
        return Params(scale.reshape(shape), offset=shifts)
    return Params(scale.reshape(shape), shifts, scale_params=outer)
