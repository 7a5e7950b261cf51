"""Reads the JSON files of a model folder, which are not trusted, and formats new ones."""

import json
from pathlib import Path
from typing import Any

from anyquant.errors import FileFormatError
from anyquant.storage.json_text import LARGEST_TEXT, parse_object
from anyquant.storage.regular_files import open_regular


def read_json_bytes(path: Path) -> bytes:
    with open_regular(path) as file:
        if (size := path.stat().st_size) > LARGEST_TEXT:
            raise FileFormatError(f"{path} has {size:,} bytes; JSON over 100 MB is refused")
        return file.read(size)


def read_object(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, such as a config, or raise ``FileFormatError``.

    If a key is repeated, the last value wins, as in ``json.load``.
    """
    return parse_object(read_json_bytes(path), path, last_key_wins=True)


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
