"""The tensor that stands for a packed weight, and is decoded only if it must be.

A model mostly asks for the weight's dtype, takes one expert from a stack, or multiplies by it.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

import anyquant as aq
from anyquant_backends.torch.internals import pytree, tensor_without_memory
from anyquant_plugins.models.frameworks.torch import operators
from anyquant_plugins.models.frameworks.torch.linear import linear
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight
from anyquant_plugins.models.frameworks.torch.read_only import ComputedWeight, read_only

_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_cpu", "is_cuda", "is_meta", "requires_grad")
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_TRANSPOSING = {Tensor.T.__get__, Tensor.t, torch.t}  # type: ignore[attr-defined]
_MULTIPLYING = {Tensor.__matmul__, Tensor.matmul, torch.matmul}


class Undecoded(ComputedWeight):
    """It has no memory. An operation that a subclass does not answer gets the decoded values."""

    _decode: Callable[[], Tensor]

    @classmethod
    def of(cls, shape: Sequence[int], like: Tensor, decode: Callable[[], Tensor]) -> Self:
        new: Self = tensor_without_memory(cls, shape, dtype=like.dtype, device=like.device)
        new._decode = decode
        return new

    @cached_property
    def decoded(self) -> Tensor:
        return read_only(self._decode().contiguous())

    def dequantize(self) -> Tensor:
        return self.decoded.as_subclass(Tensor)

    def answer(self, func: Callable[..., Any], args: Sequence[Any]) -> Tensor | None:
        """Return the result of a call that has this among its ``args``, or None to be decoded."""
        return None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.requires_grad_:  # nn.Parameter requires this to return the same tensor.
            func(args[0].decoded, *args[1:], **kwargs or {})
        if func in _DESCRIBING or func is Tensor.requires_grad_:
            with torch.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        own = [x for x in args if isinstance(x, Undecoded)]
        is_simple = len(own) == 1 and not kwargs and not own[0].requires_grad
        if is_simple and (result := own[0].answer(func, args)) is not None:
            return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(Undecoded, lambda x: x.decoded, (args, kwargs))
        return func(*args, **kwargs or {})


class UndecodedMatrix(Undecoded):
    """The rows of several packed matrices, one after another, or the transpose of that."""

    _parts: Sequence[PackedWeight]
    _is_transposed: bool

    @classmethod
    def joining(cls, parts: Sequence[PackedWeight], is_transposed: bool = False) -> Self:
        like, operands = parts[0].like, [part.operands() for part in parts]

        def decode() -> Tensor:
            if parts[0].like.dtype == like.dtype and parts[0].like.device == like.device:
                values = [part() for part in parts]
            else:  # The model has been cast or moved since its weight was read.
                values = [operators.dequantize(*own) for own in operands]
            matrix = values[0] if len(parts) == 1 else torch.cat(values)
            return matrix.T if is_transposed else matrix

        shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        new = cls.of(shape[::-1] if is_transposed else shape, like, decode)
        new._parts, new._is_transposed = parts, is_transposed
        return new

    def answer(self, func: Callable[..., Any], args: Sequence[Any]) -> Tensor | None:
        like = self._parts[0].like
        if like.dtype != self.dtype or like.device != self.device:
            return None
        if func is Tensor.detach:  # nn.Parameter requires this to keep the tensor's class.
            return self.joining(self._parts, self._is_transposed)
        if func in _TRANSPOSING:
            return self.joining(self._parts, not self._is_transposed)
        is_product = func in _MULTIPLYING if self._is_transposed else func is functional.linear
        if not is_product or args[1] is not self:
            return None
        x, bias = args[0], args[2] if len(args) > 2 else None
        if len(self._parts) == 1:
            return linear(x, self._parts[0], bias)
        outs = [out for part in self._parts if (out := linear(x, part, None)) is not None]
        if len(outs) < len(self._parts):
            return None
        out = torch.cat(outs, dim=-1)
        return out if bias is None else out + bias.to(out.dtype)


class UndecodedStack(Undecoded):
    """A stack of experts' weights. Indexing it gives one of them, and leaves the others packed."""

    _expert: Callable[[int], Tensor]

    @classmethod
    def of_matrices(
        cls, experts: Sequence[Sequence[PackedWeight]], decode: Callable[[], Tensor]
    ) -> Self:
        first = experts[0]
        shape = len(experts), sum(part.shape[0] for part in first), first[0].shape[1]
        new = cls.of(shape, first[0].like, decode)
        new._expert = lambda index: UndecodedMatrix.joining(experts[index])
        return new

    @classmethod
    def of_tensor(cls, packed: PackedWeight) -> Self:
        def expert(index: int) -> Tensor:
            if packed.header.is_meta:  # Offloaded buffers come back only for a call.
                return read_only(packed()[index])
            with aq.use_backend("torch"):
                part = packed.tensor[index]
                return read_only(part if isinstance(part, Tensor) else part.dequantize())

        new = cls.of(packed.shape, packed.like, packed)
        new._expert = expert
        return new

    def answer(self, func: Callable[..., Any], args: Sequence[Any]) -> Tensor | None:
        if func is not Tensor.__getitem__ or args[0] is not self:
            return None
        index = args[1]
        is_scalar = isinstance(index, Tensor) and index.ndim == 0 and index.dtype is torch.int64
        return self._expert(operator.index(index)) if is_scalar or type(index) is int else None
