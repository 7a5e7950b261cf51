"""Files whose every byte has its place before any is written."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

from anyquant.common.arrays import Array
from anyquant.dispatch.selection import host
from anyquant.errors import PluginError, file_access


class Span(NamedTuple):
    """Bytes of a file, counted from its start."""

    offset: int
    size: int


@dataclass(frozen=True)
class FileLayout:
    """A file: its first bytes, each tensor's spans in the plan's order, and zeros elsewhere.

    A path as ``head`` stands for that file's bytes.
    """

    head: bytes | Path
    spans: Mapping[str, Sequence[Span]] = field(default_factory=dict)
    alignment: int = 1  # of its length

    @property
    def size(self) -> int:
        ends = (span.offset + span.size for spans in self.spans.values() for span in spans)
        head = self.head.stat().st_size if isinstance(self.head, Path) else len(self.head)
        end = max(ends, default=head)
        return end + -end % self.alignment

    def write_head(self, file: BinaryIO) -> None:
        if isinstance(self.head, Path):
            with file_access("copy", self.head), self.head.open("rb") as original:
                shutil.copyfileobj(original, file)
        else:
            file.write(self.head)


class SpanWriter:
    """Appends to the spans of one tensor."""

    def __init__(self, file: BinaryIO, name: str, spans: Sequence[Span]) -> None:
        self._file, self._name, self._spans = file, name, spans
        self._filled = [0] * len(spans)

    def append(self, arrays: Sequence[Array]) -> None:
        if len(arrays) != len(self._spans):
            raise PluginError(f"{self._name!r} arrived as other arrays than were announced")
        for number, (span, array) in enumerate(zip(self._spans, arrays, strict=True)):
            data = memoryview(host().to_buffer(host().adopt(array)))
            filled = self._filled[number]
            if filled == span.size == data.nbytes:
                continue
            if filled + data.nbytes > span.size:
                raise PluginError(f"{self._name!r} arrived with more bytes than were announced")
            self._file.seek(span.offset + filled)
            self._file.write(data)
            self._filled[number] += data.nbytes

    def check_full(self) -> None:
        if self._filled != [span.size for span in self._spans]:
            raise PluginError(f"{self._name!r} arrived with fewer bytes than were announced")


def write_file(
    path: Path, layout: FileLayout, tensors: Iterable[tuple[str, Sequence[Array]]]
) -> None:
    """Write a whole file from whole tensors."""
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
