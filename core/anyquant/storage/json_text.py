"""Reading JSON that anyone may have written."""

import json
from pathlib import Path
from typing import Any

from anyquant.errors import FileFormatError, file_access


def parse_object(text: str | bytes | bytearray, what: object) -> dict[str, Any]:
    """A JSON object; bytes may be UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileFormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FileFormatError(f"{what} holds a JSON {type(value).__name__}, not an object")
    return value


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an error that names the file."""
    with file_access("read", path):
        return parse_object(path.read_bytes(), path)


def write_object(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
