"""A tail-biting shift-register trellis on the Array API, as docs/files.md specifies it.

It follows Marcellin and Fischer (1990) and QTIP (Tseng et al., 2024). A value's state is a window
of the block's bits, and the next value's window starts ``bits`` further on. The bits that the two
windows share are called the overlap.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import anyquant as aq
from anyquant.common.arrays import flatten, floats, pick
from anyquant.extend import Array, clamp, device_of, namespace, pack_codes, replace, unpack_codes

SIZE = 64
SEAM = 16  # The first search covers this many values on each side of the block's start.
# Inputs and levels are multiples of 1 / GRID that differ by less than 16, so a squared error is
# exact in float32. A fused multiply-add then gives the same sum as separate steps do.
GRID, LARGEST_INPUT = 256, 11.0


@dataclass(frozen=True)
class Trellis:
    """A state times ``multiplier`` picks a quantile of the normal distribution as its level.

    An odd multiplier spreads the successors of every state evenly over the quantiles.
    """

    bits: int
    state_bits: int
    multiplier: int
    spread: float
    size = SIZE

    @property
    def name(self) -> str:
        return f"trellis{self.bits}"

    @property
    def nbytes(self) -> int:
        return SIZE * self.bits // 8

    @cached_property
    def levels(self) -> tuple[float, ...]:
        """The level of each state."""
        count, quantile = 2**self.state_bits, NormalDist(0, self.spread).inv_cdf
        ranks = (state * self.multiplier % count for state in range(count))
        return tuple(round(quantile((rank + 0.5) / count) * GRID) / GRID for rank in ranks)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "levels"}

    def decode(self, codes: Array) -> Array:
        xp, count = namespace(codes), codes.shape[0]
        symbols = unpack_codes(flatten(codes), self._symbol, count * SIZE)
        states = symbols = xp.reshape(xp.astype(symbols, xp.int32), (count, SIZE))
        for later in range(1, math.ceil(self.state_bits / self.bits)):
            states = states | (xp.roll(symbols, -later, axis=1) << (later * self.bits))
        states = flatten(states & (2**self.state_bits - 1))
        return xp.reshape(xp.take(floats(self.levels, codes), states), (count, SIZE))

    def encode(self, blocks: Array) -> Array:
        """Find the path of least squared error, among those with one likely overlap at the start.

        Trying every such overlap would take a search for each, and gains little.
        """
        xp, overlaps = namespace(blocks), 2 ** (self.state_bits - self.bits)
        blocks = xp.round(clamp(blocks, -LARGEST_INPUT, LARGEST_INPUT) * GRID) / GRID
        free = xp.zeros((blocks.shape[0], overlaps), dtype=xp.float32, device=device_of(blocks))
        seam = xp.concat([blocks[:, -SEAM:], blocks[:, :SEAM]], axis=1)
        costs = self._costs(seam, free)
        start = self._path(seam[:, :SEAM], costs, xp.argmin(costs[0], axis=1))[-1]
        others = xp.arange(overlaps, dtype=start.dtype, device=device_of(blocks)) != start[:, None]
        path = self._path(blocks, self._costs(blocks, replace(free, others, math.inf)), start)
        symbols = xp.astype(xp.stack(path[:-1], axis=1) & (2**self.bits - 1), xp.uint8)
        return xp.reshape(pack_codes(symbols, self._symbol), (-1, self.nbytes))

    @property
    def _symbol(self) -> aq.Int:
        return aq.Int(self.bits, signed=False)

    def _costs(self, blocks: Array, final: Array) -> list[Array]:
        """Run Viterbi's algorithm backwards: the least error from each overlap at each position."""
        xp, (count, overlaps), costs = namespace(blocks), final.shape, [final]
        levels = xp.reshape(floats(self.levels, blocks), (overlaps, -1))
        for position in reversed(range(blocks.shape[1])):
            errors = blocks[:, position, None, None] - levels
            totals = errors * errors + costs[-1][:, :, None]
            costs.append(xp.min(xp.reshape(totals, (count, -1, overlaps)), axis=1))
        return costs[::-1]

    def _path(self, blocks: Array, costs: list[Array], start: Array) -> list[Array]:
        """Return the overlap before each value and after the last. Ties go to the lower state."""
        xp, overlaps, path = namespace(blocks), costs[0].shape[1], [start]
        levels = floats(self.levels, blocks)
        branches = xp.arange(2**self.bits, dtype=start.dtype, device=device_of(blocks)) * overlaps
        for position in range(blocks.shape[1]):
            states = path[-1][:, None] + branches
            chosen = xp.reshape(xp.take(levels, flatten(states)), states.shape)
            errors = blocks[:, position, None] - chosen
            totals = errors * errors + pick(costs[position + 1], states >> self.bits)
            path.append((path[-1] + xp.argmin(totals, axis=1) * overlaps) >> self.bits)
        return path


# The multipliers and spreads gave the least error on normal values. Files depend on them.
_BEST = (
    Trellis(2, 10, 263, 1.05),
    Trellis(3, 10, 123, 1.1),
    Trellis(4, 12, 249, 1.1),
    Trellis(5, 12, 639, 1.1),
    Trellis(6, 12, 1693, 1.15),
)
CODES = {code.name: code for code in _BEST}
