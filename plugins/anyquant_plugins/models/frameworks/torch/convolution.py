"""Convolves 8-bit integers by oneDNN, on processors where its sums are exact."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import anyquant as aq
from anyquant.dispatch.lookup import kernels_for
from anyquant.formats.rounding import NEAREST
from anyquant.methods.blocks import check_finite
from anyquant_backends.torch.cpu import on_host_views
from anyquant_backends.torch.internals import (
    arrange_filters,
    convolve_int8,
    is_transformed,
    is_watched,
    version_of,
)
from anyquant_backends.torch.recording import is_recording
from anyquant_plugins.models.frameworks.torch.products import InputRounding, gives_bytes
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight, Rounder

_MOST_TERMS = 2**16  # More could overflow the sums.
_arranged: Any = WeakIdKeyDictionary()  # oneDNN's copy of some filters, by their codes.


def convolved(layer: nn.Conv2d, x: Tensor, weight: PackedWeight, rounder: Rounder) -> Tensor | None:
    """Do the layer's work after rounding ``x``, or return None if that needs floats."""
    if is_recording() or is_transformed() or is_watched() or torch.is_autocast_enabled("cpu"):
        return None
    (arrays, _, dtype), bias = weight.operands(), layer.bias
    tensors = [x, *arrays, *([] if bias is None else [bias])]
    if not all(own.is_cpu for own in tensors) or any(own.is_inference() for own in arrays):
        return None  # A change to an inference tensor could not be noticed.
    if torch.is_grad_enabled() and any(own.requires_grad for own in tensors):
        return None
    is_plain = type(x) is Tensor and x.dtype is dtype is torch.float32 and x.ndim == 4 and x.numel()
    if not (is_plain and _fits(layer, x, weight, rounder.scheme) and _is_exact()):
        return None
    try:
        params = InputRounding(*rounder.operands()).settled()
        rounding = partial(_unsigned_codes, rounder.scheme, params)
        codes, scale, zero = on_host_views(rounding, x.detach().resolve_neg())
    except (aq.NonFiniteError, aq.ScaleError):  # The floats pass these on.
        return None
    versions = [(array.data_ptr(), version_of(array)) for array in arrays]
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    if _arranged.get(arrays[0], (None,))[0] != (versions, geometry):
        q = weight.tensor
        weights = q.codes.reshape(len(q), -1, *layer.kernel_size)
        _arranged[arrays[0]] = (versions, geometry), _filters(weights, q.scale, geometry)
    return _convolve(codes, scale, zero, _arranged[arrays[0]][1], bias, geometry).contiguous()


def _unsigned_codes(scheme: aq.Scheme, params: Any, x: np.ndarray) -> tuple[Any, float, int]:
    """Round by static params or else by the range. Return the bytes, scale and zero point."""
    if params is None:
        q = aq.quantize(x, scheme, backend="numpy")
        codes, params = q.data, q.params
    else:
        codes, finite = kernels_for(x, scheme).encode(x, scheme, params, NEAREST)
        check_finite(x, finite, "raise")
    zero = 0 if params.zero_point is None else int(params.zero_point)
    if scheme.element.min < 0:
        codes, zero = codes ^ 128, zero + 128
    return codes.reshape(x.shape), float(params.scale), zero


def _fits(layer: nn.Conv2d, x: Tensor, weight: PackedWeight, inputs: aq.Scheme) -> bool:
    scheme, padding = weight.scheme, layer.padding
    if isinstance(padding, str) or layer.padding_mode != "zeros" or x.shape[1] != layer.in_channels:
        return False
    sizes = zip(x.shape[2:], padding, layer.dilation, layer.kernel_size, strict=True)
    has_outputs = all(size + 2 * pad > step * (width - 1) for size, pad, step, width in sizes)
    is_int8 = gives_bytes(scheme) and scheme.element.min < 0 and not scheme.asymmetric
    is_int8 = is_int8 and scheme.zero_point is None and weight.shape[1] <= _MOST_TERMS
    return has_outputs and is_int8 and gives_bytes(inputs) and inputs.per_tensor


def _filters(codes: Tensor, scale: Any, geometry: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    scales = scale.reshape(-1).expand(len(codes)).clone()
    zeros = torch.zeros_like(scales, dtype=torch.int64)
    return arrange_filters(codes, scales, 1.0, 128, *geometry, None), scales, zeros


def _convolve(
    codes: Tensor,
    scale: float,
    zero: int,
    filters: Any,
    bias: Tensor | None,
    geometry: Sequence[Any],
) -> Tensor:
    rest: tuple[Any, ...] = *geometry, 1.0, 0, torch.float32, "none", [], ""
    out: Tensor = convolve_int8(codes, scale, zero, *filters, bias, *rest)
    return out


@cache
def _is_exact() -> bool:
    """Without VNNI, oneDNN's sums of pairs saturate. Some builds of Torch lack the operators."""
    geometry = (1, 1), (0, 0), (1, 1), 1
    codes = torch.full((1, 64, 3, 3), 255, dtype=torch.uint8, device="cpu")
    weights = torch.full((16, 64, 3, 3), 127, dtype=torch.int8, device="cpu")
    try:
        filters = _filters(weights, codes.new_ones((), dtype=torch.float32), geometry)
        return bool((_convolve(codes, 1.0, 1, filters, None, geometry) == 254 * 127 * 576).all())
    except (aq.BackendError, RuntimeError):
        return False
