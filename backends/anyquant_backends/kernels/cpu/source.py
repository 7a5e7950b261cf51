"""Input of any strides and dtype, in pieces that kernels can read, without a copy of it all."""

import math
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

import numpy as np

from anyquant.extend import Array, dtype_name
from anyquant_backends.kernels.cpu import views
from anyquant_backends.kernels.cpu.transposing import transpose

_PIECE = 2**17  # values; a piece stays in a core's own cache
_BAND = 64  # rows of a transposed matrix: each visit to a column reads this many values
_LINE = 64  # bytes

Piece = tuple[Array, int, int]


class Source:
    """With ``finite_only``, NaN and infinity read as zero."""

    def __init__(self, x: Array, finite_only: bool = False) -> None:
        self._x, self._finite_only, flags = x, finite_only, x.flags
        self._direct = dtype_name(x.dtype) in views.tags()
        plain = self._direct and flags.c_contiguous and flags.aligned
        self._flat = views.readable(x) if plain and not finite_only else None

    def pieces(self, start: int, stop: int, multiple: int = 8) -> Iterable[Piece]:
        """``(flat, start, stop)``, where ``flat`` may be read only between those positions."""
        if self._flat is not None:
            return ((self._flat, start, stop),)
        return self._copies(start, stop, multiple)

    def _copies(self, start: int, stop: int, multiple: int) -> Iterator[Piece]:
        x, size = self._x, _PIECE
        if _is_transposed(x) and _BAND * x.shape[-1] <= 8 * _PIECE:
            size = -(-_PIECE // (_BAND * x.shape[-1])) * _BAND * x.shape[-1]
        size = -(-size // multiple) * multiple
        scratch = np.empty(min(size, stop - start) + _LINE, x.dtype if self._direct else np.float32)
        scratch = scratch[-scratch.ctypes.data % _LINE // scratch.itemsize :]
        while start < stop:
            end = min(start - start % size + size, stop)
            piece = scratch[: end - start]
            with np.errstate(over="ignore", invalid="ignore"):
                _copy(x if x.ndim else x[None], start, piece)
                if self._finite_only:
                    piece[~np.isfinite(piece)] = 0
            yield _placed_at(views.readable(piece), start), start, end
            start = end


def _is_transposed(x: Array) -> bool:
    if x.ndim < 2 or x.shape[-2] < 16 or not x.flags.aligned:
        return False
    return bool(x.strides[-2] == x.itemsize < x.strides[-1] and x.strides[-1] % x.itemsize == 0)


def _copy(x: Array, start: int, out: Array) -> None:
    """The values of ``x`` from position ``start`` in C order: whole slabs, and the two ends."""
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
        transpose(memory, step, out.view(bits), count, slab)
    else:
        np.copyto(target, body, casting="same_kind")
    if tail:
        _copy(x[first + count], 0, out[count * slab :])


def _placed_at(piece: Array, start: int) -> Array:
    """An array whose element ``start`` is the piece's first; what lies before is never read."""
    interface = dict(piece.__array_interface__)
    interface["data"] = ((interface["data"][0] - start * piece.itemsize) % 2**64, True)
    interface["shape"] = (start + len(piece),)
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=piece))
