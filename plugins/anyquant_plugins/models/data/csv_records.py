"""Reads the rows of a CSV file as records, keyed by the header's column names."""

import ast
import csv
import json
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from typing import Any

from anyquant import FileFormatError
from anyquant_plugins.models.data.records import (
    CHAT_KEYS,
    Located,
    field_name,
    is_chat,
    names_a_document,
)

# NUL is tried first, so that the unquoted text of a single column may hold any other delimiter.
_DELIMITERS = ("\0", ",", ";", "\t", "|")
_LINES_SEARCHED = 20  # Titles and empty rows may come before the header.
_LONGEST_CELL = 2**31 - 1


def csv_records(chunks: Iterator[str], name: str) -> Iterator[Located]:
    lines = _lines(chunks)
    line, separator, header = _header(lines, name)
    # Spaces before a cell belong to its text, unless the header has them too.
    dialect = {"delimiter": separator[0], "skipinitialspace": separator.endswith(" ")}
    while True:
        place = f"line {line + 1}"
        lines, again = tee(lines)
        try:
            try:
                row, length = _next_row(lines, **dialect, strict=True)
            except csv.Error:
                if separator[0] not in "\t\0":
                    raise
                # Such files often use no quoting, and then a cell may start with a quoted word.
                lines = again
                row, length = _next_row(lines, **dialect, quoting=csv.QUOTE_NONE)
            if not length:
                return
            line += length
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
            cells, _ = _next_row([line], delimiter=delimiter, skipinitialspace=True)
            if names_a_document(cells):
                return number, f"{delimiter} " if f"{delimiter} " in line else delimiter, cells
    raise FileFormatError(
        f'{name} needs a header with a "text" or "messages" column, but starts with '
        f"{first[:60]!r}; rename the column, or give the file the suffix .txt if it is prose"
    )


def _record(header: list[str], row: list[str]) -> dict[str, Any]:
    if "".join(row[len(header) :]).strip():
        raise csv.Error(f"it has {len(row)} cells under {len(header)} columns; put text in quotes")
    cells = zip(header, chain(row, [""] * len(header)), strict=False)
    return {column: _value(column, cell) for column, cell in cells}


def _value(column: str, cell: str) -> Any:
    """Return the chat that a cell holds, as JSON or as pandas writes it, or else its text."""
    if field_name(column) == "text" or not cell.lstrip().startswith("["):
        return cell
    needs_chat = field_name(column) in CHAT_KEYS
    for parse in (json.JSONDecoder(strict=False).decode, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if is_chat(value := parse(cell)) or needs_chat:
                return value
    if needs_chat:
        raise csv.Error(f"its {column} cell is neither JSON nor a Python list")
    return cell


def _python_literal(cell: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Parsing prose may give a SyntaxWarning.
        # NumPy prints the messages of an array on separate lines, without commas.
        return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))


def _next_row(lines: Iterable[str], **dialect: Any) -> tuple[list[str], int]:
    """Return a row and its number of lines. The csv module's global size limit is lifted for it."""
    reader, limit = csv.reader(lines, **dialect), csv.field_size_limit(_LONGEST_CELL)
    try:
        return next(reader, []), reader.line_num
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
