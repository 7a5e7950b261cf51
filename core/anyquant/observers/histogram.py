"""A histogram with fixed bins, indexed by a value's sign, exponent and leading mantissa bits.

An octave is the range between two consecutive powers of two. Each block keeps only its highest
occupied octaves. That choice does not depend on the order of the batches, and an outlier, however
large, takes up only one octave.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple

from anyquant.common.arrays import (
    Array,
    clamp,
    count_dtype,
    device_of,
    floats,
    lookup,
    namespace,
    pick,
    rank_within,
    replace,
)
from anyquant.definition.counting import OCTAVES, Binning
from anyquant.definition.ranges import Range
from anyquant.methods.blocks import Blocks
from anyquant.observers.block_batches import by_runs, joined, select, split
from anyquant.observers.calibrator import Calibrator, Statistics
from anyquant.observers.extremes import extremes_of, merge_extremes

KEPT_OCTAVES = 30
_TENSOR_BITS, _CHANNEL_BITS = 8, 5


class Bins(NamedTuple):
    """Bins in ascending order along the last axis, one row per block. Unused bins have width 0."""

    centres: Array
    widths: Array
    counts: Array


@dataclass(frozen=True)
class Histogram:
    """A histogram per block. Build it as ``Histogram(**statistics)`` in a ``HistogramCalibrator``.

    Attributes:
        low: each block's minimum.
        high: each block's maximum.
        octaves: the biased float32 exponents of the kept octaves, of shape (blocks, kept), in
            descending order. 0 marks an unused slot.
        counts: the bins' counts, of shape (blocks, 2, kept, bins). Axis 1 is positive, negative.
        faint: the number of nonzero values below the kept octaves, of shape (blocks, 2).
        zeros: the number of zeros in each block.
    """

    low: Array
    high: Array
    octaves: Array
    counts: Array
    faint: Array
    zeros: Array

    @cached_property
    def signs(self) -> Array:
        """The number of positive and of negative values, of shape (blocks, 2)."""
        return _totals(self.counts) + self.faint

    @cached_property
    def total(self) -> Array:
        """The number of values in each block."""
        return self.signs[:, 0] + self.signs[:, 1] + self.zeros

    @cached_property
    def signed(self) -> Bins:
        """The bins from the most negative value to the most positive. The middle bin has zeros."""
        xp, (centres, widths, counts) = namespace(self.low), self._sides
        nothing = xp.zeros_like(centres[:, :1])
        return Bins(
            xp.concat([-xp.flip(centres, axis=1), nothing, centres], axis=1),
            xp.concat([xp.flip(widths, axis=1), nothing, widths], axis=1),
            xp.concat(
                [xp.flip(counts[:, 1, :], axis=1), self.zeros[:, None], counts[:, 0, :]], axis=1
            ),
        )

    def by_runs(self, compute: Callable[["Histogram", slice], Statistics]) -> Statistics:
        """Call ``compute(part, run)`` on each run of consecutive blocks, and join the results.

        ``part`` is the histogram of the blocks in the slice ``run``, and ``compute`` returns named
        arrays with a row per block. Temporaries then take the memory of only one run.
        """
        arrays = {field.name: getattr(self, field.name) for field in fields(Histogram)}
        return by_runs(
            self.low.shape[0], self.low, lambda run: compute(Histogram(**select(arrays, run)), run)
        )

    def trimmed(self, skipped: Array, two_sided: bool) -> Range:
        """Return the range without the ``skipped`` outermost values, to within half a bin.

        ``skipped`` and the result have a row per block. If ``two_sided``, that many values are
        dropped from each tail; otherwise those of the largest magnitude are.
        """
        ends = self.by_runs(lambda part, run: part._trimmed(skipped[run, :], two_sided)._asdict())
        return Range(**ends)

    def _trimmed(self, skipped: Array, two_sided: bool) -> Range:
        xp, (centres, _, counts) = namespace(self.low), self.signed
        low, high = self.low[:, None], self.high[:, None]
        if not two_sided:
            middle = counts.shape[1] // 2
            centres = centres[:, middle:]
            folded = counts[:, middle + 1 :] + xp.flip(counts[:, :middle], axis=1)
            counts = xp.concat([self.zeros[:, None], folded], axis=1)
        running = xp.cumulative_sum(counts, axis=1)

        def value_after(passed: Array) -> Array:
            return pick(centres, clamp(rank_within(running, passed), high=counts.shape[1] - 1))

        top = value_after(running[:, -1:] - 1 - skipped)
        bottom = value_after(skipped) if two_sided else -top
        whole = skipped == 0
        return Range(
            xp.where(whole, low, clamp(bottom, low, high)),
            xp.where(whole, high, clamp(top, low, high)),
        )

    @cached_property
    def _sides(self) -> Bins:
        """Bins over the nonzero magnitudes, with counts of shape (blocks, 2 signs, bins)."""
        xp, (count, _, kept, bins) = namespace(self.low), self.counts.shape
        table = floats((0, *(2.0**exponent for exponent in range(-126, 128))), self.low)
        powers = lookup(table, xp.flip(self.octaves, axis=1))[:, :, None]
        steps = xp.arange(bins, dtype=xp.float32, device=device_of(powers))
        centres = xp.reshape(powers * (1 + (steps + 0.5) / bins), (count, kept * bins))
        widths = xp.reshape(powers * xp.full_like(steps, 1 / bins), (count, kept * bins))
        counts = xp.reshape(xp.flip(self.counts, axis=2), (count, 2, kept * bins))
        floor = powers[:, 0, :]
        return Bins(
            xp.concat([floor * 0.5, centres], axis=1),
            xp.concat([floor, widths], axis=1),
            xp.concat([self.faint[:, :, None], counts], axis=2),
        )


class HistogramCalibrator(Calibrator):
    """A calibrator that gathers a ``Histogram``. A subclass implements only ``choose``."""

    def measure(self, blocks: Blocks) -> Statistics:
        return joined(blocks.count, ((run, self._measure_run(part)) for run, part in split(blocks)))

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        def merged(run: slice) -> Statistics:
            return self._merge_run(select(first, run), select(second, run))

        return by_runs(first["low"].shape[0], first["low"], merged)

    def _measure_run(self, blocks: Blocks) -> Statistics:
        xp = namespace(blocks.values)
        bits = _TENSOR_BITS if blocks.scheme.per_tensor else _CHANNEL_BITS
        # Binning every octave saves a second pass, which pays once values outnumber the bins.
        dense = blocks.size >= 4 * OCTAVES << bits
        counts = blocks.count_bins(Binning(bits if dense else 0))
        totals = xp.sum(counts, axis=3)
        every = xp.arange(OCTAVES, dtype=xp.int32, device=device_of(totals))
        occupied = (totals[:, 0, :] + totals[:, 1, :] > 0) & (every > 0)
        octaves = _highest(every * xp.astype(occupied, xp.int32))
        if dense:
            counts = _regroup(counts, octaves, octaves > 0)
        else:
            above = xp.cumulative_sum(xp.astype(occupied, xp.int32), axis=1, dtype=xp.int32)
            slots = replace(
                clamp(above[:, -1:] - above, high=KEPT_OCTAVES), ~occupied, KEPT_OCTAVES
            )
            counts = blocks.count_bins(Binning(bits, slots, KEPT_OCTAVES + 1))
            counts = counts[:, :, :KEPT_OCTAVES, :]
        return {
            **extremes_of(blocks),
            "octaves": octaves,
            "counts": counts,
            "faint": xp.sum(totals[:, :, 1:], axis=2) - _totals(counts),
            "zeros": xp.astype(totals[:, 0, 0], totals.dtype, copy=True),
        }

    def _merge_run(self, first: Statistics, second: Statistics) -> Statistics:
        xp = namespace(first["low"])
        both = xp.sort(xp.concat([first["octaves"], second["octaves"]], axis=1), axis=1)
        repeated = both[:, :-1] == both[:, 1:]
        octaves = _highest(xp.concat([replace(both[:, :-1], repeated, 0), both[:, -1:]], axis=1))

        def aligned(part: Statistics) -> Array:
            same = (octaves[:, :, None] == part["octaves"][:, None, :]) & (octaves[:, :, None] > 0)
            places = xp.argmax(xp.astype(same, xp.int8), axis=2)
            return _regroup(part["counts"], places, xp.any(same, axis=2))

        counts = aligned(first) + aligned(second)
        return {
            **merge_extremes(first, second),
            "octaves": octaves,
            "counts": counts,
            "faint": Histogram(**first).signs + Histogram(**second).signs - _totals(counts),
            "zeros": first["zeros"] + second["zeros"],
        }


def _totals(counts: Array) -> Array:
    return namespace(counts).sum(counts, axis=(2, 3))


def _highest(octaves: Array) -> Array:
    return -namespace(octaves).sort(-octaves, axis=1)[:, :KEPT_OCTAVES]


def _regroup(counts: Array, places: Array, used: Array) -> Array:
    """Return ``counts[block, :, places[block]]`` for each block, with zeros where not ``used``."""
    xp, (count, _, depth, bins), wide = namespace(counts), counts.shape, count_dtype(counts)
    sides = xp.reshape(xp.arange(2 * count, dtype=wide, device=device_of(counts)), (count, 2, 1))
    rows = xp.reshape(sides * depth + xp.astype(places, wide)[:, None, :], (-1,))
    taken = xp.take(xp.reshape(counts, (-1, bins)), rows, axis=0)
    return xp.reshape(taken, (count, 2, -1, bins)) * xp.astype(used, wide)[:, None, :, None]
