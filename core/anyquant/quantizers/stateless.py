"""``Quantizer``: helpers that keep no state."""

from anyquant.common.arrays import Array, DType, Shape
from anyquant.ops.metrics import error
from anyquant.ops.quantization import dequantize
from anyquant.quantizers.config import QuantizationConfig
from anyquant.quantizers.engine import check_config, compression_of, quantize_by
from anyquant.tensor import QuantizedTensor


class Quantizer:
    """Static helpers on a ``QuantizationConfig``."""

    def __repr__(self) -> str:
        return "Quantizer()"

    @staticmethod
    def quantize_tensor(tensor: Array, config: QuantizationConfig) -> QuantizedTensor:
        """Quantize by the tensor's own range."""
        check_config(config, QuantizationConfig)
        return quantize_by(tensor, config._scheme(), *config._method)

    @staticmethod
    def dequantize_tensor(quantized: QuantizedTensor, dtype: str | DType | None = None) -> Array:
        """The same as ``aq.dequantize``."""
        return dequantize(quantized, dtype)

    @staticmethod
    def compression_ratio(config: QuantizationConfig, shape: Shape | None = None) -> float:
        """Against float32: nominal or, with a shape, of everything that is really stored."""
        check_config(config, QuantizationConfig)
        return compression_of(config._scheme(), shape)

    @staticmethod
    def quantization_error(original: Array, quantized: QuantizedTensor) -> float:
        """The mean squared error."""
        return error(original, quantized).mse
