"""Writes files whose layout is fixed in advance, so that tensors can arrive in any order."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.lookup import host
from anyquant.errors import PluginError, file_access


class Span(NamedTuple):
    """A range of bytes in a file: its ``offset`` from the start of the file, and its ``size``."""

    offset: int
    size: int


@dataclass(frozen=True)
class FileLayout:
    """The position of everything in an output file. Bytes that it does not cover are zero.

    Attributes:
        head: the bytes at the start of the file, or the path of a file to copy them from.
        spans: for each tensor, in the plan's order, one span per array that stores it.
        alignment: the file is padded to a multiple of this many bytes.
    """

    head: bytes | Path
    spans: Mapping[str, Sequence[Span]] = field(default_factory=dict)
    alignment: int = 1

    @property
    def size(self) -> int:
        """The length of the file in bytes."""
        ends = (span.offset + span.size for spans in self.spans.values() for span in spans)
        head = self.head.stat().st_size if isinstance(self.head, Path) else len(self.head)
        end = max(ends, default=head)
        return end + -end % self.alignment

    def write_head(self, file: BinaryIO) -> None:
        """Write ``head`` at the current position of ``file``."""
        if isinstance(self.head, Path):
            with file_access("copy", self.head), self.head.open("rb") as original:
                shutil.copyfileobj(original, file)
        else:
            file.write(self.head)


class Columns(NamedTuple):
    """The next columns of a stored matrix, in a format that stores a tensor's rows as columns."""

    matrix: Array


class SpanWriter:
    """Writes one tensor's arrays into their spans, whole or in consecutive pieces."""

    def __init__(self, file: BinaryIO, name: str, spans: Sequence[Span]) -> None:
        self._file, self._name, self._spans = file, name, spans
        self._filled = [0] * len(spans)
        self._matrices: dict[int, tuple[Array, int]] = {}

    def append(self, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self._spans):
            raise PluginError(f"{self._name!r} arrived as other arrays than were announced")
        for number, (span, array) in enumerate(zip(self._spans, arrays, strict=True)):
            if isinstance(array, Columns) and (array := self._joined(number, array)) is None:
                continue
            data = memoryview(host().to_buffer(host().adopt(array)))
            filled = self._filled[number]
            if filled == span.size == data.nbytes:  # A tensor's one scale comes with every piece.
                continue
            if filled + data.nbytes > span.size:
                raise PluginError(f"{self._name!r} arrived with more bytes than were announced")
            self._file.seek(span.offset + filled)
            self._file.write(data)
            self._filled[number] += data.nbytes

    def _joined(self, number: int, columns: Columns) -> Array | None:
        """Return the matrix once it is whole. Writing columns as they come takes many seeks."""
        piece, size = columns.matrix, self._spans[number].size
        if piece.nbytes == size:
            return piece
        height, width = piece.shape
        if number not in self._matrices:
            shape = height, size * width // piece.nbytes
            self._matrices[number] = namespace(piece).empty(shape, dtype=piece.dtype), 0
        matrix, start = self._matrices[number]
        matrix[:, start : start + width] = piece
        self._matrices[number] = matrix, start + width
        return self._matrices.pop(number)[0] if start + width == matrix.shape[1] else None

    def check_full(self) -> None:
        if self._filled != [span.size for span in self._spans]:
            raise PluginError(f"{self._name!r} arrived with fewer bytes than were announced")


def write_file(
    path: Path, layout: FileLayout, tensors: Iterable[tuple[str, Sequence[Array]]]
) -> None:
    """Write a complete file from tensors that each arrive in one piece."""
    missing = dict(layout.spans)
    with path.open("wb") as file:
        layout.write_head(file)
        for name, arrays in tensors:
            if name not in missing:
                raise PluginError(f"{name!r} arrived unannounced")
            writer = SpanWriter(file, name, missing.pop(name))
            writer.append(arrays)
            writer.check_full()
        file.truncate(layout.size)
    if missing:
        raise PluginError(f"{next(iter(missing))!r} was announced but never written")
