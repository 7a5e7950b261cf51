"""Kernels for a plugin's own operations, whose Numba code is imported on first use."""

import importlib
import warnings
from functools import cached_property
from types import ModuleType
from typing import Any

from anyquant import AnyquantWarning, Scheme
from anyquant.extend import Array, Kernels


class LazyKernels(Kernels):
    """Runs each operation whose name starts with a prefix by its namesake in ``module``."""

    def __init__(self, label: str, module: str, *prefixes: str) -> None:
        self._label, self._module, self._prefixes = label, module, prefixes

    def accepts(self, x: Array, scheme: Scheme) -> bool:
        return False

    def custom(self, operation: str, x: Array, *arguments: Any) -> Any:
        if not operation.startswith(self._prefixes) or self._functions is None:
            return None
        return getattr(self._functions, operation.rpartition(".")[2])(x, *arguments)

    @cached_property
    def _functions(self) -> ModuleType | None:
        try:
            return importlib.import_module(self._module)
        except ImportError as error:
            problem = f"the {self._label} kernels cannot be loaded ({error})"
            warnings.warn(f"{problem}, so the slower reference runs", AnyquantWarning, stacklevel=2)
            return None
