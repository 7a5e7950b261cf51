"""Parses the values of ``--option``."""

import json
from collections.abc import Iterable
from inspect import signature
from typing import Any

from anyquant.errors import OptionError
from anyquant_plugins.models.checkpoint.quantize import quantize_checkpoint

# These Python spellings are not JSON. They would be read as strings, which all count as true.
_JSON_SPELLING = {"True": "true", "False": "false", "None": "null"}


def parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse ``KEY=VALUE`` pairs into a method's options. A value that is not JSON is a string."""
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.isidentifier():
            raise OptionError(f"--option takes KEY=VALUE, such as percentile=99.5, not {pair!r}")
        if key in options:
            raise OptionError(f"the option {key} is given twice")
        if key in signature(quantize_checkpoint).parameters:
            raise OptionError(f"{key} is not an option of the method; --help lists the flags")
        if text in _JSON_SPELLING:
            raise OptionError(f"--option values are JSON; write {key}={_JSON_SPELLING[text]}")
        try:
            options[key] = json.loads(text)
        except ValueError:
            options[key] = text
    return options
