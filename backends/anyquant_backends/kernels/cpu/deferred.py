"""Runs small jobs by the reference, which gives the same bits and does not wait for Numba."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from anyquant import Params, Scheme
from anyquant.dispatch.kernels import PlannedMinmax
from anyquant.dispatch.piecewise import Piecewise
from anyquant.extend import Array, Deferral, Kernels, Shape, Sums
from anyquant_backends.kernels.cpu.coverage import has_kernels
from anyquant_backends.kernels.loading import load_numba

_REFERENCE = Piecewise()
# Once Numba is imported, loading another kernel is cheap, so a call counts as more work.
_LOADED_WEIGHT, _LEAST_LOADED_WORK = 16, 2**19
_SMALLEST_COMPILED = 2**16


@cache
def _compiled() -> Kernels:
    if not load_numba():
        return _REFERENCE
    from anyquant_backends.kernels.cpu.operations import KERNELS

    return KERNELS


def _was_tried() -> bool:
    return _compiled.cache_info().currsize > 0


def _deferred(name: str) -> Callable[..., Any]:
    def operation(self: "_SchemeKernels", x: np.ndarray, *arguments: Any, **options: Any) -> Any:
        work = max(x.size * _LOADED_WEIGHT, _LEAST_LOADED_WORK) if _was_tried() else x.size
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

    def plan_minmax(self, like: np.ndarray, scheme: Scheme) -> PlannedMinmax | None:
        return self.compiled(like).plan_minmax(like, scheme) if self.deferral.is_over(0) else None

    def compare(self, x: np.ndarray, y: np.ndarray) -> Sums | None:
        return None if x.size < _SMALLEST_COMPILED else self.compiled(x).compare(x, y)

    def squared_errors(self, x: np.ndarray, *arguments: Any, **options: Any) -> Any:
        return self.compiled(x).squared_errors(x, *arguments, **options)

    def search(self, x: np.ndarray, *arguments: Any, **options: Any) -> Any:
        return self.compiled(x).search(x, *arguments, **options)


@lru_cache(maxsize=1024)
def _kernels_of(scheme: Scheme) -> Kernels | None:
    return _SchemeKernels(scheme) if has_kernels(scheme) else None


class _CpuKernels(Kernels):
    def accepts(self, x: np.ndarray, scheme: Scheme) -> bool:
        return _kernels_of(scheme) is not None and (not _was_tried() or load_numba())

    def serving(self, x: np.ndarray, scheme: Scheme) -> Kernels:
        return _kernels_of(scheme) or _REFERENCE

    def custom(self, operation: str, x: np.ndarray, *arguments: Any) -> Any:
        if operation == "transposed" and x.size >= _SMALLEST_COMPILED and load_numba():
            from anyquant_backends.kernels.cpu.source import transposed

            return transposed(x)
        if operation == "share_sums" and x.size >= _SMALLEST_COMPILED and load_numba():
            from anyquant_backends.kernels.cpu.folded_sums import share_sums

            return share_sums(x, *arguments)
        if operation not in ("largest_products", "squared_distances") or not load_numba():
            return None
        from anyquant_backends.kernels.cpu.products import search

        return getattr(search, operation)(x, *arguments)

    def multiply_any(
        self, x: np.ndarray, data: np.ndarray, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        return _compiled().multiply_any(x, data, shape, scheme, params)


KERNELS = _CpuKernels()
