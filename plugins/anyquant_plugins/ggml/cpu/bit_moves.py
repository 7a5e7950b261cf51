"""The kernel that converts between codes and GGUF's records."""

import numpy as np
from numpy.typing import NDArray

from anyquant_backends.toolkit import LANES, kernel, load_ints, store_ints
from anyquant_plugins.ggml.cpu.array_types import Bytes

_ROWS = 64  # Each move goes through this many rows, which stay in the cache.


@kernel
def move(
    rows: Bytes,
    first: int,
    stop: int,
    widths: tuple[int, int],
    moves: NDArray[np.int64],
    out: Bytes,
) -> None:
    """``moves`` has the fields of a ``Move`` in each row. The bits are added to ``out``."""
    for top in range(first, stop, _ROWS):
        bottom = min(top + _ROWS, stop)
        for at in range(len(moves)):
            start, length, shift, mask, flip, to, position = moves[at]
            for step in range(0, length, LANES):
                for row in range(top, bottom):
                    source, target = row * widths[0] + start + step, row * widths[1] + to + step
                    bits = (load_ints(rows, source, length - step) >> shift & mask) ^ flip
                    held = load_ints(out, target, length - step)
                    store_ints(out, target, length - step, held | bits << position)
