"""Launch arithmetic: how a tiling is walked, and by how many threads."""

from functools import lru_cache

from anyquant.extend import Tiling
from anyquant_backends.kernels.cuda.records import PACK, THREADS, Divisor, Layout, Walk

# Items that a thread takes before a long block is shared out among several teams.
_TURNS = 16
_WARP = 32


def ceil_div(number: int, size: int) -> int:
    return -(-number // size)


def divisor(value: int) -> Divisor:
    return Divisor(value, (2**64 - 1) // value)


@lru_cache(maxsize=1024)
def layout_of(tiling: Tiling) -> Layout:
    (batches, rows, columns), (depth, height, width) = tiling.view, tiling.tile
    count = batches * rows * columns
    if tiling.count == 1:
        rows, columns, height, width = 1, count, 1, count
    elif depth == height == 1 and columns % width == 0:  # whole blocks, one after another
        rows, columns = 1, count
    band_blocks = ceil_div(columns, width)
    batch_blocks = ceil_div(rows, height) * band_blocks if depth == 1 else 0
    return Layout(*map(divisor, (rows, columns, height, width)), count, band_blocks, batch_blocks)


@lru_cache(maxsize=1024)
def walk_of(tiling: Tiling, turns: int = _TURNS) -> Walk:
    layout = layout_of(tiling)
    rows, columns = layout.rows.value, layout.columns.value
    height, width = layout.height.value, layout.width.value
    lines, line_stride = height, columns
    if tiling.count > 1 and tiling.tile[0] > 1:  # a block takes one row of every batch
        lines, line_stride = tiling.tile[0], rows * columns
    # Packs can be loaded whole if every line starts at one.
    rows_aligned = columns % PACK == 0 or columns == layout.count
    unit = PACK if rows_aligned and (width % PACK == 0 or width == columns) else 1
    line_items = ceil_div(width, unit)
    items = lines * line_items
    team = _team_size(items, line_items, layout.band_blocks)
    share_items = min(items, team * turns * PACK // unit)
    divisors = (tiling.count, layout.band_blocks, ceil_div(rows, height), line_items)
    tasks = tiling.count * ceil_div(items, share_items)
    shift = team.bit_length() - 1
    return Walk(
        layout, *map(divisor, divisors), tasks, lines, line_stride, share_items, unit, team, shift
    )


def _team_size(items: int, line_items: int, side_by_side: int) -> int:
    if line_items == 1 and side_by_side >= _WARP:
        return 1  # a warp reads across neighbouring blocks instead of down one
    # Several items per thread keep loads in flight, and share the cost of fitting a scale.
    wanted = ceil_div(items, 2 if items < 16 else 4)
    return min(1 << (wanted - 1).bit_length(), THREADS)


def owns_packs(walk: Walk) -> bool:
    """Whether no byte of the packed stream holds codes of two blocks."""
    return bool(walk.unit == PACK)


def shares_of(walk: Walk) -> int:
    """The number of teams per block."""
    return int(walk.tasks // walk.blocks.value)


def team_threads(walk: Walk) -> int:
    return int(walk.tasks * walk.team)


def stream_threads(count: int) -> int:
    """Two packs each, so that one is fetched while the other is used."""
    return ceil_div(count, 2 * PACK)
