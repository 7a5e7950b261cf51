"""Checks an output folder's config, tokenizer and other side files against the source's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anyquant.errors import FileFormatError, file_access, some_of
from anyquant.storage.json_text import parse_object
from anyquant_plugins.models.checkpoint.sources.model_folder import CONFIG
from anyquant_plugins.models.checkpoint.sources.side_files import side_content
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

_DOCUMENTS = ("licen", "notice", "readme")
_CONFIGS = (CONFIG, "generation_config.json")


def side_file_problems(source: Checkpoint, output: Checkpoint, is_copied: bool) -> Iterator[str]:
    """Describe each file that differs.

    Unless the files are known to be copied, another library may have saved them in its own way.
    Then only the special tokens of the configs are compared.
    """
    stored = output.source.carried_files
    for name, path in source.source.carried_files.items():
        if name.lower().startswith(_DOCUMENTS) or not (is_copied or name in _CONFIGS):
            continue
        own = stored.get(name, output.source.path / name)
        if not own.is_file():
            yield f"{name} is missing"
            continue
        try:
            if name == CONFIG:
                old, new = source.config or {}, output.config or {}
            elif (before := _content(path)) == (after := _content(own)):
                continue
            elif name.endswith(".json"):
                old, new = parse_object(before, path), parse_object(after, own)
            else:
                yield f"{name} differs from the source's"
                continue
        except FileFormatError as error:
            yield f"{name} differs from the source's: {error}"
            continue
        if keys := list(_changed_keys(old, new, is_copied)):
            yield f"{name} differs from the source's in {some_of(keys)}"


def _content(path: Path) -> bytes:
    content = side_content(path)
    with file_access("read", path):
        return content if isinstance(content, bytes) else content.read_bytes()


def _changed_keys(old: dict[str, Any], new: dict[str, Any], is_copied: bool) -> Iterator[str]:
    for key in old | new if is_copied else old:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{key}.{inner}" for inner in _changed_keys(before, after, is_copied))
        elif repr(before) != repr(after) and (is_copied or key.endswith("_token_id")):
            yield key  # The text is compared because NaN does not equal itself.
