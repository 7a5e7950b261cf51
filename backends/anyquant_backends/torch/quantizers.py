"""The modules that hold a packed weight, or fake-quantize the tensors that pass through them."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.extend import (
    Activation,
    Shape,
    Simulation,
    TensorInfo,
    array_specs,
    arrays_of,
    dtype_name,
    read_header,
    take_rows,
    tensor_from,
    write_header,
)


class Quantizer(nn.Module):
    """The base class. Its ``header`` buffer records the scheme and shape in the state dict.

    Its non-empty tensors keep their dtype when the model is cast, as by ``model.half()``.
    """

    header: Tensor

    def __init__(self, scheme: aq.Scheme, shape: Shape, device: torch.device) -> None:
        super().__init__()
        self.scheme, self.shape = scheme, shape
        header = list(write_header(scheme, shape))
        self.register_buffer("header", torch.tensor(header, dtype=torch.uint8, device=device))

    def extra_repr(self) -> str:
        return str(self.scheme)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_scales(tensor: Tensor) -> Tensor:
            converted = convert(tensor)
            changed = converted.dtype != tensor.dtype and tensor.numel()
            return tensor.to(converted.device) if changed else converted

        super()._apply(keeping_scales, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        if f"{prefix}header" in state:
            scheme, shape = header_of(state[f"{prefix}header"])
            if (scheme, shape) != (self.scheme, self.shape):
                raise aq.CheckpointError(
                    f"{prefix[:-1]} is {self.scheme} {self.shape}, but the state has {scheme} "
                    f"{shape}; give aq.load_model a float model instead"
                )
        super()._load_from_state_dict(state, prefix, *rest)


def header_of(header: Tensor) -> tuple[aq.Scheme, Shape]:
    if header.dtype != torch.uint8 or header.ndim != 1:
        raise aq.FileFormatError("a quantizer's header must be a one-dimensional uint8 tensor")
    return read_header(bytes(header.tolist()))


class PackedWeight(Quantizer):
    """A quantized matrix, held as buffers of packed codes and scales. Calling it dequantizes."""

    like: Tensor

    def __init__(self, scheme: aq.Scheme, shape: Shape, like: Tensor) -> None:
        super().__init__(scheme, shape, like.device)
        # This buffer is empty, so it is the only one that follows casts of the model's dtype.
        self.register_buffer("like", like.detach().new_empty(0), persistent=False)
        for name, spec in array_specs(self._info).items():
            empty = like.new_empty(spec.shape, dtype=getattr(torch, spec.dtype))
            self.register_buffer(_buffer_name(name), empty)

    @classmethod
    def holding(cls, q: aq.QuantizedTensor, like: Tensor) -> "PackedWeight":
        packed = cls(q.scheme, q.shape, like)
        for name, array in arrays_of("", q.to("torch")):
            packed.get_buffer(_buffer_name(name)).copy_(array)
        return packed

    @property
    def _info(self) -> TensorInfo:
        return TensorInfo("", self.shape, dtype_name(self.like.dtype), self.scheme)

    @property
    def tensor(self) -> aq.QuantizedTensor:
        return tensor_from(self._info, lambda name: self._buffers[_buffer_name(name)])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, rows: Tensor | None = None) -> Tensor:
        with aq.use_backend("torch"):
            q = self.tensor
            values: Tensor = q.dequantize() if rows is None else take_rows(q, rows, self.like.dtype)
        return values


def _buffer_name(stored: str) -> str:
    return stored.removeprefix(":").replace(":", "_")


class Rounder(Quantizer):
    """Fake-quantizes activations, with static scales of shape ``grid`` or, if None, dynamically.

    In a scheme such as NVFP4, the static scale is the per-tensor scale of the dynamic block scales.
    """

    scale: Tensor | None
    zero_point: Tensor | None

    def __init__(self, scheme: aq.Scheme, device: torch.device, grid: Shape | None) -> None:
        super().__init__(scheme, grid or (), device)
        for name, held in (("scale", True), ("zero_point", scheme.asymmetric)):
            zeros = torch.zeros(grid or (), dtype=torch.float32, device=device)
            self.register_buffer(name, zeros if held and grid is not None else None)

    @classmethod
    def of(cls, activation: Activation, device: torch.device) -> "Rounder":
        rounder = cls(activation.scheme, device, None if activation.params is None else ())
        if activation.params is not None:
            rounder.hold(activation.params)
        return rounder

    def hold(self, params: aq.Params) -> None:
        for name in ("scale", "zero_point"):
            if (held := getattr(self, name)) is not None:
                # The buffer is replaced, because a pending backward pass may need the old values.
                setattr(
                    self, name, torch.as_tensor(getattr(params, name)).to(held).reshape(held.shape)
                )

    def params(self) -> aq.Params | None:
        return None if self.scale is None else aq.Params(self.scale, self.zero_point)

    def activation(self) -> Activation:
        params = self.params()
        if params is not None and self.scheme.tensor_scale is None:
            # Round the params to the dtypes that the scheme stores.
            zero = torch.zeros(1, device=self.header.device)
            params = aq.quantize(zero, self.scheme, params=params, backend="torch").params
        return Activation(self.scheme, params)

    def forward(self, x: Tensor) -> Tensor:
        arguments = Activation(self.scheme, self.params()).arguments
        values: Tensor = aq.fake_quantize(x, **arguments, backend="torch")
        return values


class TrainingRounder(Rounder):
    """Fake-quantizes a weight or an input in training. The scale is 0 until data is observed."""

    log_gain: nn.Parameter | None

    def __init__(self, plan: Simulation, device: torch.device, name: str) -> None:
        grid = None if plan.observer is None else ()
        super().__init__(
            plan.scheme, device, tuple(plan.params.scale.shape) if plan.params else grid
        )
        self.options, self.observer, self.name = dict(plan.options), plan.observer, name
        if plan.params is not None:
            self.hold(plan.params)
        # What is learned is the logarithm of a factor on the scale. The scale then keeps its sign,
        # and one learning rate suits scales of every size.
        gain = None
        if plan.learned:
            assert self.scale is not None
            gain = nn.Parameter(torch.zeros_like(self.scale))
        self.register_parameter("log_gain", gain)

    def params(self) -> aq.Params | None:
        if self.observer is not None and not self.scale:
            raise aq.CalibrationError(
                f"the input of {self.name or 'the model'} has no scale yet; "
                "run a batch through it in training mode first"
            )
        if self.log_gain is None or self.scale is None:
            return super().params()
        return aq.Params(self.scale * self.log_gain.exp(), self.zero_point)

    def quantize(self, matrix: Tensor) -> aq.QuantizedTensor:
        return aq.quantize(matrix, self.scheme, params=self.params(), **self.options)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x
        if (
            self.observer is not None
            and self.training
            and (self.log_gain is None or not self.scale)
        ):
            self.hold(self.observer.update(x).params())
        values: Tensor = aq.fake_quantize(
            x, self.scheme, params=self.params(), backend="torch", **self.options
        )
        return values
