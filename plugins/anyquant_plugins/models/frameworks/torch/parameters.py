"""Replaces a model's parameters, such as stacks of experts, with a checkpoint's packed tensors."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

import anyquant as aq
from anyquant.ops.transposition import transpose
from anyquant_backends.torch.recording import is_recording
from anyquant_plugins.models.frameworks.torch import layers
from anyquant_plugins.models.frameworks.torch.kinds import kind_of
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight
from anyquant_plugins.models.frameworks.torch.read_only import read_only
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


Stored = Tensor | aq.QuantizedTensor | Assembled


class PackedParameter(nn.Module):
    """The parametrization that decodes and assembles the parts."""

    def __init__(self, parts: Sequence[nn.Module], assembled: Assembled) -> None:
        super().__init__()
        self.parts, self._assemble = nn.ModuleList(parts), assembled.assemble
        packed = [part for part in parts if isinstance(part, PackedWeight) and len(part.shape) == 2]
        experts = assembled.experts if len(packed) == len(parts) else ()
        self._experts = [[packed[position] for position in expert] for expert in experts]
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


class UnstackedExpert(nn.Module):
    """Holds the layers of one expert, which the model's own class keeps in a stack instead."""


class _FloatPart(nn.Module):
    values: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("values", values)

    def forward(self) -> Tensor:
        return self.values


def replace_parameters(model: nn.Module, values: Mapping[str, Stored]) -> None:
    """Give each named parameter its value, and those tied to it too unless they have their own."""
    state, tied = model.state_dict(keep_vars=True), defaultdict(list)
    for name, parameter in state.items():
        if name not in values:
            tied[id(parameter)].append(name)
    holders: dict[int, nn.Module] = {}  # A stored tensor is held once, however many use it.
    done = set()  # A module may be reached by several names.
    for name, value in values.items():
        old = state[name]
        like = torch.empty(0, dtype=old.dtype, device="cpu" if old.is_meta else old.device)
        if isinstance(value, Tensor):
            value = nn.Parameter(value.to(like), old.requires_grad)
        for user in (name, *tied.pop(id(old), ())):
            path, _, own = user.rpartition(".")
            if (module := model.get_submodule(path), own) not in done:
                done.add((module, own))
                _replace(module, own, value, like, holders)


def _replace(
    module: nn.Module, name: str, value: Stored, like: Tensor, holders: dict[int, nn.Module]
) -> None:
    def held(part: Tensor | aq.QuantizedTensor) -> nn.Module:
        if id(part) not in holders:
            holders[id(part)] = (
                _FloatPart(part.to(like))
                if isinstance(part, Tensor)
                else PackedWeight.holding(part, like)
            )
        return holders[id(part)]

    if isinstance(value, Tensor):
        setattr(module, name, value)
    elif isinstance(value, aq.QuantizedTensor) and name == "weight" and (kind := kind_of(module)):
        packed = PackedWeight.holding(transpose(value), like) if kind == "conv1d" else held(value)
        layers.attach(module, "weight", packed)
    else:
        shape = getattr(module, name).shape
        is_stack = isinstance(value, aq.QuantizedTensor) and value.shape == shape and len(shape) > 2
        holder = PackedStack if is_stack else PackedParameter
        if not isinstance(value, Assembled):
            value = Assembled([value], lambda parts: parts[0].reshape(shape))
        packed = holder(list(map(held, value.parts)), value)
        delattr(module, name)
        module.register_buffer(name, like.new_empty(0))
        parametrize.register_parametrization(module, name, packed, unsafe=True)


def check_only_layers(model: nn.Module) -> None:
    """Raise if the model has packed parameters, which a saved state or an export cannot hold."""
    for name, module in model.named_modules():
        if isinstance(module, PackedParameter | UnstackedExpert):
            parameter = name.replace("parametrizations.", "").rpartition(".")[0]
            raise aq.CheckpointError(
                f"{parameter} is assembled from a checkpoint's tensors, so this model cannot be "
                "saved again; keep the folder that it was loaded from"
            )
