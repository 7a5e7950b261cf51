"""The documents in a file of text or JSON Lines."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from anyquant.errors import FileFormatError, OptionError, naming
from anyquant.storage.json_text import is_too_deep
from anyquant.text_files import read_text, user_path

Document = str | list[dict[str, Any]]  # text, or a chat's messages

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SPACE = re.compile(r"\s*")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_EXCHANGES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
)
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Corpus:
    name: str
    documents: list[Document]
    has_records: bool  # else it is one running text


def read_corpus(file: str | os.PathLike[str]) -> Corpus:
    if not isinstance(file, str | os.PathLike):
        raise OptionError(f"expected the path of a text file, not a {type(file).__name__}")
    name, path = os.fspath(file), user_path(file)
    text = read_text(path)
    has_records = path.suffix.lower() in _JSON_SUFFIXES or bool(_RECORD_START.match(text))
    documents = list(_documents(text, name)) if has_records else [text]
    documents = [each for each in documents if (each.strip() if isinstance(each, str) else each)]
    if not documents:
        raise FileFormatError(f"{name} holds no text")
    return Corpus(name, documents, has_records)


def _documents(text: str, name: str) -> Iterator[Document]:
    """A record may span lines, and an array may hold them all."""
    decoder, end, line = json.JSONDecoder(strict=False), 0, 1
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise FileFormatError(
                f"{name}: the record from line {line} is not JSON: {error}"
            ) from None
        if is_too_deep(value):
            raise FileFormatError(f"{name}: the record from line {line} is nested too deeply")
        is_array = isinstance(value, list) and not any(map(_is_message, value))
        for number, record in enumerate(value if is_array else [value], 1):
            with naming(f"{name}, record {number}" if is_array else f"{name}, line {line}"):
                document = _document(record)
            yield document
        line += text.count("\n", start, end)


def _document(record: Any) -> Document:
    if isinstance(record, str):
        return _whole_characters(record)
    if isinstance(record, list):
        return [_message(message) for message in record]
    fields = _fields(record)
    for key in _CHAT_KEYS:
        if isinstance(fields.get(key), list):
            return _document(fields[key])
    if isinstance(fields.get("text"), str):
        return _document(fields["text"])
    for first, last in _EXCHANGES:
        parts = [fields.get(first), fields.get(last)]
        if all(isinstance(part, list) for part in parts):
            return _document([*fields[first], *fields[last]])
        if all(isinstance(part, str) for part in parts):
            parts.insert(1, fields.get("input") or fields.get("context"))
            return _document("\n".join(part for part in parts if isinstance(part, str)))
    for key in ("content", "prompt"):
        if isinstance(fields.get(key), str) and not _is_message(record):
            return _document(fields[key])
    if fields.get("text", "") is None:  # as a table's empty cell is exported
        return ""
    found = f"has the keys {', '.join(fields)}" if fields else f"is {json.dumps(record)[:40]}"
    raise FileFormatError(f'a record needs a "text" string or a "messages" list; this one {found}')


def _fields(record: Any) -> dict[str, Any]:
    pairs = record.items() if isinstance(record, dict) else ()
    return {key.strip().lower(): value for key, value in pairs}


def _is_message(record: Any) -> bool:
    fields = _fields(record)
    return "role" in fields or {"from", "value"} <= fields.keys()


def _message(record: Any) -> dict[str, Any]:
    fields = _fields(record)
    role = fields.pop("from", None) or fields.get("role")
    content = fields.pop("value", fields.get("content"))
    if isinstance(content, list):  # in parts, of which images have no text
        parts = (part if isinstance(part, str) else _fields(part).get("text") for part in content)
        content = "".join(part for part in parts if isinstance(part, str))
    if content is None and fields.get("tool_calls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise FileFormatError(
            f'a message needs a "role" and a "content", unlike {json.dumps(record)[:60]}'
        )
    role = _whole_characters(role.strip().lower())
    given = {key: value for key, value in fields.items() if value is not None}
    return {**given, "role": _ROLES.get(role, role), "content": _whole_characters(content)}


def _whole_characters(text: str) -> str:
    """JSON can hold half of an emoji, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
