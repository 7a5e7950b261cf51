"""Reads .npy and .npz files, whole or by rows, after checking their headers."""

import io
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

import anyquant as aq
from anyquant.errors import file_access, naming
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec, is_shape

_LONGEST_HEADER = 16384
_MAX_COMPRESSION_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
# A zip member's local header ends with the lengths of the name and extra field that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_COLUMNS_PER_MAP = 256


@dataclass(frozen=True)
class _NpyArray:
    """The layout of one array in the .npy format."""

    info: TensorInfo
    dtype: np.dtype[Any]
    fortran: bool
    start: int  # The offset of the data from the start of the header.

    @classmethod
    def parse(cls, name: str, file: IO[bytes], length: int) -> "_NpyArray":
        header = io.BytesIO(file.read(_LONGEST_HEADER))
        try:
            # Version 3 differs from 2 only in how it encodes the field names of structured dtypes.
            is_first = npy.read_magic(header)[0] == 1
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, fortran, dtype = read(header)
        except Exception as error:  # Parsing the header's literal can raise almost any error.
            raise aq.FileFormatError(f"the .npy header is truncated or invalid: {error}") from None
        if not is_shape(list(shape)):
            raise aq.FileFormatError(f"the shape {shape} is not that of any array")
        try:
            expected = header.tell() + ArraySpec(dtype.name, shape).nbytes
        except aq.DTypeError:
            kind = (
                "Python objects, which are never unpickled" if dtype.hasobject else f"dtype {dtype}"
            )
            raise aq.FileFormatError(
                f"the array holds {kind}; save plain numbers instead"
            ) from None
        if expected != length:
            state = "is truncated" if expected > length else "has trailing bytes"
            raise aq.FileFormatError(
                f"the array {state}: its header describes {expected:,} bytes, but it has {length:,}"
            )
        reordered = fortran and sum(size > 1 for size in shape) > 1
        return cls(TensorInfo(name, shape, dtype.name), dtype, reordered, header.tell())

    def whole(self, file: IO[bytes]) -> NDArray[Any]:
        return np.asarray(npy.read_array(file), self.info.dtype, order="C")

    def streamed(self, file: IO[bytes], rows: range) -> NDArray[Any]:
        """Read some rows of an array in C order from a zip member."""
        row = self.info.first_rows(1).nbytes
        file.seek(self.start + rows.start * row)
        values = np.frombuffer(file.read(len(rows) * row), self.dtype)
        return values.astype(self.info.dtype).reshape(self.info.first_rows(len(rows)).shape)

    def mapped(self, path: Path, rows: range, base: int = 0) -> NDArray[Any]:
        """Read some rows from a file whose .npy header is at ``base``."""
        values = np.empty(self.info.first_rows(len(rows)).shape, self.info.dtype)
        offset = base + self.start
        if values.size and not self.fortran:
            offset += self.info.first_rows(rows.start).nbytes
            values[...] = np.memmap(path, self.dtype, "r", offset, values.shape)
        elif values.size:
            index = np.unravel_index(np.arange(rows.start, rows.stop), self.info.shape[:-1])
            # Each column touches pages of its own, which stay resident as long as they are mapped.
            for first in range(0, values.shape[1], _COLUMNS_PER_MAP):
                array = np.memmap(path, self.dtype, "r", offset, self.info.shape, "F")
                columns = slice(first, first + _COLUMNS_PER_MAP)
                values[:, columns] = array[..., columns][index]
        return values


@contextmanager
def _reading(path: Path, subject: str = "") -> Iterator[None]:
    with file_access("read", path), naming(str(path)), naming(subject):
        try:
            yield
        except aq.AnyquantError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
            raise aq.FileFormatError(f"the file is truncated or damaged: {error}") from None


class NpyFile:
    """An .npy file, whose one array is named after the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(path), path.open("rb") as file:
            self._array = _NpyArray.parse(path.stem, file, path.stat().st_size)
        self.tensors = {path.stem: self._array.info}

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        with _reading(self.path), self.path.open("rb") as file:
            return self._array.whole(file) if rows is None else self._array.mapped(self.path, rows)


class NpzFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, tuple[zipfile.ZipInfo, _NpyArray]] = {}
        self._lock = threading.Lock()
        self._current: tuple[str, IO[bytes] | NDArray[Any]] | None = None
        with _reading(path):
            self._archive = zipfile.ZipFile(path)
        for member in self._archive.infolist():
            if not member.is_dir():
                with _reading(path, member.filename.removesuffix(".npy")):
                    self._add(member)
        self.tensors = {name: stored.info for name, (_, stored) in self._members.items()}

    def _add(self, member: zipfile.ZipInfo) -> None:
        name = member.filename.removesuffix(".npy")
        ratio = _MAX_COMPRESSION_RATIO.get(member.compress_type)
        if name in self._members:
            raise aq.FileFormatError("the array is in the archive twice")
        if ratio is None:
            raise aq.FileFormatError("the array is compressed in a way that NumPy does not write")
        room = min(member.compress_size, self.path.stat().st_size - member.header_offset)
        if member.file_size > room * ratio:
            raise aq.FileFormatError(f"{member.file_size:,} bytes cannot come from {room:,}")
        with self._archive.open(member) as file:
            self._members[name] = member, _NpyArray.parse(name, file, member.file_size)

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        member, stored = self._members[name]
        with self._lock, _reading(self.path, name):
            if rows is None:
                return self._whole(name)
            if member.compress_type == zipfile.ZIP_STORED:
                with self.path.open("rb") as file:
                    file.seek(member.header_offset)
                    skipped = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                    return stored.mapped(self.path, rows, file.tell() + skipped)
            # A compressed stream is only fast to read forward, so it stays open for the next rows.
            if self._current is None or self._current[0] != name:
                self._current = None
                opened = self._whole(name) if stored.fortran else self._archive.open(member)
                self._current = name, opened
            held = self._current[1]
            if isinstance(held, np.ndarray):
                return held.reshape(stored.info.rows, held.shape[-1])[rows.start : rows.stop].copy()
            return stored.streamed(held, rows)

    def batches(self, name: str, count: int) -> Iterator[NDArray[Any]]:
        """Yield an array as ``count`` equal runs of rows. One in Fortran order is held whole."""
        member, stored = self._members[name]
        step = stored.info.rows // count
        with _reading(self.path, name), self._archive.open(member) as file:
            if stored.fortran:
                yield from np.split(stored.whole(file), count)
                return
            for number in range(count):
                yield stored.streamed(file, range(number * step, (number + 1) * step))

    def close(self) -> None:
        self._archive.close()

    def _whole(self, name: str) -> NDArray[Any]:
        member, stored = self._members[name]
        with self._archive.open(member) as file:
            return stored.whole(file)
