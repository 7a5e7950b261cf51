"""Kernels for a plugin's own operations, whose Numba code is imported on first use."""

import importlib
import warnings
from functools import cached_property
from types import ModuleType
from typing import Any

from anyquant import AnyquantWarning, Scheme
from anyquant.extend import Array, Deferral, Kernels


class LazyKernels(Kernels):
    """Runs each operation whose name starts with a prefix by its namesake in ``module``.

    ``cost`` is the reference's time per value, relative to a cast. If it is given, small jobs are
    left to the reference, so the kernels must give its bits.
    """

    def __init__(self, label: str, module: str, *prefixes: str, cost: int | None = None) -> None:
        self._label, self._module, self._prefixes = label, module, prefixes
        self._cost, self._deferral = cost, Deferral()

    def accepts(self, x: Array, scheme: Scheme) -> bool:
        return False

    def custom(self, operation: str, x: Array, *arguments: Any) -> Any:
        if not operation.startswith(self._prefixes):
            return None
        is_due = self._cost is None or self._deferral.is_over(x.size * self._cost)
        if not is_due or self._functions is None:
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
