"""Computes how the blocks of a tensor are divided among threads."""

from functools import lru_cache

from anyquant.extend import Tiling
from anyquant_backends.kernels.cuda.records import BATCH, PACK, THREADS, Divisor, Layout, Walk

# The most items that a thread takes. A longer block is shared among several teams.
_TURNS = 16
_WARP = 32
# The fast paths number packs with 32 bits, and must be able to count past the last one.
_MOST_PACKS = 2**31


def ceil_div(number: int, size: int) -> int:
    return -(-number // size)


def divisor(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, (2**64 - 1) // value, 2**32 * (2**shift - value) // value + 1, shift)


@lru_cache(maxsize=1024)
def layout_of(tiling: Tiling) -> Layout:
    (batches, rows, columns), (depth, height, width) = tiling.view, tiling.tile
    count = batches * rows * columns
    if tiling.count == 1:
        rows, columns, height, width = 1, count, 1, count
    elif depth == height == 1 and columns % width == 0:  # The blocks are contiguous and full.
        rows, columns = 1, count
    band_blocks = ceil_div(columns, width)
    batch_blocks = ceil_div(rows, height) * band_blocks if depth == 1 else 0
    sizes = (rows, columns, height, width, ceil_div(columns, PACK), ceil_div(width, PACK))
    regular = _lines_start_at_packs(count, columns, width) and count < _MOST_PACKS * PACK
    whole_packs = count // PACK if regular else 0
    return Layout(*map(divisor, sizes), count, whole_packs, band_blocks, batch_blocks)


def _lines_start_at_packs(count: int, columns: int, width: int) -> bool:
    return (columns % PACK == 0 or columns == count) and (width % PACK == 0 or width == columns)


@lru_cache(maxsize=1024)
def walk_of(tiling: Tiling, turns: int = _TURNS) -> Walk:
    layout = layout_of(tiling)
    rows, columns = layout.rows.value, layout.columns.value
    height, width = layout.height.value, layout.width.value
    lines, line_stride = height, columns
    if tiling.count > 1 and tiling.tile[0] > 1:  # A block takes one row of every batch.
        lines, line_stride = tiling.tile[0], rows * columns
    unit = PACK if _lines_start_at_packs(layout.count, columns, width) else 1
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
        return 1  # A warp then reads across neighbouring blocks, instead of down one.
    # Several items per thread keep loads in flight, and share the cost of fitting a scale.
    wanted = ceil_div(items, 2 if items < 16 else 4)
    return min(1 << (wanted - 1).bit_length(), THREADS)


def owns_packs(walk: Walk) -> bool:
    """Return whether no byte of the packed stream holds codes of two blocks."""
    return bool(walk.unit == PACK)


def shares_of(walk: Walk) -> int:
    """Return the number of teams per block."""
    return int(walk.tasks // walk.blocks.value)


def team_threads(walk: Walk) -> int:
    return int(walk.tasks * walk.team)


def stream_threads(count: int) -> int:
    """Return the number of threads for ``count`` values, where each takes one batch of packs."""
    return ceil_div(count, BATCH * PACK)


def resident_packs(walk: Walk) -> int:
    """Return the packs per thread that keep a block in a team's registers, or 0 if none do."""
    if walk.layout.whole_packs * PACK != walk.layout.count or shares_of(walk) > 1:
        return 0
    return max(BATCH, 1 << (ceil_div(walk.share_items, walk.team) - 1).bit_length())


def group_shift(layout: Layout) -> int:
    """Return ``n`` if the tensor is consecutive groups of ``2**n`` packs within a warp, else 0."""
    packs = int(layout.run_packs.value)
    consecutive = layout.columns.value == layout.count == layout.whole_packs * PACK
    if not consecutive or layout.whole_packs % packs or _WARP % packs:
        return 0
    return packs.bit_length() - 1


def route_of(tiling: Tiling) -> str:
    """Name the variants and branches that a call takes for this tiling. Each route is probed."""
    walk = walk_of(tiling)
    if group_shift(walk.layout):
        kind = "groups"
    else:
        kind = f"{packs} packs" if (packs := resident_packs(walk)) else "two passes"
    traits = {
        "wide teams": walk.team > _WARP,
        "shared blocks": shares_of(walk) > 1,
        "unaligned": not owns_packs(walk),
    }
    return ", ".join([kind, *(name for name, applies in traits.items() if applies)])
