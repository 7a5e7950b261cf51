"""Multiplies by a packed weight where the CPU kernels cannot, and never waits for a device."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.common.waits import without_waits
from anyquant.dispatch.transforms import transformed
from anyquant.ops.products import panels_of
from anyquant_backends.kernels.cuda.operations import MOST_INPUTS
from anyquant_backends.torch import cuda
from anyquant_plugins.models.frameworks.torch import cuda_products

if TYPE_CHECKING:
    from anyquant_plugins.models.frameworks.torch.products import InputRounding

_PANEL = 2**26  # This many weights are decoded at a time.
_STORED = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def by_stored_arrays(
    x: Tensor, arrays: Sequence[Tensor], scheme: aq.Scheme, shape: Shape
) -> Tensor | None:
    """Multiply a few rows by a weight whose scales need no decoding, or return None.

    Such a product is done in less time than it takes to build and check a quantized tensor.
    """
    if (dtype := _stored_dtype(scheme)) is None or not cuda.KERNELS.accepts(x, scheme):
        return None
    scale, *offset = (part.view(dtype) for part in arrays[1:])
    params = aq.Params(scale, None, *offset)
    out: Tensor | None = cuda.KERNELS.multiply(x, arrays[0], shape, scheme, params)
    return out


@lru_cache(maxsize=256)
def _stored_dtype(scheme: aq.Scheme) -> torch.dtype | None:
    """Return the dtype of a scheme's scales and any offsets, if they are all that it needs."""
    kinds = {str(part or "fp32") for part in scheme.parts.values()}
    is_plain = len(kinds) == 1 and not scheme.has_runs and not scheme.asymmetric
    return _STORED.get(kinds.pop()) if is_plain and scheme.zero_point is None else None


def multiply(
    x: Tensor,
    q: aq.QuantizedTensor,
    dtype: torch.dtype,
    bias: Tensor | None,
    rounding: "InputRounding | None",
) -> tuple[Tensor, Tensor | None]:
    """Return ``x @ q.T`` as ``dtype`` or float32, and the bias if that is still to be added."""
    with aq.use_backend("torch"), without_waits(x):
        if not len(x) or x.is_meta:
            return x.new_empty((len(x), len(q)), dtype=dtype), None
        if rounding is not None:
            if (out := _by_codes(x, q, dtype, rounding)) is not None:
                return out, bias
            x = rounding.values(x)
        # A codec has its own product on the CPU, and runs across the outputs allow no panels.
        if (x.is_cpu and q.scheme.has_runs) or q.scheme.run_axis != -1:
            return aq.matmul(x.float(), q), bias
        if q.scheme.transform is not None:
            x, q = transformed(x, q.scheme, dual=True), q._plain()
        x = x.to(dtype)
        is_served = x.device == q.device and cuda.KERNELS.accepts(x, q.scheme)
        if is_served and len(x) <= MOST_INPUTS:
            out = cuda.KERNELS.multiply(x, q.data, q.shape, q.scheme, q.params)
            if out is not None:
                return out, bias
        # The bias joins the product, so that the outputs are those of the layer in training.
        parts = [
            functional.linear(x, panel, None if bias is None else bias[rows].to(dtype))
            for rows, panel in panels_of(q, dtype, _PANEL)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), None


def _by_codes(
    x: Tensor, q: aq.QuantizedTensor, dtype: torch.dtype, rounding: "InputRounding"
) -> Tensor | None:
    arguments = rounding.arguments()
    if cuda_products.has_scaled_product(arguments["scheme"], q, len(x)):
        codes = aq.quantize(x, nonfinite="propagate", **arguments)
        return cuda_products.by_scaled_floats(codes, q, dtype)
    if not rounding.gives_bytes() or not cuda.capability(x.device):
        return None
    out = cuda_products.by_int8(aq.quantize(x, nonfinite="saturate", **arguments), q, dtype)
    # One scale for all rows would carry a NaN into each, so the rows are marked here.
    return None if out is None else out.masked_fill_(~x.isfinite().all(1, True), torch.nan)


def multiply_back(upstream: Tensor, q: aq.QuantizedTensor) -> Tensor:
    """Return the matrix ``upstream @ q``."""
    with aq.use_backend("torch"), without_waits(upstream):
        if q.scheme.run_axis != -1:
            whole: Tensor = q.dequantize(upstream.dtype)
            return upstream @ whole
        out = upstream.new_zeros((len(upstream), q.shape[1]), dtype=torch.float32)
        for rows, panel in panels_of(q._plain(), upstream.dtype, _PANEL):
            out += upstream[:, rows] @ panel
        restored: Tensor = transformed(out, q.scheme, inverse=True)
        return restored
