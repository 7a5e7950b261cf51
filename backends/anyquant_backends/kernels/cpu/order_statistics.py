"""Finds exact order statistics with NumPy's vectorized partition, in cache-sized pieces."""

import numpy as np

from anyquant.extend import Array

PIECE = 2**17


def next_lowest(rows: np.ndarray, skipped: np.ndarray, end: str) -> np.ndarray:
    """Return each row's lowest value after ``skipped`` others, as ``_facing`` orders them.

    NaN sorts last.
    """
    lowest, step = np.empty(len(rows), np.float32), max(PIECE // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        piece, ranks = _facing(rows[start : start + step], end), skipped[start : start + step]
        if ranks.min() == ranks.max():
            piece.partition(ranks[0], axis=1)
        else:
            piece.sort(axis=1)
        lowest[start : start + step] = piece[np.arange(len(piece)), ranks]
    return lowest


def lowest_of(values: np.ndarray, count: int, end: str) -> np.ndarray:
    """Return at least the ``count`` lowest values of a long vector, without copying it whole."""
    kept, size, bound = [np.empty(0, np.float32)], 0, np.float32(np.inf)
    for start in range(0, len(values), PIECE):
        piece = _facing(values[start : start + PIECE], end)
        kept.append(piece[piece < bound])
        size += len(kept[-1])
        if size >= 2 * count:
            lowest = np.partition(np.concatenate(kept), count - 1)[:count]
            kept, size, bound = [lowest], count, lowest[-1]
    return np.concatenate(kept)


def _facing(values: np.ndarray, end: str) -> Array:
    """Return a copy whose signs make the "low", "high" or "magnitude" extremes the lowest."""
    if end == "magnitude":
        return np.copysign(values, np.float32(-1), order="C")
    return np.negative(values, order="C") if end == "high" else values.copy(order="C")
