"""Imports a module's public names when they are first used, so that programs start sooner."""

import dis
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any


def imported_on_use() -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return ``__getattr__`` and ``__dir__`` for the calling module.

    They serve each name in its ``__all__`` that it imports under ``if TYPE_CHECKING``.
    """
    caller = sys._getframe(1)
    names, code = caller.f_globals, caller.f_code

    @cache
    def origins() -> dict[str, str]:
        found, module = {}, ""
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                module = step.argval
            elif step.opname == "IMPORT_FROM":
                found[step.argval] = module
        return found

    def attribute(name: str) -> Any:
        if name not in names["__all__"]:
            raise AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")
        return names.setdefault(name, getattr(import_module(origins()[name]), name))

    return attribute, lambda: sorted({*names, *names["__all__"]})
