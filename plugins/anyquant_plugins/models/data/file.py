"""Reads a corpus from a file in any of the supported formats, which may be gzipped."""

import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from anyquant import CalibrationError, FileFormatError
from anyquant.common.text_files import text_chunks
from anyquant.errors import file_access, naming
from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel
from anyquant_plugins.models.data.corpus import Corpus, further_count
from anyquant_plugins.models.data.csv_records import csv_records
from anyquant_plugins.models.data.json_records import at_least, json_records
from anyquant_plugins.models.data.parquet_records import parquet_records
from anyquant_plugins.models.data.records import Document, Located, documents_of

FileFormat = Literal["text", "json", "csv", "parquet"]

_FORMATS: dict[str, FileFormat] = {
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
_CHARACTERS_PER_TOKEN = 5  # This is only a first estimate.
_CHARACTERS_PER_PROMPT = 1 << 12
_SPARE_TOKENS = 64  # This is more tokens than any tokenizer appends to a text.


@dataclass(frozen=True)
class CorpusFile(Corpus):
    name: str
    path: Path
    format: FileFormat = "text"
    longest: int = _START  # Each text is cut to this many characters.
    piped: bytes | None = field(default=None, repr=False)  # A pipe is read once, and kept here.

    @property
    def has_records(self) -> bool:
        """Whether the file holds separate records rather than one continuous text."""
        return self.format != "text"

    @property
    def documents(self) -> Generator[Document, None, None]:
        """The documents that are not blank, read lazily."""
        with self._opened() as file:
            for place, record in self._records(file):
                with naming(f"{self.name}, {place}"):
                    documents = documents_of(record)
                for document in map(self._shortened, documents):
                    blank = not (document.strip() if isinstance(document, str) else document)
                    if not blank or self.is_cut(document):
                        yield document

    def is_cut(self, document: Document) -> bool:
        """Return whether the file may hold more of the document than was read."""
        return any(len(text) == self.longest for text in _texts(document))

    def samples(self, model: LanguageModel, count: int, length: int) -> list[Any]:
        if not model.takes_prompts:
            return super().samples(model, count, length)
        if len(prompts := self._prompts(count)) < count:
            raise CalibrationError(
                f"{self.name} has {len(prompts)} prompts, fewer than {count}; "
                f"pass --samples {len(prompts)}"
            )
        return model.prompt_samples(prompts)

    def further_samples(self, model: LanguageModel, count: int, length: int) -> list[Any]:
        if not model.takes_prompts:
            return super().further_samples(model, count, length)
        others = self._prompts(count + further_count(count))[count:]
        return model.prompt_samples(others) if others else []

    def _prompts(self, count: int) -> list[str]:
        """Return up to ``count`` of the first records, or of the lines of a plain text."""
        longer = replace(self, longest=max(self.longest, _CHARACTERS_PER_PROMPT * count))
        with closing(longer.documents) as documents:
            texts = (text for document in documents for text in _texts(document))
            lines = texts if self.has_records else (x for text in texts for x in text.splitlines())
            return list(islice(filter(str.strip, lines), count))

    def first_tokens(self, model: LanguageModel, count: int) -> list[int]:
        # Cutting a long document changes the tokens near the cut. So the cut moves twice as far
        # each time, until it lies beyond the wanted tokens and moving it no longer changes them.
        longest, earlier = max(self.longest, _CHARACTERS_PER_TOKEN * count), None
        while True:
            tokens, is_cut = replace(self, longest=longest)._tokens_until_cut(model, count)
            if not is_cut or tokens[:count] == earlier:
                return tokens[:count]
            earlier = tokens[:count] if len(tokens) >= count + _SPARE_TOKENS else None
            longest *= 2

    def _tokens_until_cut(self, model: LanguageModel, count: int) -> tuple[list[int], bool]:
        """Return the tokens up to ``count`` or the first cut document, and whether one was cut."""
        tokens: list[int] = []
        with closing(self.documents) as documents:
            for document in documents:
                with naming(self.name):
                    tokens += model.tokenize(document, closed=self.has_records)
                if self.is_cut(document) or len(tokens) >= count:
                    return tokens, self.is_cut(document)
        return tokens, False

    def fingerprint(self) -> str:
        """Return a value that changes when the file does, without reading the whole file."""
        if self.piped is not None:
            return hashlib.sha256(self.piped).hexdigest()
        with self._opened() as file:
            stat, start = self.path.stat(), hashlib.sha256(file.read(_START)).hexdigest()
        return f"{self.format} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {start}"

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
        return [("line 1", at_least(self.longest, chunks))]

    def _shortened(self, document: Document) -> Document:
        if isinstance(document, str):
            return document[: self.longest]
        return [{**message, "content": message["content"][: self.longest]} for message in document]

    def _detected_format(self) -> FileFormat:
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        with self._opened() as file:
            if _peek(file).startswith(_PARQUET_START):
                return "parquet"
            if _FORMATS.get(suffix) == "parquet":
                with open_regular(self.path):  # This raises a clear error for a Git LFS pointer.
                    return "parquet"
            if _RECORD_START.match(at_least(_START, text_chunks(file, self.path))):
                return "json"
        return _FORMATS.get(suffix, "text")


def read_corpus(name: str, path: Path) -> CorpusFile:
    """Find a file's format and check its first documents, so that a wrong file fails early."""
    with file_access("read", path):
        corpus = CorpusFile(name, path, piped=None if path.is_file() else path.read_bytes())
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
    return [document] if isinstance(document, str) else [message["content"] for message in document]


def _peek(file: io.BufferedIOBase) -> bytes:
    start = file.read(64)
    file.seek(0)
    return start
