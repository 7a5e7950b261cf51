"""How far a quantized tensor is from its original."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from anyquant.common.arrays import Array, flatten, float_dtype_name, namespace, size_of, widen
from anyquant.dispatch.kernels import Sums
from anyquant.dispatch.selection import computed, kernels_for, place, working_on
from anyquant.errors import DTypeError, ShapeError
from anyquant.formats.integer import Int
from anyquant.methods.blocks import raise_nonfinite
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor

# float32 sums stay accurate, and temporaries in cache, over this many values.
_PIECE = 2**16
_COMPUTED = 2**24  # of a lazy array at a time
_ANY_SCHEME = Scheme(Int(8))


@dataclass(frozen=True)
class ErrorReport:
    """Mean squared, mean absolute and largest error; cosine similarity; signal to noise in dB."""

    mse: float
    mae: float
    max_error: float
    cosine: float
    sqnr_db: float

    def __repr__(self) -> str:
        return (
            f"ErrorReport(mse={self.mse:.4g}, mae={self.mae:.4g}, max_error={self.max_error:.4g}, "
            f"cosine={self.cosine:.6f}, sqnr_db={self.sqnr_db:.2f})"
        )


class ErrorTotals:
    """The error of a tensor that is compared a piece at a time."""

    def __init__(self) -> None:
        self.count, self._sums = 0, Sums(0.0, 0.0, 0.0, 0.0, 0.0)

    def add(self, x: Array, q: QuantizedTensor | Array) -> Self:
        x = place(x)
        y = q.dequantize("float32") if isinstance(q, QuantizedTensor) else place(q)
        if namespace(y) is not namespace(x):
            raise DTypeError(
                "the two are arrays of different libraries; move one with q.to(backend)"
            )
        if tuple(x.shape) != tuple(y.shape):
            raise ShapeError(f"cannot compare shape {tuple(x.shape)} with {tuple(y.shape)}")
        for array in (x, y):
            float_dtype_name(array.dtype)
        count = size_of(x)
        with working_on(x):
            sums = kernels_for(x, _ANY_SCHEME).compare(x, y) if count else None
            return self._take(count, sums or _sums(x, y))

    def merge(self, other: "ErrorTotals") -> Self:
        return self._take(other.count, other._sums)

    def _take(self, count: int, sums: Sums) -> Self:
        *added, _ = map(operator.add, self._sums, sums)
        self._sums = Sums._make([*added, max(self._sums[-1], sums[-1])])
        self.count += count
        return self

    def report(self) -> ErrorReport:
        count, (signal, noise, overlap, absolute, largest) = self.count, self._sums
        if noise == 0:
            return ErrorReport(0.0, absolute / max(count, 1), largest, 1.0, math.inf)
        norms = math.sqrt(signal) * math.sqrt(max(signal + 2 * overlap + noise, 0))
        cosine = max(-1.0, min((signal + overlap) / norms, 1.0)) if norms else 0.0
        sqnr_db = 10 * math.log10(signal / noise) if signal else -math.inf
        return ErrorReport(noise / count, absolute / count, largest, cosine, sqnr_db)


def error(x: Array, q: QuantizedTensor | Array) -> ErrorReport:
    """Compare ``x`` with a quantized tensor, decoded to float32, or with another array."""
    return ErrorTotals().add(x, q).report()


def _sums(x: Array, y: Array) -> Sums:
    signal = noise = overlap = absolute = largest = 0.0
    for a, b in zip(pieces(x), pieces(y), strict=True):
        xp = namespace(a)
        peaks = [float(xp.max(xp.abs(chunk))) for chunk in (a, b)]
        for array, peak in zip((x, y), peaks, strict=True):
            if not math.isfinite(peak):
                raise_nonfinite(array, "no error can be measured")
        unit = unit_for(max(peaks))
        a = a * (1 / unit)
        difference = b * (1 / unit) - a
        distance = xp.abs(difference)
        signal += float(xp.sum(a * a)) * unit**2
        noise += float(xp.sum(difference * difference)) * unit**2
        overlap += float(xp.sum(a * difference)) * unit**2
        absolute += float(xp.sum(distance)) * unit
        largest = max(largest, float(xp.max(distance)) * unit)
    return Sums(signal, noise, overlap, absolute, largest)


def pieces(x: Array) -> Iterator[Array]:
    """The values in C order, as float32 vectors short enough to be summed."""
    flat, count = flatten(x), size_of(x)
    for first in range(0, count, _COMPUTED):
        part = computed(flat[first : min(first + _COMPUTED, count)])
        for start in range(0, size_of(part), _PIECE):
            yield widen(part[start : min(start + _PIECE, size_of(part))])


def unit_for(peak: float) -> float:
    """A power of two, so exact to divide by, that keeps squares up to ``peak`` within float32."""
    return 2.0 ** min(max(math.frexp(peak)[1], -100), 100)
