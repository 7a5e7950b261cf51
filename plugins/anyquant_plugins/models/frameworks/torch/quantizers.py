"""The modules that hold a packed weight, or fake-quantize the tensors that pass through them."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.common.arrays import Shape, dtype_name
from anyquant.methods.lookup import without_search
from anyquant.storage.layout import TensorInfo, array_specs, arrays_of
from anyquant.storage.tensor_header import read_header, write_header
from anyquant_backends.torch.autograd import record_fake_quantize
from anyquant_backends.torch.calls import write_call
from anyquant_backends.torch.internals import buffers_of, is_transformed, untraced
from anyquant_backends.torch.recording import is_recording, refuse_onnx
from anyquant_plugins.models.frameworks.adapter import Activation
from anyquant_plugins.models.frameworks.torch import operators
from anyquant_plugins.models.frameworks.torch.products import joins_product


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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._describe()

    def _describe(self) -> None:
        """Prepare the text that this module's operators take, which Dynamo cannot compute."""
        raise NotImplementedError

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


def header_bytes(header: Tensor) -> bytes:
    """Return a header's text. In training its bytes are floats, which averaging leaves intact."""
    if header.ndim != 1 or not (header.dtype == torch.uint8 or header.is_floating_point()):
        raise aq.FileFormatError("a quantizer's header must be a one-dimensional tensor of bytes")
    return bytes(header.float().round().to(torch.uint8).tolist())


def header_of(header: Tensor) -> tuple[aq.Scheme, Shape]:
    return read_header(header_bytes(header))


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
        self._describe()

    def _describe(self) -> None:
        self._header = write_header(self.scheme, self.shape).decode()
        self._arrays = tuple(map(_buffer_name, array_specs(self._info)))

    @classmethod
    def holding(cls, q: aq.QuantizedTensor, like: Tensor) -> "PackedWeight":
        packed = cls(q.scheme, q.shape, like)
        for name, array in arrays_of("", q.to("torch")):
            packed.get_buffer(_buffer_name(name)).copy_(array)
        return packed

    @property
    def _info(self) -> TensorInfo:
        return TensorInfo("", self.shape, dtype_name(self.like.dtype), self.scheme)

    def operands(self) -> tuple[list[Tensor], str, torch.dtype]:
        """Return the arrays, header and dtype by which an operator takes this weight."""
        buffers = buffers_of(self)  # This is faster than reading attributes.
        return [buffers[name] for name in self._arrays], self._header, buffers["like"].dtype

    @property
    def tensor(self) -> aq.QuantizedTensor:
        return operators.tensor_of(*self.operands())

    def forward(self, rows: Tensor | None = None) -> Tensor:
        # Under torch.func's transforms, only an operator can read a tensor's memory.
        if not (is_recording() or is_transformed()):
            return operators.decode(self.tensor, rows)
        values: Tensor
        if not torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export():
            with untraced():  # The older ONNX exporter stores the decoded weight as a constant.
                values = operators.decode(self.tensor)
            return values if rows is None else values[rows]
        refuse_onnx()
        values = operators.dequantize(*self.operands(), rows)
        return values


def _buffer_name(stored: str) -> str:
    return stored.removeprefix(":").replace(":", "_")


class Rounder(Quantizer):
    """Fake-quantizes activations, with static scales of shape ``grid`` or, if None, dynamically.

    In a scheme such as NVFP4, the static scale is the per-tensor scale of the dynamic block scales.
    """

    scale: Tensor | None
    zero_point: Tensor | None
    options: Mapping[str, Any] = {}  # These are further keywords of ``aq.fake_quantize``.

    def __init__(self, scheme: aq.Scheme, device: torch.device, grid: Shape | None) -> None:
        super().__init__(scheme, grid or (), device)
        for name, held in (("scale", True), ("zero_point", scheme.asymmetric)):
            zeros = torch.zeros(grid or (), dtype=torch.float32, device=device)
            self.register_buffer(name, zeros if held and grid is not None else None)
        self._describe()

    def _describe(self) -> None:
        self._is_outer = self.scale is not None and self.scheme.tensor_scale is not None
        is_static = self.scale is not None and not self._is_outer
        self._keywords = {**without_search(self.scheme, is_static), **self.options}
        self._call = write_call(scheme=self.scheme, outer_scale=self._is_outer, **self._keywords)
        self.joins_product = type(self) is Rounder and joins_product(self.scheme)

    def operands(self) -> tuple[str, Tensor | None, Tensor | None]:
        """Return the text, scale and zero point by which an operator takes this rounding."""
        buffers = buffers_of(self)
        return self._call, buffers["scale"], buffers["zero_point"]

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
                given = torch.as_tensor(getattr(params, name))
                setattr(self, name, given.to(held, copy=True).reshape(held.shape))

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
        return self._round(x, self.scale, self.zero_point)

    def _round(self, x: Tensor, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
        if is_recording():
            parts = (scale, zero_point, None)
            return record_fake_quantize(x, parts, None, self._call)
        params = None if scale is None else aq.Params(scale, zero_point)
        options: dict[str, Any] = {
            **self._keywords,
            "nonfinite": "propagate",
            "scale_params" if self._is_outer else "params": params,
        }
        values: Tensor = aq.fake_quantize(x, self.scheme, backend="torch", **options)
        return values
