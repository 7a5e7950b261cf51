"""Feeds kernels an array of any strides and dtype in pieces, without copying all of it."""

import math
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import numpy as np

from anyquant.extend import DType, dtype_name
from anyquant_backends.kernels.cpu import views
from anyquant_backends.kernels.cpu.transpose import BAND, STAGE, transpose

_PIECE = 2**17  # A piece of this many values stays in a core's own cache.
_LINE = 64  # The size of a cache line, in bytes.

Piece = tuple[np.ndarray, int, int]


class PieceReader:
    """An array that kernels read in pieces. With ``finite_only``, NaN and infinity read as zero."""

    def __init__(self, x: np.ndarray, finite_only: bool = False) -> None:
        self._x, self._finite_only, flags = x, finite_only, x.flags
        self._direct = dtype_name(x.dtype) in views.tags()
        plain = self._direct and flags.c_contiguous and flags.aligned
        self._flat = views.readable(x) if plain and not finite_only else None

    def pieces(self, start: int, stop: int, multiple: int = 8) -> Iterable[Piece]:
        """Return ``(flat, start, stop)`` items. Only ``flat[start:stop]`` may be read."""
        if self._flat is not None:
            return ((self._flat, start, stop),)
        return self._copies(start, stop, multiple)

    def _copies(self, start: int, stop: int, multiple: int) -> Iterator[Piece]:
        x, size = self._x, _PIECE
        if _is_transposed(x) and BAND * x.shape[-1] <= 8 * _PIECE:
            size = -(-_PIECE // (BAND * x.shape[-1])) * BAND * x.shape[-1]
        size = -(-size // multiple) * multiple
        scratch = aligned(min(size, stop - start), x.dtype if self._direct else np.float32)
        while start < stop:
            end = min(start - start % size + size, stop)
            piece = scratch[: end - start]
            with np.errstate(over="ignore", invalid="ignore"):
                _copy(x if x.ndim else x[None], start, piece)
                if self._finite_only:
                    piece[~np.isfinite(piece)] = 0
            yield placed_at(views.readable(piece), start), start, end
            start = end


def aligned(count: int, dtype: DType) -> np.ndarray:
    """Return an array of at least ``count`` values that starts a cache line."""
    array = np.empty(count + _LINE, dtype)
    return array[-array.ctypes.data % _LINE // array.itemsize :]


def transposed(matrix: np.ndarray) -> np.ndarray:
    """Return the transpose with contiguous rows, several times as fast as NumPy copies it."""
    out = np.empty(matrix.shape[::-1], matrix.dtype)
    _copy(matrix.T, 0, out.reshape(-1))
    return out


def _is_transposed(x: np.ndarray) -> bool:
    if x.ndim < 2 or x.shape[-2] < 16 or not x.flags.aligned:
        return False
    return bool(x.strides[-2] == x.itemsize < x.strides[-1] and x.strides[-1] % x.itemsize == 0)


def _copy(x: np.ndarray, start: int, out: np.ndarray) -> None:
    """Fill ``out`` with the values of ``x`` in C order, starting at position ``start``."""
    slab = math.prod(x.shape[1:])
    first, offset = divmod(start, slab)
    if offset:
        head = min(slab - offset, len(out))
        _copy(x[first], offset, out[:head])
        first, out = first + 1, out[head:]
    count, tail = divmod(len(out), slab)
    body, target = x[first : first + count], out[: count * slab].reshape(count, *x.shape[1:])
    if x.ndim == 2 and x.dtype == out.dtype and _is_transposed(body):
        step, bits = body.strides[1] // x.itemsize, f"u{x.itemsize}"
        extent = (step * (slab - 1) + count,)
        memory = np.lib.stride_tricks.as_strided(
            body.view(bits), extent, (x.itemsize,), writeable=False
        )
        transpose(memory, step, out.view(bits), count, slab, aligned(STAGE, bits))
    else:
        np.copyto(target, body, casting="same_kind")
    if tail:
        _copy(x[first + count], 0, out[count * slab :])


def placed_at(piece: np.ndarray, start: int) -> np.ndarray:
    """Return a view whose element ``start`` is the piece's first. Earlier ones must not be read."""
    interface = dict(piece.__array_interface__)
    interface["data"] = ((interface["data"][0] - start * piece.itemsize) % 2**64, True)
    interface["shape"] = (start + len(piece),)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=piece))
