"""Parses a GGUF file's header, and checks it against the file's length.

The gguf package's reader is not used: it trusts every count, and makes an array for each token.
"""

import math
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from anyquant import FileFormatError
from anyquant.common.arrays import Shape
from anyquant.storage.regular_files import open_regular
from anyquant.storage.spans import Span
from anyquant_plugins.models.formats.detection import GGUF_MAGIC

_VERSIONS = (2, 3)
_MOST_AXES = 4
_MOST_NESTING = 8
_MOST_ENTRIES = 2**20
_LONGEST_NAME = 2**16
_LARGEST_HEADER = 2**28
_NUMBERS = {
    GGUFValueType[f"{sign}INT{bits}"]: struct.Struct(f"<{code.upper() if sign else code}")
    for sign in ("", "U")
    for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))
} | {
    GGUFValueType.BOOL: struct.Struct("<?"),
    GGUFValueType.FLOAT32: struct.Struct("<f"),
    GGUFValueType.FLOAT64: struct.Struct("<d"),
}
_INT, _LONG = _NUMBERS[GGUFValueType.UINT32], _NUMBERS[GGUFValueType.UINT64]
_AGAIN = "copy or download it again"


class GgufTensor(NamedTuple):
    """A tensor in a GGUF file. ``type`` is ggml's name in lower case; ``shape`` is in C order."""

    type: str
    shape: Shape

    def bytes_for(self, values: int) -> int:
        block, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type.upper()]]
        return int(values // block * size)

    @property
    def nbytes(self) -> int:
        return self.bytes_for(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    entries: dict[str, Span]  # The bytes of each metadata entry, including its key.
    alignment: int
    tensors: dict[str, GgufTensor]
    offsets: dict[str, int]  # These count from the start of the file.
    file_size: int
    numbers: dict[str, Any]  # The values of the numeric entries. Those of the others are None.

    def has_file_type_in(self, key: str) -> bool:
        """Return whether the key repeats the file's type. llama-quantize changes only the type."""
        return bool(self.numbers.get(key, -1) == self.numbers.get(Keys.General.FILE_TYPE))


def parse_header(path: Path) -> Header:
    with open_regular(path) as file:
        return _Parser(path, file).header()


def read_values(path: Path, header: Header, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Return these metadata values or else all, with texts decoded and arrays as lists."""
    with open_regular(path) as file:
        parser = _Parser(path, file)
        keys = header.entries if keys is None else keys
        return {key: parser.value_at(header.entries[key], key) for key in keys}


def read_span(path: Path, span: Span) -> bytearray:
    buffer = bytearray(span.size)
    with open_regular(path) as file:
        file.seek(span.offset)
        if file.readinto(buffer) != span.size:
            raise FileFormatError(f"{path} was truncated while it was being read")
    return buffer


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size, self._position = os.fstat(file.fileno()).st_size, 0

    def header(self) -> Header:
        self._check_start()
        tensor_count, entry_count = self._count("tensors"), self._count("metadata entries")
        entries, numbers = {}, {}
        for _ in range(entry_count):
            start, key = self._position, self._name()
            if key in entries:
                self._fail(f"has the key {key!r} twice")
            numbers[key] = self._value(self._number(_INT), key)
            entries[key] = Span(start, self._position - start)
        alignment = numbers.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            self._fail("has an alignment that is not a power of two")

        tensors, offsets = {}, {}
        for _ in range(tensor_count):
            if (name := self._name()) in tensors:
                self._fail(f"has the tensor {name!r} twice")
            tensors[name], offsets[name] = self._tensor(name), self._number(_LONG)
        start = self._position + -self._position % alignment
        offsets = {name: start + offset for name, offset in offsets.items()}
        self._check_places(tensors, offsets, alignment)
        return Header(entries, alignment, tensors, offsets, self._size, numbers)

    def value_at(self, entry: Span, key: str) -> Any:
        self._position = self._file.seek(entry.offset)
        self._name()
        return self._whole(self._number(_INT), key)

    def _whole(self, kind: int, key: str) -> Any:
        """Read a value that ``header`` has already checked."""
        if kind == GGUFValueType.STRING:
            return self._take(self._number(_LONG)).decode(errors="replace")
        if kind != GGUFValueType.ARRAY:
            return self._value(kind, key)
        inner, count = self._number(_INT), self._number(_LONG)
        return [self._whole(inner, key) for _ in range(count)]

    def _check_start(self) -> None:
        start = self._file.read(32)
        if not start.startswith(GGUF_MAGIC):
            self._fail("is not a GGUF file" if start else "is empty")
        self._position = self._file.seek(len(GGUF_MAGIC))
        version = self._take(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            self._fail("is big-endian; convert it with `gguf-convert-endian FILE little`")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            self._fail(f"is GGUF version {number}, and anyquant reads versions 2 and 3")

    def _value(self, kind: int, key: str, depth: int = 0) -> Any:
        """Read and return a numeric value. Skip a string or an array, and return None."""
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == GGUFValueType.STRING:
            self._skip(self._number(_LONG))
        elif kind != GGUFValueType.ARRAY:
            self._fail(f"is damaged: {key!r} has the unknown value type {kind}")
        elif depth == _MOST_NESTING:
            self._fail(f"is damaged: {key!r} nests more than {depth} arrays")
        else:
            inner, count = self._number(_INT), self._number(_LONG)
            if inner in _NUMBERS:
                self._skip(count * _NUMBERS[inner].size)
            else:
                self._check_room(count * _LONG.size)
                for _ in range(count):
                    self._value(inner, key, depth + 1)
        return None

    def _tensor(self, name: str) -> GgufTensor:
        if (axes := self._number(_INT)) > _MOST_AXES:
            self._fail(f"is damaged: tensor {name!r} has {axes} axes")
        shape = tuple(self._number(_LONG) for _ in range(axes))[::-1]
        if (kind := self._number(_INT)) not in GGML_QUANT_SIZES:
            self._fail(f"has tensor {name!r} of type {kind}, unknown to the installed gguf package")
        stored = GgufTensor(GGMLQuantizationType(kind).name.lower(), shape)
        too_large = math.prod(max(length, 1) for length in shape) >= 2**59
        if too_large or (shape or (1,))[-1] % GGML_QUANT_SIZES[kind][0]:
            self._fail(f"is damaged: tensor {name!r} of {stored.type} cannot have shape {shape}")
        return stored

    def _check_places(
        self, tensors: dict[str, GgufTensor], offsets: dict[str, int], alignment: int
    ) -> None:
        end = 0
        for offset, size, name in sorted((offsets[n], t.nbytes, n) for n, t in tensors.items()):
            if offset < end or offset % alignment:
                self._fail(f"is damaged: tensor {name!r} overlaps another or is not aligned")
            if (end := offset + size) > self._size:
                self._fail(
                    f"is truncated: tensor {name!r} ends at byte {end:,} of {self._size:,}; "
                    + _AGAIN
                )

    def _count(self, what: str) -> int:
        count = self._number(_LONG)
        if count > _MOST_ENTRIES:
            self._fail(f"is damaged: it claims {count:,} {what}")
        return int(count)

    def _name(self) -> str:
        if (length := self._number(_LONG)) > _LONGEST_NAME:
            self._fail(f"is damaged: it has a name of {length:,} bytes")
        try:
            return self._take(length).decode()
        except UnicodeDecodeError:
            self._fail(f"is damaged: the name before byte {self._position:,} is not UTF-8")

    def _number(self, kind: struct.Struct) -> Any:
        return kind.unpack(self._take(kind.size))[0]

    def _take(self, size: int) -> bytes:
        self._check_room(size)
        self._position += size
        return self._file.read(size)

    def _skip(self, size: int) -> None:
        self._check_room(size)
        self._position = self._file.seek(self._position + size)

    def _check_room(self, size: int) -> None:
        if self._position + size > _LARGEST_HEADER:
            self._fail(f"is damaged: its header claims more than {_LARGEST_HEADER:,} bytes")
        if self._position + size > self._size:
            self._fail(f"is truncated within its header; {_AGAIN}")

    def _fail(self, problem: str) -> NoReturn:
        raise FileFormatError(f"{self._path} {problem}") from None
