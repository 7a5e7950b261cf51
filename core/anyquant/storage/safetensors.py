"""Reads and lays out a safetensors file, one tensor at a time."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from anyquant.common.arrays import Array, Shape, dtype_name
from anyquant.common.options import is_integer
from anyquant.dispatch.lookup import host
from anyquant.errors import DTypeError, FileFormatError, OptionError, file_access
from anyquant.storage.json_text import LARGEST_TEXT, parse_object
from anyquant.storage.regular_files import map_file, open_regular
from anyquant.storage.spans import FileLayout, Span

_METADATA = "__metadata__"
_MOST_AXES = 32

# name: (safetensors tag, bytes per element)
_DTYPES = {
    "bool": ("BOOL", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "bfloat16": ("BF16", 2),
    "complex64": ("C64", 8),
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_NAMES = {tag: name for name, (tag, _) in _DTYPES.items()}


class ArraySpec(NamedTuple):
    """The name of an array's dtype, and its shape."""

    dtype: str
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> "ArraySpec":
        """Return the spec of an array."""
        return cls(dtype_name(array.dtype), tuple(array.shape))

    @property
    def itemsize(self) -> int:
        """The bytes per element. A dtype that safetensors lacks raises ``DTypeError``."""
        if self.dtype not in _DTYPES:
            raise DTypeError(f"safetensors cannot hold dtype {self.dtype}")
        return _DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        """The size of the array in bytes."""
        return math.prod(self.shape) * self.itemsize


def is_shape(value: Any) -> bool:
    """Return whether a value parsed from JSON is a valid array shape, of a plausible size."""
    return (
        isinstance(value, list)
        and len(value) <= _MOST_AXES
        and all(is_integer(length) and length >= 0 for length in value)
        and math.prod(max(length, 1) for length in value) < 2**59
    )


def _parse_header(data: bytes, what: str) -> dict[str, Any]:
    try:
        return parse_object(data.decode(), what)
    except UnicodeDecodeError as error:
        raise FileFormatError(f"{what} is not valid JSON: {error}") from None


def _is_unicode(name: str) -> bool:
    """Return whether a name has no lone surrogates, which JSON allows and other readers refuse."""
    return name.isascii() or name.encode(errors="replace").decode() == name


class SafetensorsFile:
    """A safetensors file. Its header is checked at once, and its tensors are read on demand."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_regular(path) as file:
            self.size = path.stat().st_size
            start = file.read(64)
            length = int.from_bytes(start[:8], "little")
            self._check_start(start, length)
            file.seek(8)
            header = _parse_header(file.read(length), f"the header of {path}")
        if (metadata := header.pop(_METADATA, None)) is None:
            metadata = {}
        if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
            raise FileFormatError(f"{path}: its metadata must map names to strings")
        self.metadata: dict[str, str] = metadata
        self.specs: dict[str, ArraySpec] = {}
        self._offsets: dict[str, int] = {}

        position = 0
        for begin, end, name, spec in sorted(self._entry(*item) for item in header.items()):
            if begin != position:
                raise FileFormatError(f"{path}: tensor {name!r} overlaps another or follows a gap")
            self.specs[name], self._offsets[name], position = spec, 8 + length + begin, end
        if (expected := 8 + length + position) != self.size:
            state = "is truncated" if expected > self.size else "has trailing bytes"
            raise FileFormatError(
                f"{path} {state}: its header describes {expected:,} bytes, but it has "
                f"{self.size:,}; copy or download it again"
            )

    def _check_start(self, start: bytes, length: int) -> None:
        # A text file could have a brace at byte 8, but not the zero high byte of a header length.
        if start[8:9] != b"{" or start[7]:
            problem = "is not a safetensors file" if start else "is empty"
        elif length > LARGEST_TEXT:
            problem = f"claims a header of {length:,} bytes; one over 100 MB is refused"
        elif 8 + length > self.size:
            problem = "is truncated within its header; copy or download it again"
        else:
            return
        raise FileFormatError(f"{self.path} {problem}")

    def _entry(self, name: str, entry: Any) -> tuple[int, int, str, ArraySpec]:
        if not _is_unicode(name):
            raise FileFormatError(f"{self.path}: the tensor name {name!r} is not Unicode text")
        match entry:
            case {"dtype": str(tag), "shape": shape, "data_offsets": [begin, end]}:
                if tag not in _NAMES:
                    raise FileFormatError(f"{self.path}: tensor {name!r} has unknown dtype {tag!r}")
                if is_shape(shape) and is_integer(begin) and is_integer(end):
                    spec = ArraySpec(_NAMES[tag], tuple(shape))
                    if spec.nbytes == end - begin:
                        return begin, end, name, spec
        raise FileFormatError(f"{self.path}: tensor {name!r} has no consistent shape and offsets")

    def mapped(self) -> Callable[[str], Array]:
        """Map the file, and return a function that views one of its arrays."""
        memory = map_file(self.path, self.size)

        def view(name: str) -> Array:
            start, spec = self._offsets[name], self.specs[name]
            return host().from_buffer(memory[start : start + spec.nbytes], *spec)

        return view

    def read(self, name: str, rows: range | None = None) -> Array:
        """Read an array, or only the given ``rows``, counted as in ``TensorInfo.rows``."""
        spec, offset = self.specs[name], self._offsets[name]
        if rows is not None:
            row = ArraySpec(spec.dtype, spec.shape[1:][-1:])
            spec = ArraySpec(spec.dtype, (len(rows), *row.shape))
            offset += rows.start * row.nbytes
        buffer = host().new_buffer(spec.nbytes)
        with file_access("read", self.path), self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer):
                raise FileFormatError(f"{self.path} was truncated while it was being read")
        return host().from_buffer(buffer, *spec)


def safetensors_layout(
    tensors: Mapping[str, Mapping[str, ArraySpec]], metadata: Mapping[str, str]
) -> FileLayout:
    """Lay out a safetensors file, given the arrays that store each tensor."""
    specs = {name: spec for arrays in tensors.values() for name, spec in arrays.items()}
    if _METADATA in specs:
        raise OptionError(f"safetensors reserves the name {_METADATA!r}; rename that tensor")
    if broken := [name for name in specs if not _is_unicode(name)]:
        raise OptionError(f"the name {broken[0]!r} is not Unicode text; rename that tensor")
    header: dict[str, Any] = {_METADATA: dict(metadata)}
    offsets, position = {}, 0
    # The widest dtypes go first, because memory mapping needs alignment and padding is not allowed.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].itemsize):
        offsets[name], position = position, position + spec.nbytes
        header[name] = {
            "dtype": _DTYPES[spec.dtype][0],
            "shape": list(spec.shape),
            "data_offsets": [offsets[name], position],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    spans = {
        tensor: [Span(len(head) + offsets[name], spec.nbytes) for name, spec in arrays.items()]
        for tensor, arrays in tensors.items()
    }
    return FileLayout(head, spans)
