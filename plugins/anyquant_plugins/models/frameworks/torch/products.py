"""Multiplies by a packed weight without decoding all of it. Gradients are in ``linear``."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import anyquant as aq
from anyquant.dispatch.transforms import transformed
from anyquant_backends.kernels.loading import load_numba
from anyquant_backends.torch.calls import read_call
from anyquant_backends.torch.cpu import team
from anyquant_plugins.models.frameworks.torch import cuda_products, device_products, operators

if TYPE_CHECKING:
    from anyquant_backends.kernels.cpu.products.float_inputs import Rotation
    from anyquant_backends.kernels.cpu.products.inputs import ByteInputs
    from anyquant_backends.kernels.cpu.products.product import Product

_PANEL = 2**20  # This many weights are decoded at a time, so that they stay in the cache.
_LEAST_PANEL_ROWS = 256


def gives_bytes(scheme: aq.Scheme) -> bool:
    """Return whether a scheme has 8-bit integers, with one scale for each row or for all."""
    by_rows = scheme.per_tensor or scheme.block == (None,)
    is_byte = type(scheme.element) is aq.Int and scheme.element.bits == 8
    is_plain = not scheme.preset and scheme.tensor_scale is None and not scheme.has_offset
    is_plain = is_plain and not scheme.has_runs
    return is_byte and by_rows and scheme.scaled and is_plain


def joins_product(scheme: aq.Scheme) -> bool:
    """Return whether some product can take the codes of inputs in this scheme."""
    return gives_bytes(scheme) or cuda_products.scales_codes(scheme)


class InputRounding(NamedTuple):
    """How an input is rounded, by a scheme for which ``joins_product`` holds."""

    call: str  # This comes from ``write_call``.
    scale: Tensor | None
    zero_point: Tensor | None

    def arguments(self) -> dict[str, Any]:
        params = None if self.scale is None else aq.Params(self.scale, self.zero_point)
        call = read_call(self.call)
        given = {"scale_params" if call.get("outer_scale") else "params": params}
        return {"scheme": call["scheme"], "backend": "torch", **given}

    def gives_bytes(self) -> bool:
        return gives_bytes(read_call(self.call)["scheme"])

    def values(self, x: Tensor) -> Tensor:
        rounded: Tensor = aq.fake_quantize(x.detach(), nonfinite="propagate", **self.arguments())
        return rounded

    def planned(self) -> "ByteInputs | None":
        """Return this rounding as the CPU kernels take it, or None if they cannot do it."""
        return _plan_inputs(self.call, *self._numbers())

    def settled(self) -> aq.Params | None:
        """Return the static params in NumPy, as the scheme stores them."""
        return _settled(self.call, *self._numbers())

    def _numbers(self) -> tuple[float | None, float | None]:
        scale = None if self.scale is None else self.scale.item()
        return scale, None if self.zero_point is None else self.zero_point.item()


@lru_cache(maxsize=4096)
def _settled(call: str, scale: float | None, zero_point: float | None) -> aq.Params | None:
    if scale is None:
        return None
    scheme, given = read_call(call)["scheme"], aq.Params(scale, zero_point)
    return aq.quantize(np.zeros(1, np.float32), scheme, params=given, backend="numpy").params


@lru_cache(maxsize=4096)
def _plan_inputs(call: str, scale: float | None, zero_point: float | None) -> "ByteInputs | None":
    from anyquant_backends.kernels.cpu.products.inputs import plan_inputs

    scheme = read_call(call)["scheme"]
    return plan_inputs(scheme, _settled(call, scale, zero_point)) if gives_bytes(scheme) else None


class _ProductPlan(NamedTuple):
    """What is worked out once for all the weights of one scheme and shape."""

    rows: int
    columns: int
    sizes: list[int]  # The bytes in each stored array.
    kernels: "Product | None"
    scheme: aq.Scheme
    rotation: "Rotation | None"  # The transform, if the kernels can apply it to their inputs.

    def holds(self, arrays: Sequence[Tensor], device: torch.device) -> bool:
        """Return whether the arrays are on a device, in the sizes that kernels will read."""
        pairs = zip(arrays, self.sizes, strict=True)
        return all(
            type(own) is Tensor and (own.nbytes, own.device) == (size, device)
            for own, size in pairs
        )

    def addresses(self, x: Tensor, arrays: Sequence[Tensor]) -> list[int] | None:
        """Return where the arrays are, or None unless the CPU kernels can safely read them."""
        if self.kernels is None or not x.is_cpu or not x.numel():
            return None
        addresses = []
        for array, size in zip(arrays, self.sizes, strict=True):
            is_whole = array.nbytes == size and array.is_contiguous()
            if type(array) is not Tensor or not array.is_cpu or not is_whole:
                return None
            addresses.append(array.data_ptr())
        return addresses


@lru_cache(maxsize=1024)
def _plan(header: str) -> _ProductPlan:
    info, sizes = operators.layout_of(header, torch.float32)
    scheme, (rows, columns) = info.scheme, info.shape
    assert scheme is not None
    kernels = rotation = None
    if scheme.run_axis == -1 and load_numba():
        from anyquant_backends.kernels.cpu.products.float_inputs import Rotation
        from anyquant_backends.kernels.cpu.products.product import plan_product

        kernels = plan_product(scheme.plain, info.shape)
        rotation = Rotation.of(scheme.transform, columns)
    return _ProductPlan(rows, columns, [*sizes.values()], kernels, scheme, rotation)


def multiply(
    x: Tensor,
    arrays: Sequence[Tensor],
    header: str,
    dtype: torch.dtype,
    bias: Tensor | None,
    rounding: InputRounding | None,
) -> Tensor:
    """Return ``x @ weight.T + bias`` as ``dtype``, after rounding ``x`` if that is asked."""
    plan = _plan(header)
    if x.shape[-1:] != (plan.columns,):
        raise aq.ShapeError(
            f"cannot multiply {tuple(x.shape)} by a layer that has {plan.columns} inputs"
        )
    addresses, batch = plan.addresses(x, arrays), x.numel() // plan.columns
    kernels, shape = plan.kernels, (*x.shape[:-1], plan.rows)
    if addresses is None:
        rows, out = x.detach().reshape(-1, plan.columns), None
        if rounding is None and batch and x.dtype is dtype and plan.holds(arrays, x.device):
            out = device_products.by_stored_arrays(rows, arrays, plan.scheme, plan[:2])
        if out is None:
            q = operators.tensor_of(arrays, header, dtype)
            out, bias = device_products.multiply(rows, q, dtype, bias, rounding)
        return _finished(out.view(shape), bias, dtype)
    assert kernels is not None
    in_bfloat16 = dtype is torch.bfloat16 and kernels.has_bfloat16
    is_small = batch <= (kernels.most_bfloat16_inputs if in_bfloat16 else kernels.most_inputs)
    rotation = plan.rotation if is_small else None
    if plan.scheme.has_runs:
        x, rounding = x if rounding is None else rounding.values(x), None
        x = x if rotation else transformed(x.detach(), plan.scheme, dual=True)
    if rounding is not None:
        if kernels.takes_bytes(batch) and (inputs := rounding.planned()):
            out = (rows := _float_rows(x)).new_empty(shape)
            if kernels.multiply_bytes(
                addresses, rows.data_ptr(), batch, inputs, out.data_ptr(), team()
            ):
                return _finished(out, bias, dtype)
        x = rounding.values(x)  # The integer kernels leave NaN and infinity to this path.
    if is_small:
        out = (rows := _float_rows(x)).new_empty(shape)
        operands = addresses, rows.data_ptr(), batch, out.data_ptr()
        kernels.multiply(*operands, team(), rotation, in_bfloat16)
        return _finished(out, bias, dtype)
    x = x.to(dtype if in_bfloat16 else torch.float32).reshape(batch, -1)
    out = x.new_empty(shape)
    for span, panel in _panels(plan, addresses, x):
        part = out.view(batch, -1)[:, span]
        if bias is None:
            torch.mm(x, panel.T, out=part)
        else:
            torch.addmm(bias[span].to(x.dtype), x, panel.T, out=part)
    return out.to(dtype)


def multiply_back(
    upstream: Tensor, arrays: Sequence[Tensor], header: str, dtype: torch.dtype
) -> Tensor:
    """Return ``upstream @ weight`` as ``dtype``, which is the gradient of a layer's input."""
    plan = _plan(header)
    if (addresses := plan.addresses(upstream, arrays)) is None:
        q = operators.tensor_of(arrays, header, upstream.dtype)
        out = device_products.multiply_back(upstream.reshape(-1, plan.rows), q)
        return out.to(dtype).view(*upstream.shape[:-1], plan.columns)
    flat = upstream.to(torch.float32).reshape(-1, plan.rows)
    out = flat.new_zeros((*upstream.shape[:-1], plan.columns))
    for rows, panel in _panels(plan, addresses, flat):
        out.view(-1, plan.columns).addmm_(flat[:, rows], panel)
    restored: Tensor = transformed(out, plan.scheme, inverse=True)
    return restored.to(dtype)


def _float_rows(x: Tensor) -> Tensor:
    is_ready = x.dtype is torch.float32 and x.is_contiguous() and not x.is_neg()
    return x if is_ready else x.to(torch.float32).resolve_neg().contiguous()


def _finished(out: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None:
        out += bias
    return out if dtype is torch.float32 else out.to(dtype)


def _panels(
    plan: _ProductPlan, addresses: list[int], like: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield the weight, a few rows at a time, in one buffer of the dtype of ``like``."""
    kernels = plan.kernels
    assert kernels is not None
    height = min(max(_PANEL // (64 * plan.columns) * 64, _LEAST_PANEL_ROWS), plan.rows)
    buffer = like.new_empty((height, kernels.decoded_width))
    for start in range(0, plan.rows, height):
        rows = range(start, min(start + height, plan.rows))
        kernels.decode(addresses, rows, buffer.data_ptr(), buffer.itemsize, team())
        yield slice(start, rows.stop), buffer[: len(rows), : plan.columns]
