"""A linear layer's three products in FP8 or FP4 training, in eager mode and in compiled graphs.

The backward pass gets codes, and no float copy of the input.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

import anyquant as aq
from anyquant.storage.layout import TensorInfo, array_specs, arrays_of, tensor_from
from anyquant.storage.tensor_header import read_header
from anyquant_backends.torch.internals import is_transformed
from anyquant_backends.torch.recording import is_exporting, is_recording
from anyquant_plugins.models.frameworks.torch import cuda_products, operators
from anyquant_plugins.models.frameworks.torch.fp8 import FP8Cast
from anyquant_plugins.models.frameworks.torch.stateful import module_of, new_site

_UNSAFE = (torch.Tag.cudagraph_unsafe,)  # The operators find their modules by a host tensor.


def fp8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, casts: Sequence[FP8Cast]
) -> Tensor | None:
    """Do the work of ``functional.linear``, with the casts of the input, weight and gradient.

    Return None for a call that needs float operands, or that Torch should refuse.
    """
    recording, device, dtype = is_recording(), x.device.type, x.dtype
    if is_transformed() or (recording and is_exporting()) or x.is_nested or x.is_meta:
        return None
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    elif dtype != weight.dtype:
        return None
    if x.shape[-1:] != weight.shape[1:] or not weight.numel():
        return None
    if casts[0].has_axis or casts[2].has_axis:  # A channel's axis is counted in the whole shape.
        return None
    rows = x.reshape(-1, x.shape[-1])
    # A transform along the tokens needs whole runs of them, and zeros change no sum.
    count, unit = rows.shape[0], math.lcm(casts[0].run_length, casts[2].run_length)
    if unit > 1:
        rows = functional.pad(rows, (0, 0, 0, -count % unit))
    # Each operand is saved only if the other one needs a gradient.
    headers = [
        cast.transposed_header if other.requires_grad and torch.is_grad_enabled() else ""
        for cast, other in ((casts[0], weight), (casts[1], rows))
    ]
    if recording:
        handles = [cast._handle for cast in casts]
        out = _forward_operator(rows, weight, *handles, new_site(), dtype, *headers)[0]
    else:
        results = _forward(rows, weight, casts, dtype, headers)
        out = _WithGradients.apply(rows, weight, casts[2], headers, results)
    out = (out[:count] if unit > 1 else out).reshape(*x.shape[:-1], weight.shape[0])
    return out if bias is None else out + bias.to(dtype)  # type: ignore[no-any-return]


def _product(a: aq.QuantizedTensor, b: aq.QuantizedTensor, dtype: torch.dtype) -> Tensor:
    """Return ``a @ b.T``, from the codes where the device can, and otherwise from their values."""
    transform, axes = a.scheme.transform, {a.scheme.run_axis, b.scheme.run_axis}
    if transform and transform == b.scheme.transform and transform.orthogonal and axes == {-1}:
        a, b = a._plain(), b._plain()  # The two rotations cancel in the sum.
    if (out := cuda_products.by_scaled_floats(a, b, dtype)) is not None:
        return out
    with torch.autocast(a.device.type, enabled=False):
        return _values(a, dtype) @ _values(b, dtype).T


def _values(q: aq.QuantizedTensor, dtype: torch.dtype) -> Tensor:
    if q._transpose_of is not None:  # A product takes transposed floats without moving them.
        return _values(q._transpose_of, dtype).T
    # Decoding to float16 would clamp, where a float layer's operand overflows.
    return operators.decode(q, None, torch.float32 if dtype is torch.float16 else dtype).to(dtype)


def _forward(
    x: Tensor, weight: Tensor, casts: Sequence[FP8Cast], dtype: torch.dtype, headers: Sequence[str]
) -> list[Tensor]:
    """Return the output, and then the arrays of each transposed operand that has a header."""
    for cast in casts:
        cast.find_replicas()
    operands = casts[0].cast(x), casts[1].cast(weight)
    results = [_product(operands[0][0], operands[1][0], dtype)]
    for (_, transposed), header in zip(operands, headers, strict=True):
        results += [array for _, array in arrays_of("", transposed())] if header else []
    return results


@lru_cache(maxsize=256)
def _scheme_of(header: str) -> aq.Scheme:
    return read_header(header.encode())[0]


def _saved_as(header: str, shape: Sequence[int]) -> TensorInfo:
    return TensorInfo("", (shape[1], shape[0]), "float32", _scheme_of(header))


def _restored(info: TensorInfo, arrays: Iterator[Tensor]) -> Any:
    return tensor_from(info, dict(zip(array_specs(info), arrays, strict=False)).__getitem__)


def _backward(
    upstream: Tensor, saved: Sequence[Tensor], cast: FP8Cast, inputs: int, headers: Sequence[str]
) -> list[Tensor]:
    """Return the gradients of the input and of the weight. One that is not needed is empty."""
    arrays, (gradient, transposed) = iter(saved), cast.cast(upstream)
    x, weight = (
        _restored(_saved_as(header, (rows, inputs)), arrays) if header else None
        for header, rows in zip(headers, upstream.shape, strict=True)
    )
    return [
        upstream.new_empty(0) if weight is None else _product(gradient, weight, upstream.dtype),
        upstream.new_empty(0) if x is None else _product(transposed(), x, upstream.dtype),
    ]


def _needed(gradients: Sequence[Tensor], headers: Sequence[str]) -> list[Tensor | None]:
    return [own if other else None for own, other in zip(gradients, headers[::-1], strict=True)]


class _WithGradients(torch.autograd.Function):
    """The casts come before this, so that a checkpoint's recomputation can tell them apart."""

    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(
        context: Any, x: Tensor, _: Tensor, cast: FP8Cast, headers: list[str], results: list[Tensor]
    ) -> Tensor:
        context.call = cast, x.shape[1], headers
        context.save_for_backward(*results[1:])
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _backward(upstream, context.saved_tensors, *context.call)
        return *_needed(gradients, context.call[2]), None, None, None


