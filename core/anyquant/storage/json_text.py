"""Reads untrusted JSON, with limits on its size and depth."""

import json
from collections import Counter
from typing import Any

from anyquant.errors import FileFormatError

LARGEST_TEXT = 100_000_000
_DEEPEST = 64


def parse_object(text: str | bytes, what: object, *, last_key_wins: bool = False) -> dict[str, Any]:
    """Parse a JSON object, which errors call ``what``. Bytes may be UTF-8, UTF-16 or UTF-32."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise FileFormatError(f"{what} has the key {key!r} twice")
        return fields

    too_deep = FileFormatError(f"{what} is nested more than {_DEEPEST} levels deep")
    try:
        value = json.loads(text, object_pairs_hook=None if last_key_wins else without_repeats)
    except FileFormatError:
        raise
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise FileFormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise FileFormatError(f"{what} holds a JSON {type(value).__name__}, not an object")
    if is_too_deep(value):
        raise too_deep
    return value


def is_too_deep(value: Any) -> bool:
    """Return whether dicts and lists are nested more than 64 levels deep.

    Such a value may parse, and still overflow the stack of code that prints or copies it.
    """
    level = [value]
    for _ in range(_DEEPEST + 1):
        groups = [node for node in level if isinstance(node, (dict, list))]
        if not groups:
            return False
        level = [x for node in groups for x in (node.values() if isinstance(node, dict) else node)]
    return True
