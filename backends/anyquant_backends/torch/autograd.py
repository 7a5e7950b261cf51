"""``fake_quantize`` with a straight-through gradient, in eager mode and in recorded graphs.

A graph holds two custom operators, which run the same kernels as an eager call. Eager calls bypass
them, because Torch's dispatcher is slow for operators that are written in Python.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from anyquant import Params, Scheme, get_scheme, use_backend
from anyquant.dispatch.lookup import place
from anyquant.extend import Array, round_trip
from anyquant.ops.gradients import param_gradients, straight_through, unclipped
from anyquant_backends.torch.calls import Arguments, read_call, write_call
from anyquant_backends.torch.recording import (
    SAME_NOISE,
    is_exporting,
    is_recording,
    refuse_capture,
    refuse_onnx,
)

Parts = Sequence[Tensor | None]  # The scale, zero point and offset, where they are tensors.

_PARTS = ("scale", "zero_point", "offset")


def fake_quantize(x: Tensor, params: Params | None, arguments: Arguments) -> Array:
    if not isinstance(params, Params | None):
        return round_trip(x, params, arguments)[0]  # This raises an error about the type.
    parts = [getattr(params, name, None) for name in _PARTS]
    tensors = [part if isinstance(part, Tensor) else None for part in parts]
    learned_zero = tensors[1] is not None and tensors[1].requires_grad
    seed = _seed_for(arguments)
    if is_recording():
        fixed = [None if isinstance(part, Tensor) else part for part in parts]
        nested = [getattr(params, name, None) for name in ("scale_params", "offset_params")]
        arguments = arguments if seed is None else {**arguments, "seed": None}
        outer = getattr(arguments.get("scale_params"), "scale", None)
        if params is None and isinstance(outer, Tensor):
            tensors[0] = outer.detach()
            arguments = {**arguments, "scale_params": None, "outer_scale": True}
        text = write_call(*fixed, *nested, learned_zero=learned_zero, **arguments)
        return record_fake_quantize(x, tensors, seed, text)
    arguments, learning = _seeded(x, arguments, seed), _is_learning(x, tensors)
    if not learning and not learned_zero:
        return round_trip(x, params, arguments)[0]
    call = {**arguments, "params": params, "learned_zero": learned_zero}
    with use_backend(arguments["backend"]):
        if not learning or not isinstance(place(x), Tensor):
            return round_trip(x, *_with_tensors(call, *tensors))[0]
    return _StraightThrough.apply(call, x, *tensors)


def record_fake_quantize(x: Tensor, parts: Parts, seed: Tensor | None, text: str) -> Tensor:
    """Put a call into the graph that is being recorded. ``text`` comes from ``write_call``."""
    refuse_onnx()
    masked = _is_learning(x, parts) and not is_exporting()
    values: Tensor = _forward_operator(x, *parts, seed, text, masked)[0]
    return values


def unclipped_by(x: Tensor, parts: Parts, text: str) -> Tensor:
    """Return the mask of the values that the call in ``text`` does not clip."""
    mask: Tensor = _forward_operator(x, *parts, None, text, True)[1]
    return mask


def _seed_for(arguments: Mapping[str, Any]) -> Tensor | None:
    """Return a call's seed if that is a tensor, or a new one for unseeded stochastic rounding.

    A new seed comes from Torch's generator, which gradient checkpointing rewinds as for dropout.
    """
    seed = arguments.get("seed")
    if seed is None and arguments.get("rounding") == "stochastic":
        return torch.randint(2**31, (), device="cpu")
    return seed if isinstance(seed, Tensor) else None


def _seeded(x: Tensor, arguments: Arguments, seed: Tensor | None) -> Arguments:
    if seed is None:
        return arguments
    refuse_capture(x, SAME_NOISE)
    return {**arguments, "seed": seed if seed.ndim else seed.item()}


def _is_learning(x: Tensor, parts: Parts) -> bool:
    return torch.is_grad_enabled() and any(
        part is not None and part.requires_grad for part in (x, *parts)
    )


def _with_tensors(arguments: Arguments, *tensors: Tensor | None) -> tuple[Params | None, Arguments]:
    """Put the tensors back into the call's params. Return those and the other arguments."""
    rest = dict(arguments)
    params = rest.pop("params")
    given = {name: part for name, part in zip(_PARTS, tensors, strict=True) if part is not None}
    if rest.pop("outer_scale", False):
        rest["scale_params"] = Params(given.pop("scale"))
    if rest.pop("learned_zero"):  # A learned zero point is a float, so round it to a level.
        level = Scheme(get_scheme(rest["scheme"]).element, scale_dtype=None)
        nearest = {"rounding": "nearest_even", "overflow": "saturate", "seed": None}
        plain = {"scheme": level, "method": None, "scale_dtype": None, "backend": None, **nearest}
        plain["nonfinite"] = rest["nonfinite"]
        given["zero_point"] = round_trip(given["zero_point"], None, plain)[0]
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
    x, inside = (tensor.detach() for tensor in saved)
    if x.numel() == 0:
        return [x.new_empty(0) if part is None else torch.zeros_like(part) for part in parts]
    assert params is not None
    # The values are recomputed in float32, because 16 bits would distort the quantization errors.
    values = round_trip(x.float(), params, arguments)[0]
    gradients = param_gradients(upstream, x, values, inside, scheme, params)

    def shaped(gradient: Tensor, part: Tensor) -> Tensor:
        gradient = gradient.sum() if part.numel() == 1 else gradient
        return gradient.reshape(part.shape).to(part.device, part.dtype)

    pairs = zip((getattr(gradients, name) for name in _PARTS), parts, strict=True)
    return [x.new_empty(0) if part is None else shaped(own, part) for own, part in pairs]


