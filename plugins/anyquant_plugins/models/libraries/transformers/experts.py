"""Gives each expert the linear layers that its checkpoint has, where transformers stacks them.

The model's own forward still routes the tokens. Where it multiplies by one expert of a stack, it
gets an object that calls that expert's layers instead, so that calibration sees their inputs.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.frameworks.torch.parameters import UnstackedExpert
from anyquant_plugins.models.libraries.transformers.placement import Placement
from anyquant_plugins.models.policy.layers import module_name


class _Expert:
    def __init__(self, layers: list[nn.Linear]) -> None:
        self.layers = layers

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is not functional.linear or keywords or len(arguments) != 2:
            return NotImplemented
        x, expert = arguments
        return torch.cat([layer(x) for layer in expert.layers], dim=-1)


def unstack(
    model: hf.PreTrainedModel, placement: Placement, checkpoint: Checkpoint
) -> dict[str, str]:
    """Replace a stacked parameter with layers. Return the stored tensor of each new parameter."""
    path, _, attribute = placement.target.rpartition(".")
    owner, sources, tensors, experts = model.get_submodule(path), list(placement.sources), {}, []
    for positions in placement.experts():
        layers = []
        for tensor in (sources[position] for position in positions):
            index, leaf = module_name(tensor).split(".")[-2:]
            if not hasattr(owner, index):
                owner.add_module(index, UnstackedExpert())
            outputs, inputs = checkpoint.tensors[tensor].shape
            layers.append(
                nn.Linear(inputs, outputs, bias=False, device="meta").requires_grad_(False)
            )
            owner.get_submodule(index).add_module(leaf, layers[-1])
            tensors[f"{path}.{index}.{leaf}.weight"] = tensor
        experts.append(_Expert(layers))
    delattr(owner, attribute)
    vars(owner)[attribute] = experts
    model.set_experts_implementation("eager")
    return tensors
