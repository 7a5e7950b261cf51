"""The tensor that a quantized layer gives as its ``weight``, which refuses to be written to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import anyquant as aq
from anyquant_backends.torch.internals import is_alias_of, pytree
from anyquant_backends.torch.recording import is_recording

CANNOT_BE_SET = (
    "a quantized layer's weight cannot be set or changed in place, because it is computed at each "
    "read; change the float model, and quantize that. To merge a LoRA adapter, load it onto the "
    "float model, call merge_and_unload() there, and then aq.quantize_model"
)
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_VALUES = {"requires_grad_", "detach_", "share_memory_"}


class ComputedWeight(Tensor):
    """A weight that is computed at each read. It is saved, copied and shown as a plain tensor."""

    def dequantize(self) -> Tensor:
        """Return the values as a plain tensor. The backend unwraps a subclass by this method."""
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dequantize().detach().clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dequantize())


class ReadOnlyWeight(ComputedWeight):
    """Its views are read-only too. Every other result is an ordinary tensor."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else next(iter(kwargs.values()), None)
        if _holds_one(first if _writes(func, kwargs) else kwargs.get("out")):
            raise aq.OptionError(CANNOT_BE_SET)
        if not all(issubclass(cls, kind) for kind in types):  # Another subclass takes the call.
            args, kwargs = pytree.tree_map_only(cls, cls.dequantize, (args, kwargs))
            return func(*args, **kwargs or {})
        with torch.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(first, cls):
                return result
            if func is Tensor.numpy or func is Tensor.__array__:
                result.flags.writeable = False
            if type(result) in (tuple, list):
                return type(result)(_guard_view(part, first) for part in result)
            return _guard_view(result, first)


def read_only(weight: Tensor) -> Tensor:
    return weight if is_recording() else weight.as_subclass(ReadOnlyWeight)


def _writes(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name == "__set__":
        return getattr(func, "__self__", None) is Tensor.data
    in_place = name.endswith("_") and not name.endswith("__") and name not in _VALUES
    return in_place or name in _WRITERS or bool(kwargs.get("inplace"))


def _holds_one(value: Any) -> bool:
    values = value if isinstance(value, tuple | list) else (value,)
    return any(isinstance(part, ReadOnlyWeight) for part in values)


def _guard_view(result: Any, weight: Tensor) -> Any:
    is_view = type(result) is Tensor and is_alias_of(result, weight)
    return result.as_subclass(ReadOnlyWeight) if is_view else result
