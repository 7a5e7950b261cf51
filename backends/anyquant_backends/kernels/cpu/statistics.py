"""The operations that observers need, on NumPy arrays."""

import math
from typing import Any

import numpy as np

from anyquant import Float, Params, Scheme
from anyquant.definition.tiling import tiling_of
from anyquant.extend import Array, Binning, Range, Rounding, Sums, Tally, Tiling
from anyquant_backends.kernels.cpu import counts, error_sums, order_statistics, scales, views
from anyquant_backends.kernels.cpu.elements import INFINITY
from anyquant_backends.kernels.cpu.layout import layout_of
from anyquant_backends.kernels.cpu.records import (
    NEAREST,
    PLAIN,
    describe_rounding,
    element_of,
    rounding_limits,
)
from anyquant_backends.kernels.cpu.source import PieceReader
from anyquant_backends.kernels.cpu.threaded import ThreadedKernels, Totals
from anyquant_backends.kernels.cpu.watchers import Counter, Reach


class StatisticsKernels(ThreadedKernels):
    def encode_tallied(
        self, x: np.ndarray, scheme: Scheme, params: Params, rounding: Rounding
    ) -> tuple[np.ndarray, Tally]:
        element = element_of(scheme, rounding)
        mode = describe_rounding(rounding, element, finite=True)
        if mode is None or not isinstance(scheme.element, Float):
            return super().encode_tallied(x, scheme, params, rounding)
        source, tiling = PieceReader(x), tiling_of(scheme, x.shape)
        given, output = views.block_params(params), views.Output(x, scheme, False)
        limits = rounding_limits(scheme.element)

        def task(flat: np.ndarray, start: int, stop: int, totals: np.ndarray) -> None:
            counter = Counter(totals[0], totals[1], totals[2], *limits)
            setup: Any = (layout_of(tiling), element, mode, given, output.sink(), counter)
            counts.encode_counted(flat, start, stop, *setup)

        def combine(parts: list[np.ndarray]) -> Array:
            totals: Array = np.sum(parts, axis=0, dtype=np.int64)
            totals[0] = np.max(parts, axis=0)[0]
            return totals

        totals = self.reduce(task, source, tiling, Totals((3, tiling.count), np.int32, combine))
        if mode is PLAIN and totals[0].max() >= INFINITY:
            mode = NEAREST
            totals = self.reduce(task, source, tiling, Totals((3, tiling.count), np.int32, combine))
        amax = np.minimum(totals[0], INFINITY).astype(np.int32).view(np.float32)
        return output.result(), Tally(amax, *totals[1:].astype(np.int64))

    def count_bins(self, x: np.ndarray, scheme: Scheme, binning: Binning) -> np.ndarray:
        return self.survey(x, scheme, binning)[0]

    def survey(
        self, x: np.ndarray, scheme: Scheme, binning: Binning
    ) -> tuple[np.ndarray, Range, Array]:
        source, tiling, (bits, slots, depth) = PieceReader(x), tiling_of(scheme, x.shape), binning
        bins: counts.Dense | counts.Slotted = counts.Dense(bits)
        if slots is not None:
            stride = slots.shape[1] if len(slots) > 1 else 0
            bins = counts.Slotted(bits, depth, views.writable(slots, np.int32), stride)
        shape, count = (tiling.count, 2, depth, 2**bits), tiling.count
        size = math.prod(shape)

        def task(flat: np.ndarray, start: int, stop: int, totals: np.ndarray) -> None:
            reach = Reach(totals[size:-count], totals[-count:], 0, 0)
            keys = np.empty(counts.BATCH, np.uint32)
            counts.count_bins(flat, start, stop, layout_of(tiling), bins, totals, reach, keys)

        def combine(parts: list[np.ndarray]) -> np.ndarray:
            totals = parts[0] if x.size < 2**31 else parts[0].astype(np.int64)
            for part in parts[1:]:
                totals[:size] += part[:size]
                np.maximum(totals[size:], part[size:], out=totals[size:])
            return totals

        totals = self.reduce(task, source, tiling, Totals((size + 2 * count,), np.int32, combine))
        histogram = totals[:size].astype(np.int64).reshape(shape)
        if slots is None:
            zeros = histogram[:, 0, 0].sum(axis=1)
            histogram[:, :, [0, -1]] = 0
            histogram[:, 0, 0, 0] = zeros
        return histogram, *self._range_from(
            totals[size:].astype(np.int32).reshape(2, -1), x, scheme
        )

    def block_range(self, x: np.ndarray, scheme: Scheme) -> tuple[Range, Array]:
        return self._range_from(self._reach(PieceReader(x), tiling_of(scheme, x.shape)), x, scheme)

    def _reach(self, source: PieceReader, tiling: Tiling) -> np.ndarray:
        def widen(flat: np.ndarray, start: int, stop: int, reach: np.ndarray) -> None:
            scales.find_reach(flat, start, stop, layout_of(tiling), Reach(reach[0], reach[1], 0, 0))

        totals = Totals((2, tiling.count), np.int32, np.maximum.reduce)
        return self.reduce(widen, source, tiling, totals)

    def _range_from(self, reach: np.ndarray, x: np.ndarray, scheme: Scheme) -> tuple[Range, Array]:
        if not (finite := bool(reach.max() < INFINITY)):
            reach = self._reach(PieceReader(x, finite_only=True), tiling_of(scheme, x.shape))
        below, above = reach.view(np.float32)
        shape = scheme.scale_shape(x.shape)
        return Range(np.subtract(0, below, out=below).reshape(shape), above.reshape(shape)), finite

    def compare(self, x: np.ndarray, y: np.ndarray) -> Sums | None:
        other = views.readable(y)

        def add(flat: np.ndarray, start: int, stop: int, totals: np.ndarray) -> None:
            error_sums.add_sums(flat, other, start, stop, totals)

        def combine(parts: list[np.ndarray]) -> np.ndarray:
            return np.concatenate([np.sum(parts, axis=0)[:4], np.max(parts, axis=0)[4:]])

        whole = Tiling(x.shape, (), (1, 1, x.size), (1, 1, x.size))
        *sums, peak = self.reduce(
            add, PieceReader(x), whole, Totals((6,), np.float64, combine)
        ).tolist()
        # Beyond these bounds, float32 squares overflow or underflow. NaN also fails the check.
        usual = peak < 2.0**40 and math.isfinite(sum(sums)) and min(peak, sums[-1] or 1) > 2.0**-40
        return Sums(*sums) if usual else None

    def trimmed_range(self, rows: np.ndarray, skipped: np.ndarray, two_sided: bool) -> Range:
        count, length = rows.shape

        def of_long_row(row: np.ndarray, rank: int, end: str) -> float:
            def task(start: int, stop: int) -> np.ndarray:
                return order_statistics.lowest_of(row[start:stop], rank + 1, end)

            lowest = np.concatenate([*self.spread(task, length, 1), np.full(1, np.nan, np.float32)])
            return float(np.partition(lowest, rank)[rank])

        def next_lowest(end: str) -> np.ndarray:
            def task(start: int, stop: int) -> np.ndarray:
                part = slice(start // length, stop // length)
                return order_statistics.next_lowest(rows[part], skipped[part], end)

            if length > 4 * order_statistics.PIECE:
                parts = [[of_long_row(rows[i], int(skipped[i]), end)] for i in range(count)]
            else:
                parts = self.spread(task, rows.size, length)
            return np.nan_to_num(np.concatenate(parts, dtype=np.float32))

        low = next_lowest("low" if two_sided else "magnitude")
        return Range(low, -(next_lowest("high") if two_sided else low))
