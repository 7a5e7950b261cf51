"""Moves bits about within each row of a matrix of bytes."""

from collections import defaultdict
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


def moved_bits(*sources: tuple[Array, Moves]) -> Array:
    """Return the rows of bytes that each matrix's moves make together. They must reach them all."""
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
