"""Packed parameters that are not a layer's own matrix, such as a stack of experts' weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import anyquant as aq
from anyquant_backends.torch.read_only import read_only
from anyquant_backends.torch.recording import is_recording
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight
from anyquant_plugins.models.frameworks.torch.undecoded import UndecodedStack

_by_key: WeakValueDictionary[int, "PackedParameter"] = WeakValueDictionary()


@dataclass(frozen=True)
class Assembled:
    """A parameter that is computed from stored tensors each time that it is used.

    Attributes:
        parts: the stored tensors, which may be quantized.
        assemble: a function from their decoded values to the parameter.
        experts: if the parameter is a stack of matrices, the positions of the parts whose rows make
            up each matrix. One expert can then be used without decoding any.
    """

    parts: Sequence[Tensor | aq.QuantizedTensor]
    assemble: Callable[[Sequence[Tensor]], Tensor]
    experts: Sequence[Sequence[int]] = ()


class PackedParameter(nn.Module):
    """The parametrization that decodes and assembles the parts."""

    def __init__(self, parts: Sequence[nn.Module], assembled: Assembled) -> None:
        super().__init__()
        self.parts, self._assemble = nn.ModuleList(parts), assembled.assemble
        packed = [part for part in parts if isinstance(part, PackedWeight) and len(part.shape) == 2]
        experts = assembled.experts if len(packed) == len(parts) else ()
        self._experts = [[packed[position] for position in each] for each in experts]
        self._key, _by_key[id(self)] = id(self), self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._key, _by_key[id(self)] = id(self), self

    def forward(self, empty: Tensor) -> Tensor:
        if self._experts and not is_recording():
            return UndecodedStack.of_matrices(self._experts, self._decode)
        return read_only(self._decode())

    def _decode(self) -> Tensor:
        values: Tensor = _assemble(self._key, [part() for part in self.parts])
        return values

    def right_inverse(self, value: Tensor) -> NoReturn:
        raise NotImplementedError("a quantized parameter cannot be set; use the float model")

    def attach(self, module: nn.Module, name: str, like: Tensor) -> None:
        delattr(module, name)
        module.register_buffer(name, like.new_empty(0))
        parametrize.register_parametrization(module, name, self, unsafe=True)


class PackedStack(PackedParameter):
    """A stack of experts that is stored as one tensor, in the parameter's own shape."""

    def forward(self, empty: Tensor) -> Tensor:
        (packed,) = self.parts
        assert isinstance(packed, PackedWeight)
        return packed() if is_recording() else UndecodedStack.of_tensor(packed)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _assemble(key: int, values: list[Tensor]) -> Tensor:
    """Dynamo cannot read a model library's converters, but the tracer after it can run them."""
    return _by_key[key]._assemble(values)


class _FloatPart(nn.Module):
    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values)

    def forward(self) -> Tensor:
        return self.values


def holder_of(part: Tensor | aq.QuantizedTensor, like: Tensor) -> nn.Module:
    """Return a module that holds the part, and returns its values in the dtype of ``like``."""
    if isinstance(part, torch.Tensor):
        return _FloatPart(part.to(like))
    return PackedWeight.holding(part, like)


def check_only_layers(model: nn.Module) -> None:
    """Raise if the model has packed parameters, which a saved state or an export cannot hold."""
    for name, module in model.named_modules():
        if isinstance(module, PackedParameter):
            parameter = name.replace("parametrizations.", "").rpartition(".")[0]
            raise aq.CheckpointError(
                f"{parameter} is assembled from a checkpoint's tensors, so this model cannot be "
                "saved again; keep the folder that it was loaded from"
            )
