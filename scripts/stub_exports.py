"""A Griffe extension, with which the reference lists the names that a module's stub imports."""

import ast
from typing import Any

import griffe


class StubExports(griffe.Extension):
    def on_module(self, *, mod: griffe.Module, **_: Any) -> None:
        if (
            isinstance(mod.filepath, list)
            or not (stub := mod.filepath.with_suffix(".pyi")).exists()
        ):
            return
        statements = ast.parse(stub.read_text(encoding="utf-8")).body
        imports = [line for line in statements if isinstance(line, ast.ImportFrom)]
        mod.exports = sorted(alias.name for line in imports for alias in line.names)
