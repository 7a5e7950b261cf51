"""Parses the records of a JSON Lines file or a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from anyquant import FileFormatError
from anyquant.extend import is_too_deep
from anyquant_plugins.files.corpora.records import Located, is_message

_SPACE = re.compile(r"\s*")
# This stops at the closing quote, or before an escape sequence that the buffer cuts off.
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\u[^"\\]{4}|\\[^u])*+')
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def json_records(chunks: Iterator[str], name: str, longest: int) -> Iterator[Located]:
    """Yield each record with its location. A record may span several lines.

    A string may be cut anywhere after its first ``longest`` characters.
    """
    parser = _Parser(chunks, name, _LONGEST_ESCAPE * (longest + 1))
    while following := parser.peek():
        place = f"line {parser.line}"
        if following != "[":
            yield place, parser.value()
            continue
        items = parser.items()
        for number, item in enumerate(items, 1):
            if number == 1 and is_message(item):  # The whole array is one chat.
                yield place, [item, *items]
            else:
                yield f"record {number}", item


class _Parser:
    """Runs the standard decoder on a buffer that holds little more than one record."""

    def __init__(self, chunks: Iterator[str], name: str, longest_string: int) -> None:
        self._chunks, self._name, self._longest_string = chunks, name, longest_string
        self._decoder = json.JSONDecoder(strict=False)
        self._text, self._position, self.line = "", 0, 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            self._advance(_end_of(_SPACE, self._text, self._position))
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def items(self) -> Iterator[Any]:
        """Yield the values of the array that starts at the current position."""
        self._position += 1
        if self.peek() != "]":
            yield self.value()
            while self.peek() == ",":
                self._position += 1
                yield self.value()
        if self.peek() != "]":
            raise self._error(self.line, "is not JSON: the array needs a ',' or a ']' there")
        self._position += 1

    def value(self) -> Any:
        self.peek()
        line = self.line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                if not self._read_past(error):
                    found = self._text[error.pos : error.pos + 20]
                    raise self._error(line, f"is not JSON: {error.msg}: {found!r}") from None
            except (ValueError, RecursionError) as error:
                raise self._error(line, f"is not JSON: {error}") from None
        if is_too_deep(value):
            raise self._error(line, "is nested too deeply")
        self._advance(end)
        return value

    def _read_past(self, error: json.JSONDecodeError) -> bool:
        """Read more if the buffer's end may have caused the error, and return whether to retry."""
        if error.msg.startswith("Unterminated string"):
            if len(self._text) - error.pos > self._longest_string:
                return self._skip_rest_of_string(error.pos + 1)
        elif len(self._text) - error.pos > _LONGEST_ESCAPE:
            return False
        return self._read_more()

    def _skip_rest_of_string(self, start: int) -> bool:
        end = _end_of(_STRING_BODY, self._text, start)
        rest = self._text[end:]
        for chunk in self._chunks:
            rest += chunk
            skipped = _end_of(_STRING_BODY, rest, 0)
            self.line += rest.count("\n", 0, skipped)
            rest = rest[skipped:]
            if rest.startswith('"') or len(rest) > _LONGEST_ESCAPE:
                break
        self._text = self._text[:end] + rest
        return rest.startswith('"') or len(rest) > _LONGEST_ESCAPE

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long record is parsed only a few times."""
        parts, added = [self._text[self._position :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            if (added := added + len(chunk)) > len(parts[0]):
                break
        if added:
            self._text, self._position = "".join(parts), 0
        return added > 0

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._position, end)
        self._position = end

    def _error(self, line: int, problem: str) -> FileFormatError:
        return FileFormatError(f"{self._name}: the record from line {line} {problem}")


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