def _for_inputs(
    upstream: Tensor, inside: Tensor, call: Arguments, parts: Parts, learned: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return the gradient of ``x``, and those of the three parts if they are ``learned``."""
    own = [learned[i] if learned and parts[i] is not None else None for i in range(len(_PARTS))]
    return [straight_through(upstream, inside, get_scheme(call["scheme"]), True), *own]


class _StraightThrough(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(context: Any, call: Arguments, x: Tensor, *parts: Tensor | None) -> Tensor:
        values, inside = _forward(x, parts, call, True)
        learns = any(context.needs_input_grad[2:])
        context.call = call
        context.save_for_backward(inside, *((x, *parts) if learns else (None,)))
        return values

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inside, x, *parts = context.saved_tensors
        gradients = _backward(upstream, [x, inside], parts, context.call) if parts else []
        return None, *_for_inputs(upstream, inside, context.call, parts, gradients)


@torch.library.custom_op("anyquant::fake_quantize", mutates_args=())
def _forward_operator(
    x: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    offset: Tensor | None,
    seed: Tensor | None,
    call: str,
    masked: bool,
) -> tuple[Tensor, Tensor]:
    values, inside = _forward(
        x, (scale, zero_point, offset), _seeded(x, read_call(call), seed), masked
    )
    return values.contiguous(), inside.contiguous()


@_forward_operator.register_fake
def _(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape if rest[-1] else 0, dtype=torch.bool)


@torch.library.custom_op("anyquant::param_gradients", mutates_args=())
def _backward_operator(
    upstream: Tensor,
    saved: list[Tensor],
    parts: list[Tensor | None],
    seed: Tensor | None,
    call: str,
) -> list[Tensor]:
    gradients = _backward(upstream, saved, parts, _seeded(upstream, read_call(call), seed))
    return [gradient.contiguous() for gradient in gradients]


@_backward_operator.register_fake
def _(upstream: Tensor, saved: list[Tensor], parts: Parts, *rest: Any) -> list[Tensor]:
    return [upstream.new_empty(0) if part is None else part.new_empty(part.shape) for part in parts]


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.call, ctx.masked = inputs
    ctx.save_for_backward(output[1], *tensors)


def _differentiate(context: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    inside, x, *parts, seed = context.saved_tensors
    if not context.masked:  # An exported graph leaves the mask out, as it is seldom trained.
        inside = _forward_operator(x, *parts, seed, context.call, True)[1]
    learns = any(context.needs_input_grad[1:4])
    learned = _backward_operator(upstream, [x, inside], parts, seed, context.call) if learns else []
    return *_for_inputs(upstream, inside, read_call(context.call), parts, learned), None, None, None


_forward_operator.register_autograd(_differentiate, setup_context=_save)
