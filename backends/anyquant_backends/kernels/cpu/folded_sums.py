"""Sums the magnitudes in each row, in the order of the reference's ``folded_sums``."""

import numpy as np

from anyquant_backends.kernels.cpu import views
from anyquant_backends.kernels.cpu.compiler import helper, kernel
from anyquant_backends.kernels.cpu.memory import load, store
from anyquant_backends.kernels.cpu.threaded import ThreadedKernels
from anyquant_backends.kernels.cpu.vectors import LANES, Vector, absolute, floats


def share_sums(rows: np.ndarray, peaks: np.ndarray, squared: bool) -> np.ndarray:
    length, out = rows.shape[1], np.empty(len(rows), np.float32)
    peaks = views.writable(peaks, np.float32)

    def task(flat: np.ndarray, start: int, stop: int) -> None:
        sums = np.empty((length + 1) // 2, np.float32)
        _add_shares(flat, start // length, stop // length, length, peaks, squared, sums, out)

    ThreadedKernels().sweep(task, rows, length)
    return out


@helper
def _share(x: np.ndarray, at: int, count: int, peak: np.float32, squared: bool) -> Vector:
    share = absolute(load(x, at, count)) / floats(peak)
    return share * share if squared else share


@kernel
def _add_shares(
    x: np.ndarray,
    first: int,
    stop: int,
    length: int,
    peaks: np.ndarray,
    squared: bool,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(first, stop):
        half, start, peak = len(sums), row * length, peaks[row]
        for at in range(0, half, LANES):
            lower = _share(x, start + at, half - at, peak, squared)
            upper = _share(x, start + half + at, length - half - at, peak, squared)
            store(sums, at, half - at, lower + upper)
        while half > 1:
            whole, half = half, (half + 1) // 2
            for at in range(0, half, LANES):
                both = load(sums, at, half - at) + load(sums, half + at, whole - half - at)
                store(sums, at, half - at, both)
        out[row] = sums[0]
