"""Extracts the text or chat from a record, whichever file format the record came from."""

import json
from collections.abc import Iterable
from itertools import chain
from typing import Any

from anyquant import FileFormatError

Document = str | list[dict[str, Any]]  # A text, or a chat's messages.
Located = tuple[str, Any]  # A location in the file, such as "line 3", and the record there.

CHAT_KEYS = ("messages", "conversations", "conversation")
_EXCHANGES = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
)
_ROLES = {"human": "user", "gpt": "assistant"}
_OTHER_TEXT_KEYS = ("content", "prompt")
KEYS_READ = {"text", "input", "context", "role", *CHAT_KEYS, *_OTHER_TEXT_KEYS, *chain(*_EXCHANGES)}


def document_of(record: Any) -> Document:
    if isinstance(record, str):
        return _whole_characters(record)
    if isinstance(record, list):
        return [_message(message) for message in record]
    fields = _fields(record)
    for key in CHAT_KEYS:
        if isinstance(fields.get(key), list):
            return document_of(fields[key])
    if isinstance(fields.get("text"), str):
        return document_of(fields["text"])
    for first, last in _EXCHANGES:
        parts = [fields.get(first), fields.get(last)]
        if all(isinstance(part, list) for part in parts):
            return document_of([*fields[first], *fields[last]])
        if all(isinstance(part, str) for part in parts):
            parts.insert(1, fields.get("input") or fields.get("context"))
            return document_of("\n".join(part for part in parts if isinstance(part, str)))
    for key in _OTHER_TEXT_KEYS:
        if isinstance(fields.get(key), str) and not is_message(record):
            return document_of(fields[key])
    if fields.get("text", "") is None:  # Tables export an empty cell as null.
        return ""
    found = f"has the keys {', '.join(fields)}" if fields else f"is {_shown(record)[:40]}"
    raise FileFormatError(f'a record needs a "text" string or a "messages" list; this one {found}')


def field_name(key: str) -> str:
    return key.strip().lower()


def names_a_document(columns: Iterable[str]) -> bool:
    """Return whether a table with these columns can hold documents."""
    names = set(map(field_name, columns))
    alone = not names.isdisjoint(("text", *CHAT_KEYS, *_OTHER_TEXT_KEYS))
    return alone or any(map(names.issuperset, _EXCHANGES))


def _shown(record: Any) -> str:
    return json.dumps(record, default=str)


def _fields(record: Any) -> dict[str, Any]:
    pairs = record.items() if isinstance(record, dict) else ()
    return {field_name(key): value for key, value in pairs}


def is_message(record: Any) -> bool:
    fields = _fields(record)
    return "role" in fields or {"from", "value"} <= fields.keys()


def _message(record: Any) -> dict[str, Any]:
    fields = _fields(record)
    role = fields.pop("from", None) or fields.get("role")
    content = fields.pop("value", fields.get("content"))
    if isinstance(content, list):  # The content is in parts, and only the text parts are kept.
        parts = (part if isinstance(part, str) else _fields(part).get("text") for part in content)
        content = "".join(part for part in parts if isinstance(part, str))
    if content is None and fields.get("tool_calls"):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise FileFormatError(
            f'a message needs a "role" and a "content", unlike {_shown(record)[:60]}'
        )
    role = _whole_characters(role.strip().lower())
    given = {key: value for key, value in fields.items() if value is not None}
    return {**given, "role": _ROLES.get(role, role), "content": _whole_characters(content)}


def _whole_characters(text: str) -> str:
    """Replace lone surrogates, which JSON can hold and tokenizers refuse."""
    return text.encode(errors="replace").decode()
