"""Moves bits about within each row of a matrix of bytes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from anyquant.extend import Array, accelerated, device_of, namespace


class Move(NamedTuple):
    """Puts ``(byte >> shift & mask) ^ flip`` of ``length`` bytes at bit ``position`` of others."""

    start: int
    length: int
    shift: int
    mask: int
    flip: int
    to: int
    position: int


Moves = tuple[Move, ...]
# Each piece is the name of a source, and the number of bits that it takes next from that source.
Stream = tuple[tuple[str, int], ...]


def stream_moves(stream: Stream, widths: Mapping[str, int]) -> dict[str, Moves]:
    """Return the moves that join the pieces, lowest bits first, for each source.

    A source has ``widths`` bits in each of its bytes, or else all eight.
    """
    moves, taken, position = defaultdict[str, list[Move]](list), Counter[str](), 0
    for source, left in stream:
        while left:
            width, own = widths.get(source, 8), moves[source]
            (start, shift), (to, at) = divmod(taken[source], width), divmod(position, 8)
            count = min(left, width - shift, 8 - at)
            move, run = Move(start, 1, shift, 2**count - 1, 0, to, at), own[-1].length if own else 0
            if own and own[-1] == move._replace(start=start - run, length=run, to=to - run):
                move = own.pop()._replace(length=run + 1)
            own.append(move)
            taken[source], position, left = taken[source] + count, position + count, left - count
    return {source: tuple(own) for source, own in moves.items()}


@cache
def reversed_moves(moves: Moves) -> Moves:
    return tuple(
        move._replace(start=move.to, to=move.start, shift=move.position, position=move.shift)
        for move in moves
    )


def moved_bits(*sources: tuple[Array, Moves]) -> Array:
    """Apply each matrix's moves, and return the rows that they build. Every byte must get bits."""
    largest = max((matrix for matrix, _ in sources), key=lambda matrix: matrix.shape[1])
    if (moved := accelerated("ggml.move_bits", largest, sources)) is not None:
        return moved
    xp, parts, first = namespace(largest), defaultdict(list), 0
    for matrix, moves in sources:
        for start, length, shift, mask, flip, to, position in moves:
            for step in range(length):
                parts[to + step].append((first + start + step, shift, mask, flip, position))
        first += matrix.shape[1]
    rows = xp.concat([matrix for matrix, _ in sources], axis=1)
    # Each pass gives every byte of the result one more of its parts.
    for own in zip_longest(*(parts[at] for at in sorted(parts)), fillvalue=(0,) * 5):
        columns, *rest = zip(*own, strict=True)
        taken = xp.take(rows, xp.asarray(columns, device=device_of(rows)), axis=1)
        shifts, masks, flips, positions = xp.unstack(
            xp.asarray(rest, dtype=xp.uint8, device=device_of(rows))
        )
        bits = ((taken >> shifts & masks) ^ flips) << positions
        moved = bits if moved is None else moved | bits
    return moved
