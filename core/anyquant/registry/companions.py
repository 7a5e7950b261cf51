"""Imports a backend's module together with its library, for work that precedes any call of ours."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Companion:
    """An import finder that lets the other finders load the library, and then imports a module."""

    def __init__(self, library: str, module: str) -> None:
        self._library, self._module = library, module

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._library:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._module)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, module: str) -> None:
        self._loader, self._module = loader, module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, library: ModuleType) -> None:
        assert library.__spec__ is not None
        library.__loader__ = library.__spec__.loader = self._loader
        self._loader.exec_module(library)
        import_module(self._module)


def import_with(library: str, module: str) -> None:
    """Import ``module`` now if ``library`` is imported, and otherwise right after it is."""
    if sys.modules.get(library) is not None:
        import_module(module)
    else:
        sys.meta_path.insert(0, _Companion(library, module))
