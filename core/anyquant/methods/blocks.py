"""``Blocks`` gives a method or an observer a tensor's values and statistics, per block."""

from functools import cached_property

from anyquant.common.arrays import Array, dtype_name, flatten, is_lazy, namespace, replace, widen
from anyquant.definition.counting import Binning
from anyquant.definition.ranges import Range
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.lookup import computed, kernels_for
from anyquant.dispatch.transforms import transform_values
from anyquant.errors import NonFiniteError
from anyquant.scheme import Params, Scheme

NONFINITE = ("raise", "saturate", "propagate")


class Blocks:
    """A non-empty tensor, divided into a scheme's blocks. Statistics ignore NaN and infinity.

    Attributes:
        values: the tensor as it was given, or in float32 after a transform. Never modify it.
        scheme: the scheme that the params are for. It has no transform.
        transform: the transform that was applied to the values, if any.
        kernels: the ``Kernels`` that handle this tensor and scheme.
        count: the number of blocks.
        size: the number of values in a full block.
        scale_shape: the shape of an array with one number per block.
        scale_params: the params of the per-tensor scale, if the caller has fixed it.
    """

    def __init__(
        self,
        values: Array,
        scheme: Scheme,
        nonfinite: str = "raise",
        scale_params: Params | None = None,
    ) -> None:
        self.transform = scheme.transform
        if scheme.transform is not None:
            given, (values, finite) = values, transform_values(values, scheme)
            check_finite(given, finite, nonfinite)
            scheme = scheme.plain
        self.scale_params = scale_params
        self.values = values
        self.scheme = scheme
        self.kernels = kernels_for(values, scheme)
        self._tiling = tiling_of(scheme, tuple(values.shape))
        self.count = self._tiling.count
        self.size = self._tiling.block_size
        self.scale_shape = self._tiling.scale_shape
        self._finite: Array = False
        self._nonfinite, self._checked = nonfinite, False
        self._measured: tuple[Range, Array] | None = None

    @property
    def range(self) -> Range:
        """Each block's minimum and maximum, extended to include 0 unless there is an offset."""
        return self._measure()[0]

    @cached_property
    def rows(self) -> Array:
        """The values as a float32 matrix of shape (count, size). Never modify it.

        NaN pads the short blocks, and replaces infinities.
        """
        rows = self._tiling.rows(widen(self.values))
        if self._measure()[1] is True:
            return rows
        return replace(rows, namespace(rows).isinf(rows), float("nan"))

    def count_bins(self, binning: Binning) -> Array:
        """Return each block's histogram, of shape (count, 2 signs, depth, bins)."""
        if self._measured is not None:
            return self.kernels.count_bins(self.values, self.scheme, binning)
        counts, extent, finite = self.kernels.survey(self.values, self.scheme, binning)
        self._accept(extent, finite)
        return counts

    def _measure(self) -> tuple[Range, Array]:
        return self._measured or self._accept(*self.kernels.block_range(self.values, self.scheme))

    def _accept(self, extent: Range, finite: Array) -> tuple[Range, Array]:
        self.check(finite)
        self._measured = extent, finite
        return self._measured

    def check(self, finite: Array | None = None) -> None:
        """Raise ``NonFiniteError`` for NaN or infinity, if ``nonfinite`` is ``"raise"``.

        A method that knows whether all values are finite can pass ``finite``, to save a pass.
        """
        if finite is not None:
            check_finite(self.values, finite, self._nonfinite)
            self._finite, self._checked = finite, True
        elif not self._checked:
            self._measure()


def check_finite(x: Array, finite: Array, nonfinite: str) -> None:
    """Raise if ``finite`` is false and ``nonfinite`` is ``"raise"``. Lazy arrays are skipped."""
    if nonfinite != "raise" or finite is True or is_lazy(x):
        return
    if not bool(namespace(finite).all(finite) if getattr(finite, "ndim", 0) else finite):
        raise_nonfinite(x, "fix the data, or pass nonfinite='saturate'")


def raise_nonfinite(x: Array, remedy: str, mask: Array | None = None) -> None:
    """Raise for the values in ``mask``, which by default are all that are not finite."""
    x = computed(x)
    xp = namespace(x)
    bad = ~xp.isfinite(widen(x)) if mask is None else mask
    (positions,) = xp.nonzero(flatten(bad))
    count, position = positions.shape[0], int(positions[0])
    value = float(flatten(x)[position])
    index: tuple[int, ...] = ()
    for length in reversed(x.shape):
        position, remainder = divmod(position, length)
        index = (remainder, *index)
    beyond = " or beyond float32's range" if dtype_name(x.dtype) == "float64" else ""
    raise NonFiniteError(
        f"{count} value{' is' if count == 1 else 's are'} NaN or infinite{beyond}, the first "
        f"({value}) at index {index}; {remedy}",
        count,
        index,
    )
