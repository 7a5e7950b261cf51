"""Runs small jobs by the reference, which gives the same bits and does not wait for Numba."""

import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from anyquant import AnyquantWarning, Scheme
from anyquant.dispatch.piecewise import Piecewise
from anyquant.extend import Deferral, Kernels, Sums
from anyquant_backends.kernels.cpu.coverage import has_kernels

_REFERENCE = Piecewise()
_PRODUCTS = ("multiply", "plan_product", "plan_inputs")
_ONCE_LOADED = 16  # Once Numba is imported, a further kernel is repaid so many times sooner.
_SMALLEST_COMPARED = 2**16
_failures: list[ImportError] = []


@cache
def _compiled() -> Kernels:
    try:
        from anyquant_backends.kernels.cpu.operations import KERNELS
    except ImportError as error:
        _failures.append(error)
        problem = f"the CPU kernels cannot be loaded ({error})"
        warnings.warn(f"{problem}, so the slower reference runs", AnyquantWarning, stacklevel=2)
        return _REFERENCE
    return KERNELS


def _deferred(name: str) -> Callable[..., Any]:
    def operation(self: "_SchemeKernels", x: np.ndarray, *arguments: Any, **options: Any) -> Any:
        work = max(x.size * _ONCE_LOADED, 2**19) if _compiled.cache_info().currsize else x.size
        kernels = self.compiled(x) if self.deferral.is_over(work) else _REFERENCE
        return getattr(kernels, name)(x, *arguments, **options)

    return operation


class _SchemeKernels(Piecewise):
    """The operations of one scheme. Those that sum floats must not depend on earlier calls."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme, self.deferral = scheme, Deferral()

    def compiled(self, x: np.ndarray) -> Kernels:
        return _compiled().serving(x, self._scheme)

    block_range, count_bins = _deferred("block_range"), _deferred("count_bins")
    decode, encode = _deferred("decode"), _deferred("encode")
    encode_tallied, round_trip = _deferred("encode_tallied"), _deferred("round_trip")
    minmax, transformed_minmax = _deferred("minmax"), _deferred("transformed_minmax")
    pack, store, unpack = _deferred("pack"), _deferred("store"), _deferred("unpack")
    survey, trimmed_range = _deferred("survey"), _deferred("trimmed_range")

    def custom(self, operation: str, x: np.ndarray, *arguments: Any) -> Any:
        is_loaded = operation == "plan_minmax" and self.deferral.is_over(0)
        return self.compiled(x).custom(operation, x, *arguments) if is_loaded else None

    def compare(self, x: np.ndarray, y: np.ndarray) -> Sums | None:
        return None if x.size < _SMALLEST_COMPARED else self.compiled(x).compare(x, y)

    def squared_errors(self, x: np.ndarray, *arguments: Any, **options: Any) -> Any:
        return self.compiled(x).squared_errors(x, *arguments, **options)

    def search(self, x: np.ndarray, *arguments: Any, **options: Any) -> Any:
        return self.compiled(x).search(x, *arguments, **options)


@lru_cache(maxsize=1024)
def _kernels_of(scheme: Scheme) -> Kernels | None:
    return _SchemeKernels(scheme) if has_kernels(scheme) else None


class _CpuKernels(Kernels):
    def accepts(self, x: np.ndarray, scheme: Scheme) -> bool:
        return _kernels_of(scheme) is not None and not _failures

    def serving(self, x: np.ndarray, scheme: Scheme) -> Kernels:
        return _kernels_of(scheme) or _REFERENCE

    def custom(self, operation: str, x: np.ndarray, *arguments: Any) -> Any:
        return _compiled().custom(operation, x, *arguments) if operation in _PRODUCTS else None


KERNELS = _CpuKernels()
