"""The product by a packed weight, with its gradient, in eager mode and in recorded graphs.

The backward pass decodes the weight again, so training keeps no float copy of it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyquant_backends.torch.autograd import unclipped_by
from anyquant_backends.torch.internals import is_transformed, is_watched
from anyquant_backends.torch.recording import is_for_onnx, is_recording
from anyquant_plugins.models.frameworks.torch import operators, products
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight, Rounder

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, rounder: Rounder | None = None
) -> Tensor | None:
    """Do the work of ``functional.linear``, after rounding ``x`` if there is a ``rounder``.

    Return None if the call needs the weight as a tensor, as under ``torch.vmap``, or if it is one
    that Torch should refuse.
    """
    (arrays, header, dtype), recording = weight.operands(), is_recording()
    if is_transformed() or (recording and is_for_onnx()):
        return None
    is_plain = recording or (type(x) is Tensor and x.layout is torch.strided and not is_watched())
    if not is_plain or not (recording or x.shape[-1:] == weight.shape[1:]):
        return None
    if x.is_nested or dtype not in _DTYPES or 0 in weight.shape:
        return None
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype in _DTYPES:
        dtype = torch.get_autocast_dtype(device)
    elif x.dtype != dtype:
        return None
    call, scale, zero_point = ("", None, None) if rounder is None else rounder.operands()
    if not x.is_meta and (arrays[0].is_meta or (scale is not None and scale.is_meta)):
        return None  # Offloaded buffers are brought back by a hook, when their module is called.
    learns = x.requires_grad or (bias is not None and bias.requires_grad)
    # Torch's dispatcher would take longer than a small product does, so it is avoided if it can be.
    run = _forward if recording or (learns and torch.is_grad_enabled()) else _multiply
    out: Tensor = run(x, bias, arrays, header, dtype, call, scale, zero_point, "propagate")
    return out


def _multiply(
    x: Tensor,
    bias: Tensor | None,
    arrays: list[Tensor],
    header: str,
    dtype: torch.dtype,
    call: str,
    scale: Tensor | None,
    zero_point: Tensor | None,
    nonfinite: str,  # This is always "propagate", but stored graphs pass it.
) -> Tensor:
    rounding = products.InputRounding(call, scale, zero_point) if call else None
    return products.multiply(x, arrays, header, dtype, bias, rounding)


_forward = torch.library.custom_op("anyquant::linear", _multiply, mutates_args=())


@torch.library.custom_op("anyquant::linear_backward", mutates_args=())
def _backward(upstream: Tensor, arrays: list[Tensor], header: str, dtype: torch.dtype) -> Tensor:
    return products.multiply_back(upstream, arrays, header, dtype)


@_forward.register_fake
def _(x: Tensor, bias: Any, arrays: Any, header: str, dtype: torch.dtype, *rest: Any) -> Tensor:
    rows, _ = operators.layout_of(header, dtype)[0].shape
    return x.new_empty((*x.shape[:-1], rows), dtype=dtype)


@_backward.register_fake
def _(upstream: Tensor, arrays: Any, header: str, dtype: torch.dtype) -> Tensor:
    _, columns = operators.layout_of(header, dtype)[0].shape
    return upstream.new_empty((*upstream.shape[:-1], columns), dtype=dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, bias, arrays, header, _, ctx.call, scale, zero_point, _ = inputs
    ctx.weight, ctx.bias_dtype = (arrays, header, x.dtype), None if bias is None else bias.dtype
    ctx.static = scale, zero_point, None
    ctx.save_for_backward(x if ctx.call else None)


def _differentiate(context: Any, upstream: Tensor) -> tuple[Any, ...]:
    to_x = to_bias = None
    if context.needs_input_grad[0]:
        to_x = _backward(upstream, *context.weight)
        if context.call:
            (x,) = context.saved_tensors
            to_x = torch.where(unclipped_by(x.detach(), context.static, context.call), to_x, 0)
    if context.needs_input_grad[1]:
        to_bias = upstream.reshape(-1, upstream.shape[-1]).sum(0, dtype=context.bias_dtype)
    return to_x, to_bias, [None] * len(context.weight[0]), *[None] * 6


def _save_weight(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    upstream, arrays, header, _ = inputs
    ctx.weight = arrays, header, upstream.dtype


def _differentiate_again(context: Any, upstream: Tensor) -> tuple[Any, ...]:
    to_upstream = _forward(upstream, None, *context.weight, "", None, None, "propagate")
    return to_upstream, [None] * len(context.weight[0]), None, None


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(_differentiate_again, setup_context=_save_weight)
