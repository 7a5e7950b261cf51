"""Kernels for a plugin's own operations, whose Numba code is imported on first use."""

from importlib import import_module
from typing import Any

from anyquant import Scheme
from anyquant.extend import Array, Deferral, Kernels
from anyquant_backends.kernels.loading import load_numba


class LazyKernels(Kernels):
    """Runs each operation whose name starts with a prefix by its namesake in ``module``.

    ``cost`` is the reference's time per value, relative to a cast. If it is given, small jobs are
    left to the reference, so the kernels must give its bits. Only NumPy sums in the kernels' order,
    so the functions of the module ``reference`` run here, even for the tensors of another library.
    """

    def __init__(
        self, module: str, *prefixes: str, cost: int | None = None, reference: str = ""
    ) -> None:
        self._module, self._prefixes = module, prefixes
        self._cost, self._deferral, self._reference = cost, Deferral(), reference

    def accepts(self, x: Array, scheme: Scheme) -> bool:
        return False

    def custom(self, operation: str, x: Array, *arguments: Any) -> Any:
        if not operation.startswith(self._prefixes):
            return None
        is_due = self._cost is None or self._deferral.is_over(x.size * self._cost)
        name = operation.rpartition(".")[2]
        if is_due and load_numba():
            return getattr(import_module(self._module), name)(x, *arguments)
        step = self._reference and getattr(import_module(self._reference), name, None)
        return step(x, *arguments) if step else None
