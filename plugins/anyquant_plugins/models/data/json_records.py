"""Parses the records of a JSON Lines file or a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from anyquant import FileFormatError
from anyquant.storage.json_text import is_too_deep
from anyquant_plugins.models.data.records import Located, is_message

_DECODER = json.JSONDecoder(strict=False)
_SEPARATORS = re.compile(r"[\s,]*")
_WHOLE_ESCAPES = re.compile(r"(?:[^\\]++|\\u.{4}|\\[^u])*+")
_LONGEST_ESCAPE = len(r"\ud83d\ude00")


def json_records(chunks: Iterator[str], name: str, longest: int) -> Iterator[Located]:
    """Yield each record with its location. A record may span several lines.

    Only the first ``longest`` characters of a string are sure to be kept.
    """
    text, start, end, line = "", 0, 0, 1
    items, chat = None, list[Any]()  # ``items`` counts the records of an open array.
    while True:
        end = _end_of(_SEPARATORS, text, end, len(text))
        line, start = line + text.count("\n", start, end), end
        if text.startswith("[" if items is None else "]", start):
            if chat:  # The whole array is one chat.
                yield f"line {line}", chat
            items, chat, end = 0 if items is None else None, [], start + 1
            continue
        try:
            record, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if longer := _read_on(error, start, chunks, longest):
                text, start, end = longer, 0, 0
                continue
            if start == len(text) and items is None:
                return
            cause = f"{getattr(error, 'msg', error)}: {text[getattr(error, 'pos', start) :][:20]!r}"
            raise FileFormatError(
                f"{name}: the record from line {line} is not JSON: {cause}"
            ) from None
        if is_too_deep(record):
            raise FileFormatError(f"{name}: the record from line {line} is nested too deeply")
        if items is None:
            yield f"line {line}", record
        elif chat or (items == 0 and is_message(record)):
            chat.append(record)
        else:
            yield f"record {(items := items + 1)}", record


def _read_on(error: Exception, start: int, chunks: Iterator[str], longest: int) -> str | None:
    """Return the record's text with more of the file, if the lack of that may be the error."""
    if not isinstance(error, json.JSONDecodeError):
        return None
    text, kept = error.doc, error.doc[start:]
    if error.msg.startswith("Unterminated string"):  # The middle of a long string is dropped.
        cut = _end_of(_WHOLE_ESCAPES, text, error.pos, error.pos + _LONGEST_ESCAPE * (longest + 2))
        kept = text[start:cut] + text[_end_of(_WHOLE_ESCAPES, text, cut, len(text)) :]
    elif len(text) - error.pos > _LONGEST_ESCAPE:
        return None
    # The text doubles, so that a long record is parsed only a few times.
    more = at_least(len(kept) + 1, chunks)
    return kept + more if more else None


def at_least(length: int, chunks: Iterator[str]) -> str:
    """Join chunks until they have ``length`` characters, or end."""
    parts = []
    while length > 0 and (chunk := next(chunks, None)) is not None:
        parts.append(chunk)
        length -= len(chunk)
    return "".join(parts)


def _end_of(pattern: re.Pattern[str], text: str, start: int, stop: int) -> int:
    match = pattern.match(text, start, stop)
    return match.end() if match else start
