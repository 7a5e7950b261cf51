"""Cutting a tensor into spans for threads, so that no thread count changes a result."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyquant import get_num_threads
from anyquant.extend import (
    Array,
    DType,
    Piecewise,
    Shape,
    Tiling,
)
from anyquant_backends.kernels.cpu import (
    parallel,
    views,
)
from anyquant_backends.kernels.cpu.layout import period_of
from anyquant_backends.kernels.cpu.source import Source
from anyquant_backends.kernels.cpu.vectors import LANES

# Sums are split in a number of parts that no thread count changes, so neither does their result.
_PARTS = 32


class Totals(NamedTuple):
    shape: Shape
    dtype: DType
    combine: Callable[[list[Array]], Array]  # the totals of several spans into one


class ThreadedKernels(Piecewise):
    """A base for CPU kernels that cut their work into spans for several threads."""

    def threads(self) -> int:
        return get_num_threads()

    def spread(
        self, task: Callable[[int, int], Any], size: int, multiple: int, cost: int = 1
    ) -> list[Any]:
        """Run ``task(start, stop)`` over ``range(size)``, cut at multiples of ``multiple``."""
        if size * cost < 2 * parallel.GRAIN:
            return [task(0, size)]
        threads = self.threads()
        work = parallel.spans(size, multiple, parallel.task_count(size * cost, threads))
        return parallel.run(task, work, threads)

    def sweep(
        self, task: Callable[[Array, int, int], Any], x: Array, multiple: int, cost: int = 1
    ) -> list[Any]:
        """As ``spread``, with ``task(flat, start, stop)`` reading ``x`` whatever its strides."""
        if x.size * cost < 2 * parallel.GRAIN:
            return [task(views.readable(x), 0, x.size)]
        source = Source(x)

        def span(start: int, stop: int) -> list[Any]:
            return [task(*piece) for piece in source.pieces(start, stop, multiple)]

        return [result for part in self.spread(span, x.size, multiple, cost) for result in part]

    def reduce(
        self,
        task: Callable[[Array, int, int, Array], None],
        source: Source,
        tiling: Tiling,
        totals: Totals,
        cost: int = 1,
    ) -> Array:
        """Run ``task(flat, start, stop, array)``, which gathers per-block totals, over a tensor."""
        size, (period, _), (shape, dtype, combine) = (
            math.prod(tiling.view),
            period_of(tiling),
            totals,
        )

        def gather(start: int, stop: int, array: Array = None) -> Array:
            array = np.zeros(shape, dtype) if array is None else array
            for piece in source.pieces(start, stop):
                task(*piece, array)
            return array

        # Private totals cost memory: together at most about a tenth of the input's.
        affordable = size // (3 * math.prod(shape) * np.dtype(dtype).itemsize)
        parts = min(_PARTS, size * cost // parallel.GRAIN, affordable)
        if np.dtype(dtype).kind == "i":  # exact however they are split, unless a part overflows
            parts = max(min(parts, parallel.task_count(size * cost, self.threads())), size >> 30)
        if parts <= size // period:  # spans of whole blocks can share one array
            shared = np.zeros(shape, dtype)
            self.spread(partial(gather, array=shared), size, math.lcm(period, 8), cost)
            return shared
        return combine(parallel.run(gather, parallel.spans(size, LANES, parts), self.threads()))
