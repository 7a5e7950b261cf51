"""Locates and reads a tensor's bytes, which are in memory or in an external data file."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.errors import file_access
from anyquant.formats.packing import packed_size
from anyquant_plugins.models.checkpoint.sources.model_folder import within_folder

# Types are matched by name, since older releases of onnx lack some of them.
_NARROW = re.compile(r"(?:U?INT|FLOAT)([246])(?:E\dM\d)?")


def numpy_dtype(data_type: int) -> np.dtype[np.generic]:
    dtype: np.dtype[np.generic] = helper.tensor_dtype_to_np_dtype(data_type)
    return dtype


def bits_of(data_type: int) -> int:
    narrow = _NARROW.fullmatch(TensorProto.DataType.Name(data_type))
    return int(narrow[1]) if narrow else 8 * numpy_dtype(data_type).itemsize


@dataclass(frozen=True)
class TensorData:
    """A tensor's ONNX type and shape, with its bytes or the file that holds them at ``offset``."""

    data_type: int
    shape: Shape
    place: bytes | Path
    offset: int = 0

    @classmethod
    def of(cls, array: ArrayLike, data_type: int) -> "TensorData":
        array = np.asarray(array).astype(numpy_dtype(data_type), copy=False)
        return cls(data_type, array.shape, array.tobytes())

    @property
    def nbytes(self) -> int:
        return packed_size(math.prod(self.shape), bits_of(self.data_type))

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Return a copy of the bytes from ``start`` to ``stop``."""
        size = (self.nbytes if stop is None else stop) - start
        if isinstance(self.place, bytes):
            return np.frombuffer(self.place, np.uint8, size, start).copy()
        with file_access("read", self.place):
            data = np.fromfile(self.place, np.uint8, size, offset=self.offset + start)
        if data.size < size:
            raise aq.FileFormatError(f"{self.place} became shorter while it was being read")
        return data

    def array(self) -> NDArray[Any]:
        return self.read().view(numpy_dtype(self.data_type)).reshape(self.shape)

    def rows(self, rows: range) -> NDArray[Any]:
        dtype, width = numpy_dtype(self.data_type), self.shape[-1:] if self.shape[1:] else ()
        step = dtype.itemsize * math.prod(width)
        data = self.read(rows.start * step, rows.stop * step)
        return data.view(dtype).reshape(len(rows), *width)


def locate(tensor: TensorProto, model: Path) -> TensorData:
    """Return where a numeric tensor's bytes are, and raise if any are missing."""
    shape = tuple(tensor.dims)
    if tensor.data_type not in helper.get_all_tensor_dtypes() or min(shape, default=0) < 0:
        raise aq.FileFormatError(f"type {tensor.data_type} with shape {shape} is not valid ONNX")
    if tensor.data_location == TensorProto.EXTERNAL:
        return _external(tensor, model)
    try:
        is_raw = tensor.HasField("raw_data")
        raw = tensor if is_raw else numpy_helper.from_array(numpy_helper.to_array(tensor))
    except ValueError as error:
        raise aq.FileFormatError(f"the tensor's values do not fill the shape {shape}") from error
    stored = TensorData(tensor.data_type, shape, data := raw.raw_data)
    _check_length(stored, str(len(data)))
    return stored


def _check_length(stored: TensorData, length: str | None) -> None:
    if length and length != str(stored.nbytes):
        raise aq.FileFormatError(
            f"the tensor has {length} bytes, and its shape needs {stored.nbytes}"
        )


def _external(tensor: TensorProto, model: Path) -> TensorData:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _data_file(entries.get("location", ""), model)
    offset, length = entries.get("offset") or "0", entries.get("length")
    if not re.fullmatch("[0-9]{1,20}", offset):
        raise aq.FileFormatError(f"the tensor's offset in {path} is {offset[:40]!r}")
    stored = TensorData(tensor.data_type, tuple(tensor.dims), path, int(offset))
    _check_length(stored, length)
    with file_access("read", path):
        size, end = path.stat().st_size, stored.offset + stored.nbytes
    if size < end:
        raise aq.FileFormatError(f"{path} is truncated: it has {size:,} bytes, not {end:,}")
    return stored


def _data_file(location: str, model: Path) -> Path:
    """Return the path of an external data file, and raise if it is outside the model's folder."""
    # In the Hub's cache, the model and its data are both symlinks into one other folder.
    folders = model.parent.resolve(), model.resolve().parent
    if (relative := within_folder(location)) and relative.parts:
        path = model.parent / relative
        if any(map(path.resolve().is_relative_to, folders)):
            return path
    raise aq.FileFormatError(f"the tensor's data is in {location!r}, outside the model's folder")
