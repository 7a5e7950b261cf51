"""Feeds a kernel the transformed values of an array, one cache-sized piece at a time."""

import math
from collections.abc import Callable

import numpy as np

from anyquant import Scheme
from anyquant.dispatch.threads import use_threads
from anyquant.dispatch.transforms import largest_input
from anyquant.extend import accelerated
from anyquant_backends.kernels.cpu import views
from anyquant_backends.kernels.cpu.source import aligned, placed_at
from anyquant_backends.kernels.cpu.threaded import ThreadedKernels

# Smaller pieces fit a faster cache, but the calls for them cost more than that saves.
_PIECE = 2**19


def sweep_transformed(
    kernels: ThreadedKernels,
    scheme: Scheme,
    task: Callable[[np.ndarray, int, int], bool],
    x: np.ndarray,
    multiple: int,
) -> list[bool]:
    """Do what ``ThreadedKernels.sweep`` does, on the transformed values.

    A result is false if the transform has no kernel, or if a value is not finite.
    """
    transform = scheme.transform
    assert transform is not None
    if not x.flags.c_contiguous:
        return [False]
    size = transform.size or x.shape[-1]
    flat, unit, limit = x.reshape(-1), math.lcm(multiple, size), largest_input(size)
    step = -(-_PIECE // unit) * unit

    def piece(start: int, stop: int, scratch: np.ndarray) -> bool:
        runs, out = flat[start:stop].reshape(-1, size), scratch[: stop - start].reshape(-1, size)
        if (mapped := accelerated("transform", runs, transform, False, limit, out)) is None:
            return False
        values, finite = mapped
        return bool(finite) and task(placed_at(views.readable(values), start), start, stop)

    def span(start: int, stop: int) -> bool:
        scratch = aligned(min(step, stop - start), np.float32)
        with use_threads(1):
            return all(piece(at, min(at + step, stop), scratch) for at in range(start, stop, step))

    return kernels.spread(span, x.size, unit)
