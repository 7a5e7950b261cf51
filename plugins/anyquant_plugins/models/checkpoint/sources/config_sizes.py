"""Refuses a config whose sizes no model has, before anything is built or counted from them."""

import re
from pathlib import Path
from typing import Any

from anyquant.errors import FileFormatError
from anyquant_plugins.models.json_files import read_object

# The largest value of each kind of setting is far above that of any published model.
_LARGEST = {
    re.compile(r"(num|n|encoder|decoder)_(\w+_)?(layers?|blocks)|depths?"): 10**4,
    re.compile(r"(num|n|encoder|decoder)_(\w+_)?(heads?|experts|labels)"): 10**7,
    re.compile(r"(\w+_)?(hidden_size|intermediate_size|head_dim)|d_(model|ff)|n_embd"): 10**7,
    re.compile(r"(type_)?vocab_size"): 10**8,
}


def read_config(path: Path) -> dict[str, Any]:
    config = read_object(path)
    _check(path, "", config)
    return config


def _check(path: Path, key: str, value: Any) -> None:
    if isinstance(value, dict):
        for name, setting in value.items():
            if not name.endswith("2id"):  # The keys of label2id are labels, not settings.
                _check(path, name, setting)
    elif isinstance(value, list):
        for item in value:
            _check(path, key, item)
    elif isinstance(value, int | float):
        for pattern, largest in _LARGEST.items():
            if value > largest and pattern.fullmatch(key):
                raise FileFormatError(f"{path}: {key} must be at most {largest:,}, not {value}")
