"""A tail-biting shift-register trellis on the Array API, as docs/files.md specifies it.

It follows Marcellin and Fischer (1990) and QTIP (Tseng et al., 2024). A value's state is a window
of the block's bits, and the next value's window starts ``bits`` further on. The bits that the two
windows share are called the overlap.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import anyquant as aq
from anyquant.common.arrays import flatten, floats, pick
from anyquant.extend import Array, clamp, device_of, namespace, pack_codes, replace, unpack_codes

SIZE = 64
SEAM = 16  # The first search covers this many values on each side of the block's start.
# Inputs and levels are multiples of 1 / GRID that differ by less than 16, so a squared error is
# exact in float32. A fused multiply-add then gives the same sum as separate steps do.
GRID, LARGEST_INPUT = 256, 11.0
_BIT = aq.Codebook((0.0, 1.0), "bit")


@dataclass(frozen=True)
class Ring(ABC):
    """The states and the search. A subclass gives the level of a state times ``multiplier``.

    An odd multiplier spreads the successors of every state evenly over the levels.
    """

    bits: int
    state_bits: int
    multiplier: int
    size = SIZE

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def level(self, state: int) -> float: ...

    @property
    def nbytes(self) -> int:
        return SIZE * self.bits // 8

    @cached_property
    def state_levels(self) -> tuple[float, ...]:
        return tuple(map(self.level, range(2**self.state_bits)))

    @cached_property
    def grid_levels(self) -> tuple[float, ...]:
        """The levels as the search sees them."""
        return tuple(round(level * GRID) / GRID for level in self.state_levels)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.endswith("levels")}

    def decode(self, codes: Array) -> Array:
        xp, count = namespace(codes), codes.shape[0]
        symbols = unpack_codes(flatten(codes), self._symbol, count * SIZE)
        states = symbols = xp.reshape(xp.astype(symbols, xp.int32), (count, SIZE))
        for later in range(1, math.ceil(self.state_bits / self.bits)):
            states = states | (xp.roll(symbols, -later, axis=1) << (later * self.bits))
        states = flatten(states & (2**self.state_bits - 1))
        return xp.reshape(xp.take(floats(self.state_levels, codes), states), (count, SIZE))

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
    def _symbol(self) -> aq.Format:
        return aq.Int(self.bits, signed=False) if self.bits > 1 else _BIT

    def _costs(self, blocks: Array, final: Array) -> list[Array]:
        """Run Viterbi's algorithm backwards: the least error from each overlap at each position."""
        xp, (count, overlaps), costs = namespace(blocks), final.shape, [final]
        levels = xp.reshape(floats(self.grid_levels, blocks), (overlaps, -1))
        for position in reversed(range(blocks.shape[1])):
            errors = blocks[:, position, None, None] - levels
            totals = errors * errors + costs[-1][:, :, None]
            costs.append(xp.min(xp.reshape(totals, (count, -1, overlaps)), axis=1))
        return costs[::-1]

    def _path(self, blocks: Array, costs: list[Array], start: Array) -> list[Array]:
        """Return the overlap before each value and after the last. Ties go to the lower state."""
        xp, overlaps, path = namespace(blocks), costs[0].shape[1], [start]
        levels = floats(self.grid_levels, blocks)
        branches = xp.arange(2**self.bits, dtype=start.dtype, device=device_of(blocks)) * overlaps
        for position in range(blocks.shape[1]):
            states = path[-1][:, None] + branches
            chosen = xp.reshape(xp.take(levels, flatten(states)), states.shape)
            errors = blocks[:, position, None] - chosen
            totals = errors * errors + pick(costs[position + 1], states >> self.bits)
            path.append((path[-1] + xp.argmin(totals, axis=1) * overlaps) >> self.bits)
        return path


@dataclass(frozen=True)
class Trellis(Ring):
    """The levels are quantiles of the normal distribution, which a decoder must look up."""

    spread: float

    @property
    def name(self) -> str:
        return f"trellis{self.bits}"

    def level(self, state: int) -> float:
        count = 2**self.state_bits
        rank = state * self.multiplier % count
        return round(NormalDist(0, self.spread).inv_cdf((rank + 0.5) / count) * GRID) / GRID


class _Shorts:
    """The products of signed 16-bit integers that every vector unit has, on Python's integers."""

    @staticmethod
    def low(a: int, b: int) -> int:
        return (a * b + 2**15) % 2**16 - 2**15

    @staticmethod
    def high(a: int, b: int) -> int:
        return a * b >> 16

    @staticmethod
    def square(a: int) -> int:
        return a * a + 2**14 >> 15


@dataclass(frozen=True)
class ComputedTrellis(Ring):
    """The levels are an odd polynomial of a uniform number, which is near the normal quantiles."""

    squarings: int
    slope: int
    is_curved: bool
    spread: int

    @property
    def name(self) -> str:
        return f"tcq{self.bits}"

    @property
    def unit(self) -> float:
        """The level that the integer 1 stands for. Every level is exact in float32."""
        return self.spread / 2**20

    def level(self, state: int) -> float:
        return float(self.integer_level(state, _Shorts) * self.unit)

    def integer_level(self, state: Any, shorts: Any) -> Any:
        """Return a level in units. The CPU kernels run this same rule on vectors of states."""
        power = uniform = shorts.low(state, self.multiplier << 16 - self.state_bits)
        slope = (shorts.square(uniform) >> 3) + self.slope if self.is_curved else self.slope
        for _ in range(self.squarings):
            power = shorts.square(power)
        return shorts.high(uniform, shorts.high(power, power) + slope)


# These constants gave the least error on normal values. Files depend on them.
_BEST = (
    ComputedTrellis(1, 8, 115, 0, 16383, False, 120),
    ComputedTrellis(2, 10, 233, 1, 16383, False, 160),
    ComputedTrellis(3, 10, 123, 2, 15883, False, 195),
    ComputedTrellis(4, 12, 263, 2, 13500, False, 237),
    ComputedTrellis(5, 12, 1663, 4, 10000, True, 303),
    ComputedTrellis(6, 12, 1217, 4, 10500, True, 288),
    Trellis(2, 10, 263, 1.05),
    Trellis(3, 10, 123, 1.1),
    Trellis(4, 12, 249, 1.1),
    Trellis(5, 12, 639, 1.1),
    Trellis(6, 12, 1693, 1.15),
)
CODES = {code.name: code for code in _BEST}
