"""Keeps the paths of the author's machine out of files that may be published."""

import re
from pathlib import PureWindowsPath
from typing import Any

_START = r"(file://)?/[\w.@-]+/[\w.@-]|~[/\\]|\.\.[/\\]|[A-Za-z]:(\\|/(?!/))|\\\\\w"
_PATH, _PATH_IN_TEXT = re.compile(_START), re.compile(rf"(?<![^\s\"'(=:,])({_START})")
_HUB_NAME = re.compile(r"((\w[\w.-]*/)?\w[\w.-]*)?")
_PATH_KEY = re.compile(r"(^|_)(path|dir|directory|folder|file)s?$")
# Tokens, prompts and labels such as "/m/0bt9lr" may look like paths.
_TEXT_KEY = re.compile(r"label|(^|_)tokens?(_decoder)?$|template$|prompts?$|prefix$|suffix$")


def has_local_path(text: str) -> bool:
    """Return whether a text mentions an absolute path, or one in a home or a parent folder."""
    return _PATH_IN_TEXT.search(text) is not None


def without_local_paths(value: Any, key: str = "") -> Any:
    """Return a config without the entries that say where it was loaded from.

    Any other path keeps its last part, so that a loader which needs it fails instead of using a
    default.
    """
    if _TEXT_KEY.search(key) and not _PATH_KEY.search(key):
        return value
    if isinstance(value, dict):
        kept = {name: item for name, item in value.items() if not _is_origin(name, item)}
        return {name: without_local_paths(item, name) for name, item in kept.items()}
    if isinstance(value, list):
        return [without_local_paths(item, key) for item in value]
    # A Windows path is split at both kinds of slash.
    return PureWindowsPath(value).name if isinstance(value, str) and _PATH.match(value) else value


def without_path_entries(value: Any) -> Any:
    """Shorten only the paths under keys that name one, since other texts may be tokens."""
    if isinstance(value, list):
        return list(map(without_path_entries, value))
    if not isinstance(value, dict):
        return value
    return {
        key: without_local_paths(item) if _PATH_KEY.search(key) else without_path_entries(item)
        for key, item in value.items()
    }


def _is_origin(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if key in ("_name_or_path", "name_or_path"):
        return not _HUB_NAME.fullmatch(value)
    return key.endswith("_file") and PureWindowsPath(value).name != value
