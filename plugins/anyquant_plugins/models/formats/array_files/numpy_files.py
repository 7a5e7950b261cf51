"""Reads .npy and .npz files, whole or by rows. NumPy itself parses only their headers."""

import io
import math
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
from numpy.typing import NDArray

import anyquant as aq
from anyquant.errors import file_access, naming
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec, is_shape

_LONGEST_HEADER = 16384
_HEADER_READERS = {
    1: np.lib.format.read_array_header_1_0,
    2: np.lib.format.read_array_header_2_0,
    # Version 3 differs only in how it encodes the field names of structured dtypes.
    3: np.lib.format.read_array_header_2_0,
}
_MAX_COMPRESSION_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
# A zip member's local header ends with the lengths of the name and extra field that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")
_STEP = 1 << 22


@dataclass(frozen=True)
class _Stored:
    """The layout of one array in the .npy format."""

    info: TensorInfo
    dtype: np.dtype[Any]
    fortran: bool
    start: int  # The offset of the data from the start of the header.

    @classmethod
    def parse(cls, name: str, file: IO[bytes], length: int) -> "_Stored":
        header = io.BytesIO(file.read(_LONGEST_HEADER))
        try:
            shape, fortran, dtype = _HEADER_READERS[np.lib.format.read_magic(header)[0]](header)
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

    def read(self, file: IO[bytes], rows: range | None, base: int = 0) -> NDArray[Any]:
        """Read the array, or some of its rows, from a file whose .npy header is at ``base``."""
        shape = self.info.shape
        row = shape[1:][-1:]

        def values(first: int, count: int) -> NDArray[Any]:
            file.seek(base + self.start + first * self.dtype.itemsize)
            return _read_values(file, self.dtype, count)

        if rows is None:
            whole = values(0, self.info.size).reshape(shape, order="F" if self.fortran else "C")
            return np.asarray(whole, order="C")
        width = math.prod(row)
        if not self.fortran or not len(rows) * width:
            return values(rows.start * width, len(rows) * width).reshape(len(rows), *row)
        indices = np.unravel_index(np.arange(rows.start, rows.stop), shape[:-1])
        places = np.ravel_multi_index(indices, shape[:-1], order="F")
        first, last, height = int(places.min()), int(places.max()), self.info.rows
        columns = np.empty((width, len(rows)), self.info.dtype)
        for column in range(width):
            columns[column] = values(column * height + first, last + 1 - first)[places - first]
        return np.ascontiguousarray(columns.T)


def _read_values(file: IO[bytes], dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    data = np.empty(count * dtype.itemsize, np.uint8)
    for start in range(0, len(data), _STEP):  # Small steps bound the copy that zipfile makes.
        piece = data[start : start + _STEP]
        if file.readinto(piece.data) != len(piece):  # type: ignore[attr-defined]
            raise aq.FileFormatError("the file ends before the array's data does")
    values = data.view(dtype)
    return values if dtype.isnative else values.byteswap(inplace=True).view(dtype.newbyteorder())


class NpyFile:
    """An .npy file, whose one array is named after the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self._stored = _Stored.parse(path.stem, file, path.stat().st_size)
        self.tensors = {path.stem: self._stored.info}

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with file_access("read", self.path), naming(str(self.path)), self.path.open("rb") as file:
            yield file

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        with self._opened() as file:
            return self._stored.read(file, rows)


class NpzFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[str, tuple[zipfile.ZipInfo, _Stored]] = {}
        self._lock = threading.Lock()
        self._current: tuple[str, IO[bytes] | NDArray[Any]] | None = None
        with self._reading(str(path)):
            self._archive = zipfile.ZipFile(path)
        for member in self._archive.infolist():
            if not member.is_dir():
                with self._reading(f"{path}: {member.filename!r}"):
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
            self._members[name] = member, _Stored.parse(name, file, member.file_size)

    @contextmanager
    def _reading(self, subject: str) -> Iterator[None]:
        with file_access("read", self.path), naming(subject):
            try:
                yield
            except aq.AnyquantError:
                raise
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
                raise aq.FileFormatError(f"the archive is truncated or damaged: {error}") from None

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        member, stored = self._members[name]
        with self._lock, self._reading(f"{self.path}: {member.filename!r}"):
            if rows is None:
                return self._whole(name)
            if member.compress_type == zipfile.ZIP_STORED:
                with self.path.open("rb") as file:
                    file.seek(member.header_offset)
                    skipped = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                    return stored.read(file, rows, file.tell() + skipped)
            # A compressed stream is only fast to read forward, so it stays open for the next rows.
            if self._current is None or self._current[0] != name:
                self._current = None
                opened = self._whole(name) if stored.fortran else self._archive.open(member)
                self._current = name, opened
            held = self._current[1]
            if isinstance(held, np.ndarray):
                return held.reshape(stored.info.rows, held.shape[-1])[rows.start : rows.stop].copy()
            return stored.read(held, rows)

    def _whole(self, name: str) -> NDArray[Any]:
        member, stored = self._members[name]
        with self._archive.open(member) as file:
            return stored.read(file, None)