@torch.library.custom_op("anyquant::fp8_linear", mutates_args=(), tags=_UNSAFE)
def _forward_operator(
    x: Tensor,
    weight: Tensor,
    of_input: Tensor,
    of_weight: Tensor,
    of_gradient: Tensor,
    site: int,
    dtype: torch.dtype,
    input_header: str,
    weight_header: str,
) -> list[Tensor]:
    casts = [module_of(handle) for handle in (of_input, of_weight, of_gradient)]
    results = _forward(x, weight, casts, dtype, (input_header, weight_header))
    return [array.contiguous() for array in results]


@_forward_operator.register_fake
def _(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, dtype, input_header, weight_header = rest
    results = [x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)]
    for header, operand in ((input_header, x), (weight_header, weight)):
        specs = array_specs(_saved_as(header, operand.shape)).values() if header else ()
        results += [x.new_empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs]
    return results


@torch.library.custom_op("anyquant::fp8_linear_backward", mutates_args=(), tags=_UNSAFE)
def _backward_operator(
    upstream: Tensor,
    saved: list[Tensor],
    handle: Tensor,
    site: int,
    inputs: int,
    input_header: str,
    weight_header: str,
) -> list[Tensor]:
    return _backward(upstream, saved, module_of(handle), inputs, (input_header, weight_header))


@_backward_operator.register_fake
def _(upstream: Tensor, *rest: Any) -> list[Tensor]:
    *_, inputs, input_header, weight_header = rest
    pairs = zip(upstream.shape, (weight_header, input_header), strict=True)
    return [upstream.new_empty((rows, inputs) if header else 0) for rows, header in pairs]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, _, _, _, handle, site, _, *headers = inputs
    ctx.call = site, x.shape[1], *headers
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(handle, *output[1:])


def _differentiate(context: Any, upstream: list[Tensor]) -> tuple[Tensor | None, ...]:
    handle, *saved = context.saved_tensors
    gradients = _backward_operator(upstream[0], saved, handle, *context.call)
    return *_needed(gradients, context.call[2:]), *[None] * 7


_forward_operator.register_autograd(_differentiate, setup_context=_save)
