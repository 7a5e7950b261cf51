"""Cutting a tensor into pieces: ranges of rows that are read, quantized and written separately."""

import math
from collections.abc import Iterator

from anyquant.common.arrays import Array, Shape
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

PIECE = 2**21  # A piece holds about this many values.
_WORD = 32  # This many rows fill whole words, whatever the bit width and the packing axis.

Rows = range | None  # None stands for the whole tensor, in its own shape.


def row_multiple(info: TensorInfo) -> int | None:
    """Return how many rows make whole blocks and whole bytes, or None if no cut is possible.

    A scale that all rows share does not prevent cutting, though choosing it takes an extra pass.
    """
    if info.scheme is None:
        return 1
    if info.scheme.has_runs and (info.scheme.run_axis != -1 or len(info.shape) < 2):
        return None
    height = _height(info.scheme, info.shape)
    return height and math.lcm(_WORD, height)


def spans_rows(scheme: Scheme, shape: Shape) -> bool:
    """Return whether each block extends over all the rows, as with a per-tensor scale."""
    return scheme.scaled and scheme.block_shape(shape)[:1] == (None,)


def _height(scheme: Scheme, shape: Shape) -> int | None:
    if scheme.per_tensor or not shape:
        return 1
    if len(shape) > 2 and (scheme.axis is not None or _straddles(scheme, shape)):
        return None
    height = scheme.block_shape(shape)[-2:][0]
    if height is None:
        return 1
    nested = [_packed_height(part, scheme.scale_shape(shape)) for part in scheme.parts.values()]
    return height * math.lcm(*filter(None, nested)) if all(nested) else None


def _packed_height(part: Scheme | None, grid: Shape) -> int | None:
    if part is None:
        return 1
    height = _height(part, grid)
    return height and math.lcm(height, 8 if part.element.bits % 8 else 1)


def _straddles(scheme: Scheme, shape: Shape) -> bool:
    """Return whether a tile would reach from one matrix of a stack into the next."""
    height = scheme.block_shape(shape)[-2]
    return height is None or shape[-2] % height != 0


def cut(checkpoint: Checkpoint, name: str, multiple: int | None = 1, times: int = 1) -> list[Rows]:
    """Return the row ranges of a tensor's pieces, or ``[None]`` if it is read whole.

    Each piece but the last has a multiple of ``multiple`` rows. None forbids cutting. Pieces are
    ``times`` as large as usual.
    """
    info = checkpoint.tensors[name]
    own = row_multiple(info)
    if checkpoint.read_rows is None or not own or not multiple or info.size <= PIECE * times:
        return [None]
    multiple, rows = math.lcm(own, multiple, checkpoint.row_multiples.get(name, 1)), info.rows
    step = max(PIECE * times * rows // info.size // multiple, 1) * multiple
    if step >= rows:
        return [None]
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def read_piece(checkpoint: Checkpoint, name: str, rows: Rows) -> Array | QuantizedTensor:
    if rows is None or checkpoint.read_rows is None:
        return checkpoint.read(name)
    return checkpoint.read_rows(name, rows)


def read_pieces(
    checkpoint: Checkpoint, name: str, multiple: int | None = 1
) -> Iterator[Array | QuantizedTensor]:
    return (read_piece(checkpoint, name, rows) for rows in cut(checkpoint, name, multiple))


def label(name: str, rows: Rows) -> str:
    """Return a piece's name for error messages, in which indices count from its first row."""
    return f"{name}, counting from row {rows.start}" if rows and rows.start else name
