"""``fake_quantize`` with a straight-through gradient, in eager mode and under ``torch.compile``.

A compiled graph holds two custom operators, which run the same kernels as an eager call. Their
non-tensor arguments are kept in the list ``_traced``, and the graph holds an index into it.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from anyquant import Params, Scheme, dequantize, get_scheme, quantize, use_backend
from anyquant.extend import Array, param_gradients, place, round_trip, unclipped

Arguments = dict[str, Any]
Parts = Sequence[Tensor | None]  # The scale, zero point and offset, where they are tensors.

_PARTS = ("scale", "zero_point", "offset")
_traced: list[Arguments] = []


def fake_quantize(x: Tensor, params: Params | None, arguments: Arguments) -> Array:
    if not isinstance(params, Params | None):
        return round_trip(x, params, arguments)[0]  # This raises an error about the type.
    parts = [getattr(params, name, None) for name in _PARTS]
    tensors = [part if isinstance(part, Tensor) else None for part in parts]
    learning = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, *tensors)
    )
    learned_zero = tensors[1] is not None and tensors[1].requires_grad
    if torch.compiler.is_compiling():
        fixed = [None if isinstance(part, Tensor) else part for part in parts]
        nested = [getattr(params, name, None) for name in ("scale_params", "offset_params")]
        number = _remember(*fixed, *nested, learned_zero=learned_zero, **arguments)
        if not learning:
            return _forward_operator(x, *tensors, number, False)[0]
        return _StraightThrough.apply(x, *tensors, number)
    call = {**arguments, "params": params, "learned_zero": learned_zero}
    with use_backend(arguments["backend"]):
        if not learning or not isinstance(place(x), Tensor):
            return round_trip(x, *_with_tensors(call, *tensors))[0]
    return _StraightThrough.apply(x, *tensors, call)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember(*parts: Any, **arguments: Any) -> int:
    """Store a traced call's non-tensor arguments, and return their index in ``_traced``."""
    params = Params(*parts[:3], scale_params=parts[3], offset_params=parts[4])
    if arguments["nonfinite"] == "raise":  # Traced calls saturate, in every library.
        arguments["nonfinite"] = "saturate"
    _traced.append({**arguments, "params": params})
    return len(_traced) - 1


def _with_tensors(arguments: Arguments, *tensors: Tensor | None) -> tuple[Params | None, Arguments]:
    """Put the tensors back into the call's params. Return those and the other arguments."""
    rest = dict(arguments)
    params = rest.pop("params")
    given = {name: part for name, part in zip(_PARTS, tensors, strict=True) if part is not None}
    if rest.pop("learned_zero"):  # A learned zero point is a float, so round it to a level.
        level = Scheme(get_scheme(rest["scheme"]).element, scale_dtype=None)
        given["zero_point"] = dequantize(quantize(given["zero_point"], level))
    if given:
        params = Params(**{**vars(params), **given})
    return None if getattr(params, "scale", True) is None else params, rest


def _forward(x: Tensor, parts: Parts, arguments: Arguments, masked: bool) -> tuple[Tensor, Tensor]:
    """Return the fake-quantized values and, if ``masked``, the mask of the unclipped ones."""
    values, scheme, params = round_trip(x, *_with_tensors(arguments, *parts))
    if not masked:
        return values, x.new_empty(0, dtype=torch.bool)
    # The values are detached, because autograd forbids in-place changes to a returned view.
    return values.detach(), unclipped(x.detach(), scheme, params)


def _backward(
    upstream: Tensor, saved: Sequence[Tensor], parts: Parts, arguments: Arguments
) -> list[Tensor]:
    """Return the gradient of each of ``parts``, or an empty tensor for a part that is None."""
    params, arguments = _with_tensors(arguments, *parts)
    scheme = get_scheme(arguments["scheme"], scale_dtype=arguments["scale_dtype"])
    x, inside = (each.detach() for each in saved)
    if x.numel() == 0:
        return [x.new_empty(0) if part is None else torch.zeros_like(part) for part in parts]
    assert params is not None
    # The values are recomputed in float32, because 16 bits would distort the quantization errors.
    values = round_trip(x.float(), params, arguments)[0]
    found = param_gradients(upstream, x, values, inside, scheme, params)

    def shaped(gradient: Tensor, part: Tensor) -> Tensor:
        gradient = gradient.sum() if part.numel() == 1 else gradient
        return gradient.reshape(part.shape).to(part.device, part.dtype)

    pairs = zip((getattr(found, name) for name in _PARTS), parts, strict=True)
    return [x.new_empty(0) if part is None else shaped(each, part) for each, part in pairs]


@torch.library.custom_op("anyquant::fake_quantize", mutates_args=())
def _forward_operator(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    offset: Tensor | None,
    number: int,
    masked: bool,
) -> tuple[Tensor, Tensor]:
    values, inside = _forward(x, (scale, zero_point, offset), _traced[number], masked)
    return values.contiguous(), inside.contiguous()


@_forward_operator.register_fake
def _(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    offset: Tensor | None,
    number: int,
    masked: bool,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape if masked else 0, dtype=torch.bool)


@torch.library.custom_op("anyquant::param_gradients", mutates_args=())
def _backward_operator(
    upstream: Tensor, saved: list[Tensor], parts: list[Tensor | None], number: int
) -> list[Tensor]:
    return [each.contiguous() for each in _backward(upstream, saved, parts, _traced[number])]


@_backward_operator.register_fake
def _(upstream: Tensor, saved: list[Tensor], parts: Parts, number: int) -> list[Tensor]:
    return [upstream.new_empty(0) if part is None else part.new_empty(part.shape) for part in parts]


class _StraightThrough(torch.autograd.Function):
    """``call`` holds the non-tensor arguments or, in a compiled graph, their index."""

    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        scale: Tensor | None,
        zero_point: Tensor | None,
        offset: Tensor | None,
        call: int | Arguments,
    ) -> Tensor:
        parts = (scale, zero_point, offset)
        values: Tensor
        if isinstance(call, int):
            values, inside = _forward_operator(x, *parts, call, True)
        else:
            values, inside = _forward(x, parts, call, True)
        context.call, context.learns = call, any(p is not None and p.requires_grad for p in parts)
        context.save_for_backward(inside, *((x, *parts) if context.learns else ()))
        return values

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inside, *rest = context.saved_tensors
        through = torch.where(inside, upstream, 0)
        if not context.learns:
            return through, None, None, None, None
        x, *parts = rest
        backward = _backward_operator if isinstance(context.call, int) else _backward
        found = backward(upstream, [x, inside], parts, context.call)
        learned = [None if part is None else found[index] for index, part in enumerate(parts)]
        return through, *learned, None
