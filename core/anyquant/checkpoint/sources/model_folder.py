"""Which files of a model folder hold the weights, and which side files are copied with them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from anyquant.errors import FileFormatError, SourceNotFoundError
from anyquant.models.conventions import ask_conventions
from anyquant.storage.json_text import parse_object, read_json_bytes
from anyquant.storage.opening import open_regular

CONFIG = "config.json"
WEIGHTS = ".safetensors"
INDEX = ".safetensors.index.json"
# A folder's weights are found from the first of these that it has.
ENTRY_FILES = tuple(stem + end for stem in ("model", "anyquant") for end in (WEIGHTS, INDEX))

_SIDE_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".py")
_SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)\.safetensors")
_OWN_FILE = re.compile(r"(model|anyquant)(-\d+-of-\d+)?\.safetensors(\.index\.json)?|config\.json")


def is_side_file(name: str) -> bool:
    """Return whether a file is copied with the weights, like a config, vocabulary or licence."""
    name = name.lower()
    if name.startswith(".") or "/" in name or name.endswith(".index.json"):
        return False
    return name.endswith(_SIDE_SUFFIXES) or name.startswith(("licen", "notice"))


def is_model_file(name: str) -> bool:
    return bool(_OWN_FILE.fullmatch(name) or ask_conventions(lambda c: c.is_model_file(name)))


def is_loaded_file(name: str) -> bool:
    """Return whether a runtime may load this file with any model in the same folder."""
    is_own = name == CONFIG or name.endswith((WEIGHTS, INDEX))
    return bool(is_own or ask_conventions(lambda c: c.is_loaded_file(name)))


def usual_name(name: str) -> str:
    """Return the name in lower case if runtimes look for it that way, and otherwise unchanged."""
    return name.lower() if is_model_file(name.lower()) else name


def find(wanted: str, names: Sequence[str]) -> str | None:
    """Return ``wanted`` if it is in ``names``, else the name that differs only in case, or None."""
    if wanted in names:
        return wanted
    found = [name for name in names if name.lower() == wanted.lower()]
    if len(found) > 1:
        raise FileFormatError(f"both {found[0]} and {found[1]} could be {wanted}; remove one")
    return found[0] if found else None


def side_content(path: Path) -> Path | bytes:
    """Return a side file's path, or UTF-8 bytes if it is a model's JSON in another encoding."""
    with open_regular(path) as file:
        encoding = json.detect_encoding(file.peek())
    name = path.name.lower()
    if encoding == "utf-8" or not (name.endswith(".json") and is_model_file(name)):
        return path
    try:
        return read_json_bytes(path).decode(encoding).encode()
    except UnicodeError as error:
        raise FileFormatError(f"{path} is not valid JSON: {error}") from None


def index_among(names: list[str]) -> str | None:
    """Return the name of the shard index, or None if the weights are found without one."""
    if entry := _entry_file(names):
        return entry if entry.lower().endswith(INDEX) else None
    return min(_ending_in(INDEX, names), default=None)


def _entry_file(names: list[str]) -> str | None:
    return next(filter(None, (find(entry, names) for entry in ENTRY_FILES)), None)


def read_index(path: Path) -> dict[str, str]:
    """Read a ``.safetensors.index.json`` file, and return each tensor's shard by tensor name.

    Raise a ``FileFormatError`` if the index is damaged, or names a file outside its folder.
    """
    places = parse_object(read_json_bytes(path), path).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise FileFormatError(f"{path} has no weight_map")
    return {tensor: _within_folder(file, path) for tensor, file in places.items()}


def _within_folder(file: object, index: Path) -> str:
    if isinstance(file, str) and not re.search("[:\0\ud800-\udfff]", file):
        relative = PurePosixPath(file.replace("\\", "/"))
        if relative.parts and not relative.root and ".." not in relative.parts:
            return str(relative)
    raise FileFormatError(f"{index} names {file!r}, which is not a file within its folder")


def weights_among(names: list[str], where: object) -> list[str]:
    """Return the weight files of a folder that has no index. Raise if a shard is missing."""
    if whole := _entry_file(names):
        return [whole]
    found = sorted(_ending_in(WEIGHTS, names))
    if not found:
        raise SourceNotFoundError(f"{where} holds no {WEIGHTS} file")
    present = {name.lower() for name in found}
    shards = filter(None, map(_SHARD.fullmatch, present))
    for stem, digits, total in sorted({(each[1], len(each[2]), each[3]) for each in shards}):
        for number in range(1, int(total) + 1):  # The first gap ends this, even if total is huge.
            if (name := f"{stem}-{number:0{digits}}-of-{total}{WEIGHTS}") not in present:
                raise SourceNotFoundError(f"{where} lacks the shard {name}")
    return found


def _ending_in(suffix: str, names: list[str]) -> list[str]:
    """Return the names with this suffix, but not hidden ones such as macOS's ``._`` files."""
    return [name for name in names if name.lower().endswith(suffix) and not name.startswith(".")]
