"""``PostTrainingQuantization``, which calibrates on a tensor and quantizes it in one call."""

import dataclasses
import difflib
from dataclasses import dataclass, field

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, DType, dtype_name, namespace, summary
from anyquant.common.options import suggestion
from anyquant.errors import OptionError
from anyquant.formats.lookup import is_format
from anyquant.methods.lookup import Method, get_method
from anyquant.ops.quantization import quantize
from anyquant.quantizers.choices import QuantizationScheme
from anyquant.quantizers.engine import Precision, is_whole_scheme, quantize_by, scheme_for
from anyquant.registry.entries import registry
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.tensor import QuantizedTensor


@dataclass(frozen=True, eq=False)
class QuantizationParams:
    """The params that were calibrated on one tensor, which can be applied to others.

    ``qmin`` and ``qmax`` are the format's lowest and highest level. For a cast, ``scale`` and
    ``zero_point`` are None.
    """

    scheme: Scheme
    scale: Array | None
    zero_point: Array | None
    qmin: float
    qmax: float
    _params: Params | None = field(repr=False)
    _dtype: str = field(repr=False)

    def __repr__(self) -> str:
        parts = f"scale={summary(self.scale)}, zero_point={summary(self.zero_point)}"
        return f"<QuantizationParams {self.scheme}, {parts}, {self.qmin:g} to {self.qmax:g}>"

    def quantize(self, x: SupportsArrayAPI) -> Array:
        """Quantize ``x`` with these params, and return its unpacked codes."""
        return quantize(x, self.scheme, params=self._params).codes

    def dequantize(self, codes: SupportsArrayAPI, dtype: str | DType | None = None) -> Array:
        """Decode unpacked codes, by default to the dtype of the calibrated tensor."""
        tensor = QuantizedTensor.from_codes(codes, self.scheme, self._params, self._dtype)
        return tensor.dequantize(dtype)


class PostTrainingQuantization:
    """Calibrates on a tensor and quantizes it.

    Args:
        scheme: ``"symmetric"``, ``"asymmetric"``, ``"dynamic"`` (a range per row), or any scheme.
        target_dtype: the format of the codes: int8 by default, or the scheme's own.
        calibration_method: the name of a method or an observer, or an ``Observer``. One that has
            seen data supplies its params; a fresh one calibrates on each tensor with its options.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> ptq = aq.PostTrainingQuantization("asymmetric", "uint8")
        >>> codes, params = ptq.quantize_tensor(np.float32([-10, 0, 500]))
        >>> codes.tolist(), params.scale.item(), params.zero_point.item()
        ([0, 5, 255], 2.0, 5)
        >>> params.dequantize(codes).tolist()
        [-10.0, 0.0, 500.0]
    """

    def __init__(
        self,
        scheme: str | Scheme = "symmetric",
        target_dtype: Precision | DType | None = None,
        calibration_method: str | Method = "minmax",
    ) -> None:
        if not isinstance(target_dtype, str | Scheme | None) and not is_format(target_dtype):
            target_dtype = dtype_name(target_dtype)
        self.scheme = _resolve(scheme, target_dtype)
        get_method(calibration_method, {}, self.scheme)
        self.calibration_method = calibration_method

    def __repr__(self) -> str:
        method = f" by {self.calibration_method}" if self.scheme.scaled else ""
        return f"<PostTrainingQuantization {self.scheme}{method}>"

    def quantize_tensor(self, tensor: SupportsArrayAPI) -> tuple[Array, QuantizationParams]:
        """Return the tensor's unpacked codes, and the params that produced them."""
        q = quantize_by(tensor, self.scheme, self.calibration_method, {})
        element, scale, zero_point = self.scheme.element, q.scale, q.zero_point
        if scale is not None and zero_point is None:
            zero_point = namespace(scale).zeros_like(scale, dtype=namespace(scale).int32)
        ends = (element.min, element.max)
        return q.codes, QuantizationParams(self.scheme, scale, zero_point, *ends, q.params, q.dtype)


def _is_known(name: str) -> bool:
    return bool(registry().find("schemes", name) or registry().find("formats", name.split("-")[0]))


def _resolve(scheme: str | Scheme, target: Precision | None) -> Scheme:
    kind = scheme.strip().lower() if isinstance(scheme, str) else None
    if kind in (QuantizationScheme.SYMMETRIC, QuantizationScheme.ASYMMETRIC):
        return scheme_for(target or "int8", kind == QuantizationScheme.SYMMETRIC)
    if kind == QuantizationScheme.DYNAMIC:
        whole = get_scheme(target or "int8")
        return whole if is_whole_scheme(target or "") else dataclasses.replace(whole, block=(None,))
    if kind and difflib.get_close_matches(kind, list(QuantizationScheme)) and not _is_known(kind):
        raise OptionError(
            f"unknown scheme {scheme!r}; {suggestion(kind, map(str, QuantizationScheme))}"
        )
    whole = get_scheme(scheme)
    if target is None:
        return whole
    if is_whole_scheme(target) and get_scheme(target) != whole:
        raise OptionError(
            f"{target} is a scheme that conflicts with {whole}; give only one of them"
        )
    element = get_scheme(target).element
    return whole if element == whole.element else dataclasses.replace(whole, element=element)
