"""Extracts the text or chat from a record, whichever file format the record came from."""

import json
from collections.abc import Iterable
from typing import Any

from anyquant import FileFormatError

Document = str | list[dict[str, Any]]  # A text, or a chat's messages.
Located = tuple[str, Any]  # A location in the file, such as "line 3", and the record there.

CHAT_KEYS = ("messages", "conversations", "conversation")
# The parts of an exchange, in the order in which they are joined.
_REQUESTS = ("system", "prompt", "instruction", "question", "input", "context")
_REPLIES = ("completion", "response", "output", "answer", "chosen")
_ROLES = {"human": "user", "gpt": "assistant"}
KEYS_READ = {"text", "content", "role", "rejected", *CHAT_KEYS, *_REQUESTS, *_REPLIES}


def documents_of(record: Any) -> list[Document]:
    """Return a record's document. A preference record has two, one for each of its replies."""
    if isinstance(record, str):
        return [_whole_characters(record)]
    if isinstance(record, list):
        return [[_message(message) for message in record]]
    fields = _fields(record)
    filled = {key: value for key, value in fields.items() if not _is_empty(value)}
    for key in CHAT_KEYS:
        if isinstance(filled.get(key), list):
            return documents_of(filled[key])
    parts = {key: part for key in KEYS_READ & filled.keys() if (part := _part(filled[key]))}
    if isinstance(text := filled.get("text"), str) and (text.strip() or len(parts) == 1):
        return documents_of(text)
    if not is_message(record) and names_a_document(fields):
        if "content" in parts and parts.keys().isdisjoint(_REPLIES):
            return documents_of(parts["content"])
        exchanges = [[*_REQUESTS, "content", *_REPLIES]]
        exchanges += [[*_REQUESTS, "rejected"]] * ("rejected" in parts)
        # A record of empty cells is blank, but one whose text has another type is an error.
        if any(parts.keys() & keys for keys in exchanges) or KEYS_READ.isdisjoint(filled):
            return [_joined(parts, keys) for keys in exchanges]
    shown = f"has the keys {', '.join(fields)}" if fields else f"is {_shown(record)[:40]}"
    raise FileFormatError(f'a record needs a "text" string or a "messages" list; this one {shown}')


def _is_empty(value: Any) -> bool:
    """Tables export an empty cell as null or NaN."""
    return value is None or value != value or value in ("", [])


def _part(value: Any) -> Document | None:
    if is_chat(value):
        return [_message(message) for message in value]
    return _whole_characters(str(value)) if type(value) in (str, int, float) else None


def _joined(available: dict[str, Document], keys: list[str]) -> Document:
    parts = {key: available[key] for key in keys if key in available}
    texts = [part for part in parts.values() if isinstance(part, str)]
    if len(texts) == len(parts):
        return "\n".join(texts)
    chat: list[dict[str, Any]] = []
    for key, part in parts.items():
        if isinstance(part, str):
            role = "system" if key == "system" else "user" if key in _REQUESTS else "assistant"
            chat.append({"role": role, "content": part})
        elif key not in _REQUESTS and any(message["role"] == "user" for message in part):
            chat = part  # This reply repeats the request.
        else:
            chat += part
    return chat


def field_name(key: str) -> str:
    return key.strip().lower()


def names_a_document(columns: Iterable[str]) -> bool:
    """Return whether a table with these columns can hold documents."""
    names = set(map(field_name, columns))
    alone = not names.isdisjoint(("text", "content", "prompt", "chosen", *CHAT_KEYS))
    return alone or not (names.isdisjoint(_REQUESTS) or names.isdisjoint(_REPLIES))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _shown(record: Any) -> str:
    return json.dumps(record, default=str)


def _fields(record: Any) -> dict[str, Any]:
    pairs = record.items() if isinstance(record, dict) else ()
    return {field_name(str(key)): value for key, value in pairs}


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
