"""Describes a tiling in the form that kernels traverse: runs of adjacent values in memory order."""

import math
from functools import lru_cache
from typing import NamedTuple

from anyquant.extend import Tiling
from anyquant_backends.kernels.cpu.compiler import by_record, helper, record


@record
class Layout(NamedTuple):
    """Rows of ``columns`` values, cut into runs of ``width`` that each share a block."""

    rows: int  # The rows in one batch.
    columns: int
    height: int
    width: int
    band_blocks: int  # The number of blocks across a row.
    batch_blocks: int  # The number of blocks per batch, or 0 if batches share their blocks.


class Striped(Layout):
    """A layout in which each column has its own block, and a run is a whole row."""


def _never(layout: Layout) -> bool:
    return False


def _always(layout: Layout) -> bool:
    return True


# This is decided at compile time, so inner loops do not branch on it.
is_striped = by_record(Layout=_never, Striped=_always)


class RunBounds(NamedTuple):
    stop: int
    row_stop: int
    block: int  # The block of the run's first value.


@lru_cache(maxsize=1024)
def layout_of(tiling: Tiling) -> Layout:
    (batches, rows, columns), (depth, height, width) = tiling.view, tiling.tile
    if depth == height == 1 and columns % width == 0:  # The blocks are contiguous and full.
        rows, columns, batches = 1, batches * rows * columns, 1
    band_blocks = -(-columns // width)
    batch_blocks = -(-rows // height) * band_blocks if depth == 1 else 0
    if width == 1 < columns:
        return Striped(rows, columns, height, columns, band_blocks, batch_blocks)
    return Layout(rows, columns, height, width, band_blocks, batch_blocks)


@lru_cache(maxsize=1024)
def period_of(tiling: Tiling) -> tuple[int, int]:
    """Return the length of the shortest span that always holds whole blocks, and their number."""
    (batches, rows, columns), (depth, height, width) = tiling.view, tiling.tile
    if depth > 1:
        return math.prod(tiling.view), tiling.count
    if height == 1 and columns % width == 0:
        return width, 1
    if batches == 1 or rows % height == 0:
        return height * columns, tiling.grid[2]
    return rows * columns, tiling.count // batches


@helper
def run_at(layout: Layout, position: int) -> RunBounds:
    """Return the rest of the run that ``position`` lies in."""
    row, column = divmod(position, layout.columns)
    batch, row = divmod(row, layout.rows)
    block = batch * layout.batch_blocks + row // layout.height * layout.band_blocks
    row_stop = position - column + layout.columns
    if is_striped(layout):
        return RunBounds(row_stop, row_stop, block + column)
    index, offset = divmod(column, layout.width)
    return RunBounds(min(position - offset + layout.width, row_stop), row_stop, block + index)


@helper
def run_after(layout: Layout, run: RunBounds) -> RunBounds:
    if run.stop == run.row_stop:
        return run_at(layout, run.stop)
    return RunBounds(min(run.stop + layout.width, run.row_stop), run.row_stop, run.block + 1)
