"""Measures how far a quantized tensor is from its original."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, flatten, float_dtype_name, namespace, size_of, widen
from anyquant.dispatch.kernels import Sums
from anyquant.dispatch.lookup import computed, kernels_for, place, working_on
from anyquant.errors import DTypeError, ShapeError
from anyquant.formats.integer import Int
from anyquant.methods.blocks import raise_nonfinite
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor

# float32 sums stay accurate, and temporaries in cache, over this many values.
_PIECE = 2**16
_LAZY_PIECE = 2**24  # This many values of a lazy array are computed at a time.
_ANY_SCHEME = Scheme(Int(8))


@dataclass(frozen=True)
class ErrorReport:
    """The result of ``aq.error``.

    Attributes:
        mse: the mean squared error.
        mae: the mean absolute error.
        max_error: the largest absolute error.
        cosine: the cosine similarity of the two tensors, taken as flat vectors.
        sqnr_db: the signal to quantization noise ratio in decibels; infinite if there is no error.
    """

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
    """Accumulates the error of a tensor that is compared one piece at a time."""

    def __init__(self) -> None:
        self.count, self._sums = 0, Sums(0.0, 0.0, 0.0, 0.0, 0.0)

    def add(self, x: SupportsArrayAPI, q: QuantizedTensor | SupportsArrayAPI) -> Self:
        x = place(x)
        y = q.dequantize("float32") if isinstance(q, QuantizedTensor) else place(q)
        if namespace(y) is not namespace(x):
            raise DTypeError("x and q are arrays of different libraries; move q with q.to(backend)")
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


def error(x: SupportsArrayAPI, q: QuantizedTensor | SupportsArrayAPI) -> ErrorReport:
    """Measure the error of a quantized tensor, or of any other approximation of ``x``.

    Args:
        x: the original floating-point array.
        q: a quantized tensor, which is decoded to float32, or an array of the same shape.

    Returns:
        The mean squared, mean absolute and largest error, the cosine similarity and the SQNR.

    Raises:
        DTypeError: an argument is not a floating-point array, or their libraries differ.
        ShapeError: the shapes differ.
        NonFiniteError: either holds a NaN or an infinity.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> x = np.array([7.0, 1.25, -3.0, 0.0], np.float32)
        >>> report = aq.error(x, aq.quantize(x, "int4"))
        >>> report.max_error, round(report.sqnr_db, 1)
        (0.25, 29.8)
    """
    return ErrorTotals().add(x, q).report()


def _sums(x: SupportsArrayAPI, y: SupportsArrayAPI) -> Sums:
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


def pieces(x: SupportsArrayAPI) -> Iterator[Array]:
    """Yield the values in C order, as float32 vectors short enough to sum accurately."""
    flat, count = flatten(x), size_of(x)
    for first in range(0, count, _LAZY_PIECE):
        part = computed(flat[first : min(first + _LAZY_PIECE, count)])
        for start in range(0, size_of(part), _PIECE):
            yield widen(part[start : min(start + _PIECE, size_of(part))])


def unit_for(peak: float) -> float:
    """Return a power of two near ``peak``. Dividing by it is exact, and keeps squares finite."""
    return 2.0 ** min(max(math.frexp(peak)[1], -100), 100)
