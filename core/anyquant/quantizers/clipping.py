"""``TensorQuantizer``: percentile clipping, with running statistics."""

from dataclasses import dataclass
from typing import Any

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, DType
from anyquant.errors import OptionError, SchemeError
from anyquant.formats.integer import Int
from anyquant.methods.lookup import get_method
from anyquant.observers.percentile import check_percentile
from anyquant.ops.metrics import error
from anyquant.ops.quantization import dequantize
from anyquant.quantizers.choices import QuantizationMode
from anyquant.quantizers.engine import (
    check_axis,
    check_config,
    check_flags,
    quantize_by,
    scheme_for,
)
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor

# mode: (format, symmetric)
_MODES = {
    "int8_symmetric": (Int(8, narrow=True), True),
    "int8_asymmetric": (Int(8), False),
    "int4": (Int(4, narrow=True), True),
}
_DEFAULT_PERCENTILE = 99.9


@dataclass(frozen=True)
class QuantizerConfig:
    """The settings of a ``TensorQuantizer``.

    Args:
        mode: a ``QuantizationMode``, or the name of any format or preset.
        per_channel: use a scale per index of ``channel_dim``, rather than one per tensor.
        channel_dim: the axis of the channels.
        calibration_percentile: the percentile at which values are clipped; 100 clips nothing.
        calibration_method: another method or observer to use instead of the percentile.
    """

    mode: str = "int8_symmetric"
    per_channel: bool = False
    channel_dim: int = 0
    calibration_percentile: float = _DEFAULT_PERCENTILE
    calibration_method: str = "percentile"

    def __post_init__(self) -> None:
        check_flags(self, "per_channel")
        check_axis(self.channel_dim)
        check_percentile("calibration_percentile", self.calibration_percentile)
        try:
            scheme = self._scheme()
        except SchemeError as cause:
            modes = ", ".join(QuantizationMode)
            raise SchemeError(
                f"mode {self.mode!r} is none of {modes}, nor a usable format or preset: {cause}"
            ) from None
        get_method(*self._method, scheme)

    @property
    def _method(self) -> tuple[str, dict[str, Any]]:
        name, percentile = self.calibration_method, self.calibration_percentile
        if str(name).lower() == "percentile":
            return ("minmax", {}) if percentile == 100 else (name, {"percentile": percentile})
        if percentile != _DEFAULT_PERCENTILE:
            raise OptionError(f"{name} chooses its own clipping; drop calibration_percentile")
        return name, {}

    def _scheme(self) -> Scheme:
        precision, symmetric = _MODES.get(str(self.mode).lower(), (self.mode, True))
        return scheme_for(precision, symmetric, axis=self.channel_dim if self.per_channel else None)


@dataclass(frozen=True)
class QuantizerStats:
    """The totals of a ``TensorQuantizer``, over all the values that it has quantized.

    Attributes:
        elements_quantized: the number of values.
        avg_compression_ratio: their size in float32, divided by their stored size.
        avg_quantization_error: their mean squared error.
        modes_used: the modes, in order of first use.
    """

    elements_quantized: int = 0
    avg_compression_ratio: float = 0.0
    avg_quantization_error: float = 0.0
    modes_used: tuple[str, ...] = ()


class TensorQuantizer:
    """Quantizes tensors one at a time, and keeps totals of their size and error.

    Its ``config`` attribute may be replaced between calls.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> quantizer = aq.TensorQuantizer(aq.QuantizerConfig("int4", calibration_percentile=100))
        >>> quantizer.quantize(np.float32([-14, 0.5, 4, 14])).codes.tolist()
        [-7, 0, 2, 7]
        >>> quantizer.stats().avg_quantization_error
        0.0625
    """

    def __init__(self, config: QuantizerConfig | None = None) -> None:
        self.config = QuantizerConfig() if config is None else config
        check_config(self.config, QuantizerConfig)
        self.reset_stats()

    def __repr__(self) -> str:
        rule = f"{self.config._scheme()} by {self.config._method[0]}"
        return f"<TensorQuantizer {rule}, {self._elements:,} values quantized>"

    def quantize(self, tensor: SupportsArrayAPI) -> QuantizedTensor:
        """Quantize a tensor using its own range, and add it to the totals."""
        q = quantize_by(tensor, self.config._scheme(), *self.config._method)
        self._squared_error += error(tensor, q).mse * q.size
        self._elements += q.size
        self._bytes += q.nbytes
        self._modes[str(self.config.mode)] = None
        return q

    def dequantize(self, quantized: QuantizedTensor, dtype: str | DType | None = None) -> Array:
        """Decode a tensor, as ``aq.dequantize`` does."""
        return dequantize(quantized, dtype)

    def quantization_error(self, original: SupportsArrayAPI, quantized: QuantizedTensor) -> float:
        """Return the mean squared error between a tensor and its quantized form."""
        return error(original, quantized).mse

    def stats(self) -> QuantizerStats:
        """Return the totals since the last ``reset_stats``."""
        count, modes = self._elements, tuple(self._modes)
        if not count:
            return QuantizerStats(modes_used=modes)
        return QuantizerStats(count, 4 * count / self._bytes, self._squared_error / count, modes)

    def reset_stats(self) -> None:
        """Reset the totals to zero."""
        self._elements = self._bytes = 0
        self._squared_error = 0.0
        self._modes: dict[str, None] = {}
