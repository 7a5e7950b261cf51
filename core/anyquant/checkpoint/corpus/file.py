"""A file of documents in any of the formats, gzipped or not."""

import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from anyquant.checkpoint.corpus.csv_records import csv_records
from anyquant.checkpoint.corpus.json_records import json_records
from anyquant.checkpoint.corpus.parquet_records import parquet_records
from anyquant.checkpoint.corpus.records import Document, Located, document_of
from anyquant.common.text_files import check_not_pointer, text_chunks, user_path
from anyquant.errors import FileFormatError, OptionError, file_access, naming

Format = Literal["text", "json", "csv", "parquet"]

_FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_GZIP_START = b"\x1f\x8b"
_PARQUET_START = b"PAR1\x15"
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# This much of a file is checked before any model is opened, in characters or bytes.
_START = 1 << 16


@dataclass(frozen=True)
class Corpus:
    name: str
    path: Path
    format: Format = "text"
    longest: int = _START  # each text is cut to this many characters
    piped: bytes | None = field(default=None, repr=False)  # a pipe can be read only once

    @property
    def has_records(self) -> bool:
        """If not, the file is one running text."""
        return self.format != "text"

    @property
    def documents(self) -> Generator[Document, None, None]:
        """The documents that are not blank, each read when it is asked for."""
        with self._opened() as file:
            for place, record in self._records(file):
                with naming(f"{self.name}, {place}"):
                    document = self._shortened(document_of(record))
                blank = not (document.strip() if isinstance(document, str) else document)
                if not blank or self.is_cut(document):
                    yield document

    def is_cut(self, document: Document) -> bool:
        """Whether the file may hold more of the document than was read."""
        return any(len(text) == self.longest for text in _texts(document))

    def fingerprint(self) -> str:
        """A value that changes when the file does, found without reading all of the file."""
        if self.piped is not None:
            return hashlib.sha256(self.piped).hexdigest()
        with self._opened() as file:
            found, start = self.path.stat(), hashlib.sha256(file.read(_START)).hexdigest()
        return f"{self.format} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {start}"

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedIOBase]:
        with (
            file_access("read", self.path),
            self.path.open("rb") if self.piped is None else io.BytesIO(self.piped) as file,
        ):
            try:
                yield gzip.GzipFile(fileobj=file) if _peek(file).startswith(_GZIP_START) else file
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise FileFormatError(f"{self.name} is a damaged gzip file: {error}") from None

    def _records(self, file: io.BufferedIOBase) -> Iterable[Located]:
        if self.format == "parquet":
            return parquet_records(file, self.name)
        chunks = text_chunks(file, self.path)
        if self.format == "json":
            return json_records(chunks, self.name, self.longest)
        if self.format == "csv":
            return csv_records(chunks, self.name)
        return [("line 1", _at_least(self.longest, chunks))]

    def _shortened(self, document: Document) -> Document:
        if isinstance(document, str):
            return document[: self.longest]
        return [{**each, "content": each["content"][: self.longest]} for each in document]

    def _detected_format(self) -> Format:
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        with self._opened() as file:
            check_not_pointer(self.path, start := _peek(file))
            if start.startswith(_PARQUET_START) or _FORMATS.get(suffix) == "parquet":
                return "parquet"
            if _RECORD_START.match(_at_least(_START, text_chunks(file, self.path))):
                return "json"
        return _FORMATS.get(suffix, "text")


def read_corpus(file: str | os.PathLike[str]) -> Corpus:
    """Find a file's format and check its first documents, so that a wrong file fails early."""
    if not isinstance(file, str | os.PathLike):
        raise OptionError(f"expected the path of a text file, not a {type(file).__name__}")
    path = user_path(file)
    with file_access("read", path):
        corpus = Corpus(os.fspath(file), path, piped=None if path.is_file() else path.read_bytes())
    corpus, checked = replace(corpus, format=corpus._detected_format()), 0
    with closing(corpus.documents) as documents:
        for document in documents:
            checked += 1 + sum(map(len, _texts(document)))
            if checked >= _START:
                break
    if not checked:
        raise FileFormatError(f"{corpus.name} holds no text")
    return corpus


def _texts(document: Document) -> list[str]:
    return [document] if isinstance(document, str) else [each["content"] for each in document]


def _peek(file: io.BufferedIOBase) -> bytes:
    start = file.read(64)
    file.seek(0)
    return start


def _at_least(length: int, chunks: Iterator[str]) -> str:
    text = io.StringIO()
    while text.tell() < length and (chunk := next(chunks, None)) is not None:
        text.write(chunk)
    return text.getvalue()
