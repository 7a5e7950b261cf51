"""Reads the rows of a CSV file as records, keyed by the header's column names."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from anyquant import FileFormatError
from anyquant_plugins.files.corpora.records import CHAT_KEYS, Located, field_name, names_a_document

# NUL is tried first, so that the unquoted text of a single column may hold any other delimiter.
_DELIMITERS = ("\0", ",", ";", "\t", "|")
_LINES_SEARCHED = 20  # Titles and empty rows may come before the header.
_LONGEST_CELL = 2**31 - 1


def csv_records(chunks: Iterator[str], name: str) -> Iterator[Located]:
    lines = _lines(chunks)
    header_line, separator, header = _header(lines, name)
    # Spaces before a cell belong to its text, unless the header has them too.
    spaced = separator.endswith(" ")
    reader = csv.reader(lines, delimiter=separator[0], skipinitialspace=spaced, strict=True)
    while True:
        place = f"line {header_line + reader.line_num + 1}"
        try:
            if (row := _next_row(reader)) is None:
                return
            if "".join(row).strip() and row != header:  # Concatenated files repeat the header.
                yield place, _record(header, row)
        except csv.Error as error:
            raise FileFormatError(f"{name}, {place}: the row cannot be read: {error}") from None


def _header(lines: Iterator[str], name: str) -> tuple[int, str, list[str]]:
    """Return the number, separator and cells of the first line that names a text column."""
    first = ""
    for number, line in enumerate(islice(lines, _LINES_SEARCHED), 1):
        first = first or line.strip()
        for delimiter in _DELIMITERS:
            cells = _next_row(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) or []
            if names_a_document(cells):
                return number, f"{delimiter} " if f"{delimiter} " in line else delimiter, cells
    raise FileFormatError(
        f'{name} needs a header with a "text" or "messages" column, but starts with '
        f"{first[:60]!r}; rename the column, or give the file the suffix .txt if it is prose"
    )


def _record(header: list[str], row: list[str]) -> dict[str, Any]:
    if "".join(row[len(header) :]).strip():
        raise csv.Error(f"it has {len(row)} cells under {len(header)} columns; put text in quotes")
    record: dict[str, Any] = dict(zip(header, chain(row, [""] * len(header)), strict=False))
    for column, cell in record.items():
        if field_name(column) in CHAT_KEYS and cell.lstrip().startswith("["):
            try:
                record[column] = json.loads(cell, strict=False)
            except (ValueError, RecursionError) as error:
                raise csv.Error(f"its {column} cell is not JSON: {error}") from None
    return record


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """Read a row without the csv module's cell size limit, then restore that global limit."""
    limit = csv.field_size_limit(_LONGEST_CELL)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for chunk in chunks:
        *ends, rest = chunk.split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished = []
        unfinished.append(rest)
    yield "".join(unfinished)
