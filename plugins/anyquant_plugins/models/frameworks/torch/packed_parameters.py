"""Replaces a model's parameters with the packed tensors of a checkpoint."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.ops.transposition import transpose
from anyquant_plugins.models.frameworks.torch import layers
from anyquant_plugins.models.frameworks.torch.kinds import kind_of
from anyquant_plugins.models.frameworks.torch.parameters import (
    Assembled,
    PackedParameter,
    PackedStack,
    holder_of,
)
from anyquant_plugins.models.frameworks.torch.quantizers import PackedWeight

Stored = Tensor | aq.QuantizedTensor | Assembled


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
            holders[id(part)] = holder_of(part, like)
        return holders[id(part)]

    if isinstance(value, Tensor):
        setattr(module, name, value)
    elif isinstance(value, aq.QuantizedTensor) and name == "weight" and (kind := kind_of(module)):
        packed = PackedWeight.holding(transpose(value), like) if kind == "conv1d" else held(value)
        layers.attach(module, "weight", packed)
        del module._parameters["weight"]
    else:
        shape = getattr(module, name).shape
        is_stack = isinstance(value, aq.QuantizedTensor) and value.shape == shape and len(shape) > 2
        holder = PackedStack if is_stack else PackedParameter
        shaped = partial(_reshaped, shape)
        whole = value if isinstance(value, Assembled) else Assembled([value], shaped)
        holder(list(map(held, whole.parts)), whole).attach(module, name, like)


def _reshaped(shape: torch.Size, values: Sequence[Tensor]) -> Tensor:
    return values[0].reshape(shape)
