"""Dispatches ``ggml.*`` operations to the Numba kernels, which are imported on first use."""

import importlib
import warnings
from functools import cached_property
from types import ModuleType
from typing import Any

from anyquant import AnyquantWarning, Scheme
from anyquant.extend import Array, Kernels


class LazyKernels(Kernels):
    def accepts(self, x: Array, scheme: Scheme) -> bool:
        return False

    def custom(self, operation: str, x: Array, *arguments: Any) -> Any:
        owner, _, name = operation.partition(".")
        if owner != "ggml" or self._operations is None:
            return None
        return getattr(self._operations, name)(x, *arguments)

    @cached_property
    def _operations(self) -> ModuleType | None:
        try:
            return importlib.import_module("anyquant_plugins.precisions.ggml.cpu.operations")
        except ImportError as error:
            message = f"the GGUF kernels cannot be loaded ({error}), so the slower reference runs"
            warnings.warn(message, AnyquantWarning, stacklevel=2)
            return None


KERNELS = LazyKernels()
