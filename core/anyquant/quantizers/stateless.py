"""``Quantizer``: helpers that keep no state."""

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, DType, Shape
from anyquant.errors import warn_of
from anyquant.ops.metrics import error
from anyquant.ops.quantization import dequantize
from anyquant.quantizers.config import QuantizationConfig
from anyquant.quantizers.engine import check_config, compression_of, quantize_by
from anyquant.tensor import QuantizedTensor


class Quantizer:
    """Static methods that quantize single tensors under a ``QuantizationConfig``.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> config = aq.QuantizationConfig.int8_symmetric()
        >>> q = aq.Quantizer.quantize_tensor(np.float32([-254, 0.5, 100]), config)
        >>> aq.Quantizer.dequantize_tensor(q).tolist()
        [-254.0, 0.0, 100.0]
        >>> aq.Quantizer.compression_ratio(config)
        4.0
    """

    def __repr__(self) -> str:
        return "Quantizer()"

    @staticmethod
    def quantize_tensor(
        tensor: SupportsArrayAPI, config: QuantizationConfig, *, layer_name: str | None = None
    ) -> QuantizedTensor:
        """Quantize a tensor using its own range.

        ``layer_name`` chooses among the config's ``layer_configs``. Without it none of them
        applies, and a config that has some gives a warning.
        """
        check_config(config, QuantizationConfig)
        if layer_name is not None:
            config = config._for_layer(layer_name)
        elif config.layer_configs:
            warn_of(["layer_configs is ignored, as the tensor has no name; pass layer_name="])
        return quantize_by(tensor, config._scheme(), *config._method)

    @staticmethod
    def dequantize_tensor(quantized: QuantizedTensor, dtype: str | DType | None = None) -> Array:
        """Decode a tensor, as ``aq.dequantize`` does."""
        return dequantize(quantized, dtype)

    @staticmethod
    def compression_ratio(config: QuantizationConfig, shape: Shape | None = None) -> float:
        """Return the compression ratio against float32.

        With a shape, it counts all that is stored. Without one, it leaves out the scales that
        belong to a whole channel, row or tensor.
        """
        check_config(config, QuantizationConfig)
        return compression_of(config._scheme(), shape)

    @staticmethod
    def quantization_error(original: SupportsArrayAPI, quantized: QuantizedTensor) -> float:
        """Return the mean squared error between a tensor and its quantized form."""
        return error(original, quantized).mse
