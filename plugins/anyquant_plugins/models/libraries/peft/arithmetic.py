"""Computes merged tensors a few rows at a time, with the same bits on any number of threads."""

import math
import threading
from dataclasses import dataclass, field
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from anyquant import NonFiniteError
from anyquant.common.arrays import Array
from anyquant.storage.layout import TensorInfo
from anyquant_backends.toolkit import kernel
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

Floats = NDArray[np.float32]
_VALUES_PER_STEP = 2**20


@dataclass(frozen=True)
class SavedTensor:
    """One tensor of the base model or of the adapter."""

    checkpoint: Checkpoint
    name: str

    @property
    def info(self) -> TensorInfo:
        return self.checkpoint.tensors[self.name]

    def matrix(self, rows: range | None = None) -> Floats:
        """Read a range of the first axis as float32, with the other axes flattened."""
        info, read_rows = self.info, self.checkpoint.read_rows
        height = info.shape[0] if info.shape else 1
        if rows is None or read_rows is None or len(rows) == height:
            values = np.asarray(self.checkpoint.read(self.name)).reshape(height, -1)
            values = values if rows is None else values[rows.start : rows.stop]
        else:
            inner = info.rows // height
            values = np.asarray(read_rows(self.name, range(rows.start * inner, rows.stop * inner)))
            values = values.reshape(len(rows), -1)
        return np.array(values, np.float32, order="C")

    def steps(self) -> list[range]:
        """Return ranges of the first axis that cover the tensor, and are small enough to hold."""
        height = self.info.shape[0]
        step = max(_VALUES_PER_STEP * height // self.info.size, 1)
        return [range(start, min(start + step, height)) for start in range(0, height, step)]


@dataclass(frozen=True)
class Update:
    """One module's low-rank update, ``scale * B @ A``.

    Attributes:
        a: the first factor. Without one, ``b`` is added as it is, as the bias of B is.
        b: the second factor.
        scale: the factor that alpha and the rank give.
        is_transposed: whether the weight is stored as (inputs, outputs), as an embedding is.
        magnitudes: DoRA's norm for each output, which the updated weight is scaled to.
    """

    a: SavedTensor | None
    b: SavedTensor
    scale: float
    is_transposed: bool = False
    magnitudes: SavedTensor | None = None

    def add_to(self, weight: Floats, rows: range) -> None:
        if self.a is None:
            delta = self.b.matrix(rows)
        else:
            if self.is_transposed:
                left, right = self.a.matrix().T[rows.start : rows.stop], self.b.matrix().T
            else:
                left, right = self.b.matrix(rows), self.a.matrix()
            delta = np.zeros_like(weight)
            _add_product(np.ascontiguousarray(left), np.ascontiguousarray(right), delta)
        delta *= np.float32(self.scale)
        weight += delta


@kernel
def _add_product(left: Floats, right: Floats, total: Floats) -> None:
    """BLAS is not used, because its order of additions depends on the shapes and the threads."""
    for row in range(left.shape[0]):
        sums = total[row]
        for inner in range(left.shape[1]):
            factor, values = left[row, inner], right[inner]
            for column in range(len(values)):
                sums[column] += factor * values[column]


@dataclass
class MergedTensor:
    """A stored tensor with any update applied in float32, and rounded once to ``info``."""

    info: TensorInfo
    start: SavedTensor
    update: Update | None
    _dora_factors: Floats | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @cached_property
    def _dtype(self) -> np.dtype[np.generic]:
        return np.dtype(getattr(ml_dtypes, self.info.dtype, self.info.dtype))

    def read(self) -> Array:
        if not self.info.shape or not self.info.size:
            return np.asarray(self.start.checkpoint.read(self.start.name)).astype(self._dtype)
        merged = np.empty(self.info.shape, self._dtype)
        for rows in self.start.steps():
            merged[rows.start : rows.stop] = self._rounded(rows).reshape(-1, *self.info.shape[1:])
        return merged

    def read_rows(self, rows: range) -> Array:
        """Read rows as ``TensorInfo.rows`` counts them. A convolution has several per output."""
        inner = self.info.rows // self.info.shape[0]
        outer = range(rows.start // inner, math.ceil(rows.stop / inner))
        values = self._rounded(outer).reshape(-1, *self.info.shape[1:][-1:])
        return values[rows.start - outer.start * inner :][: len(rows)]

    def _rounded(self, rows: range) -> Array:
        with np.errstate(all="ignore"):
            weight = self._updated(rows)
            if (update := self.update) and update.magnitudes:
                factors = self._factors(update.magnitudes, update.is_transposed)
                weight *= factors if update.is_transposed else factors[rows.start : rows.stop, None]
            values = weight.astype(self._dtype)
        if not np.isfinite(values).all():
            raise NonFiniteError(
                f"{self.info.name} is NaN or infinite in {self.info.dtype} once the adapter is "
                "merged; check the adapter's weights"
            )
        return values

    def _updated(self, rows: range) -> Floats:
        weight = self.start.matrix(rows)
        if self.update:
            self.update.add_to(weight, rows)
        return weight

    def _factors(self, magnitudes: SavedTensor, is_transposed: bool) -> Floats:
        """Return DoRA's factor for each output. The norms take one more pass over the tensor."""
        with self._lock:
            if self._dora_factors is None:
                wanted = magnitudes.matrix().reshape(-1)
                sums = np.zeros(len(wanted))
                for rows in self.start.steps():
                    squares = np.square(self._updated(rows), dtype=np.float64)
                    if is_transposed:
                        sums += squares.sum(0)
                    else:
                        sums[rows.start : rows.stop] = squares.sum(1)
                self._dora_factors = np.divide(wanted, np.sqrt(sums).astype(np.float32))
            return self._dora_factors
