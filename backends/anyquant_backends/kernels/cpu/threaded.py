"""Splits a tensor into spans for threads, so that results do not depend on the thread count."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anyquant import get_num_threads
from anyquant.dispatch.piecewise import Piecewise
from anyquant.extend import DType, Shape, Tiling
from anyquant_backends.kernels.cpu import parallel, views
from anyquant_backends.kernels.cpu.layout import period_of
from anyquant_backends.kernels.cpu.source import PieceReader
from anyquant_backends.kernels.cpu.vectors import LANES

# Float sums are split into at most this many parts, whatever the number of threads.
_PARTS = 32


class Totals(NamedTuple):
    shape: Shape
    dtype: DType
    combine: Callable[[list[np.ndarray]], np.ndarray]  # Merges several spans' totals.


class ThreadedKernels(Piecewise):
    """A base class for CPU kernels that split their work into spans for several threads."""

    def threads(self) -> int:
        """Return the number of threads to use."""
        return get_num_threads()

    def spread(
        self, task: Callable[[int, int], Any], size: int, multiple: int, cost: int = 1
    ) -> list[Any]:
        """Run ``task(start, stop)`` on spans of ``range(size)``, and return the results in order.

        Spans start at multiples of ``multiple``. ``cost`` is the work per item, relative to a cast.
        Small jobs run on the calling thread.
        """
        if size * cost < 2 * parallel.GRAIN:
            return [task(0, size)]
        threads = self.threads()
        work = parallel.spans(size, multiple, parallel.task_count(size * cost, threads))
        return parallel.run(task, work, threads)

    def sweep(
        self,
        task: Callable[[np.ndarray, int, int], Any],
        x: np.ndarray,
        multiple: int,
        cost: int = 1,
    ) -> list[Any]:
        """Run ``task(flat, start, stop)`` over ``x``, of any strides, as ``spread`` does.

        ``flat`` holds ``x`` in C order for ``load``, and only ``flat[start:stop]`` may be read.
        """
        if x.size * cost < 2 * parallel.GRAIN:
            return [task(views.readable(x), 0, x.size)]
        source = PieceReader(x)

        def span(start: int, stop: int) -> list[Any]:
            return [task(*piece) for piece in source.pieces(start, stop, multiple)]

        return [result for part in self.spread(span, x.size, multiple, cost) for result in part]

    def reduce(
        self,
        task: Callable[[np.ndarray, int, int, np.ndarray], None],
        source: PieceReader,
        tiling: Tiling,
        totals: Totals,
        cost: int = 1,
    ) -> np.ndarray:
        """Run ``task(flat, start, stop, array)`` over a tensor, and return the combined totals.

        Each task accumulates per-block totals into ``array``, which starts as zeros.
        """
        size, period = math.prod(tiling.view), period_of(tiling)[0]
        shape, dtype, combine = totals

        def gather(start: int, stop: int, array: np.ndarray | None = None) -> np.ndarray:
            array = np.zeros(shape, dtype) if array is None else array
            for piece in source.pieces(start, stop):
                task(*piece, array)
            return array

        # Each part has its own totals. Together they may take about a tenth of the input's memory.
        affordable = size // (3 * math.prod(shape) * np.dtype(dtype).itemsize)
        parts = min(_PARTS, size * cost // parallel.GRAIN, affordable)
        # Integer totals are exact however they are split, as long as no part overflows.
        if np.dtype(dtype).kind == "i":
            parts = max(min(parts, parallel.task_count(size * cost, self.threads())), size >> 30)
        if parts <= size // period:  # Spans of whole blocks can share one array.
            shared = np.zeros(shape, dtype)
            self.spread(partial(gather, array=shared), size, math.lcm(period, 8), cost)
            return shared
        return combine(parallel.run(gather, parallel.spans(size, LANES, parts), self.threads()))
