"""Imports a module's public names when they are first used, so that programs start sooner.

The ``lazy_loader`` package does this too, but only for names within one package.
"""

import ast
import sys
from collections.abc import Callable
from importlib import import_module

from anyquant.errors import not_installed


def attach_stub(module: str) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """Return ``__getattr__``, ``__dir__`` and ``__all__`` for the names in a module's stub."""
    names = vars(sys.modules[module])
    stub = names["__loader__"].get_data(f"{names['__file__']}i")
    origins = {
        alias.name: str(statement.module)
        for statement in ast.parse(stub).body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }

    def attribute(name: str) -> object:
        if name not in origins:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        try:
            return names.setdefault(name, getattr(import_module(origins[name]), name))
        except ModuleNotFoundError as error:
            raise not_installed(f"{module}.{name}", error) from error

    return attribute, lambda: sorted({*names, *origins}), sorted(origins)
