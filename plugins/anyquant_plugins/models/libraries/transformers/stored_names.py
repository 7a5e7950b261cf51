"""Matches an empty model's parameters to a checkpoint's tensors."""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import transformers as hf
from torch import Tensor

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.streamed_weights import Derived, read_tensor
from anyquant_plugins.models.libraries.transformers.empty_model import is_often_absent
from anyquant_plugins.models.libraries.transformers.experts import unstack
from anyquant_plugins.models.libraries.transformers.placement import Placement, Placer

REMEDY = "; it can still be quantized without --calibration"


def locate(model: hf.PreTrainedModel, checkpoint: Checkpoint) -> tuple[dict[str, str], Derived]:
    """Return the tensor of each parameter and stored buffer, and how to compute the others.

    Raise if a parameter has no tensor, or if a tensor has the wrong shape.
    """
    tensors, derived = dict[str, str](), dict[str, Callable[[], Tensor]]()
    empty = None
    for placement in Placer(model).placements(checkpoint.tensors):
        is_matrices = all(len(checkpoint.tensors[name].shape) == 2 for name in placement.sources)
        if placement.converter is None:
            tensors[placement.target] = next(iter(placement.sources))
        elif is_matrices and placement.experts():
            tensors |= unstack(model, placement, checkpoint)
        else:
            # A converter that asked the model itself for a shape would start the same read again.
            empty = empty or copy.deepcopy(model)
            derived |= {
                name: partial(_converted, empty, checkpoint, placement, name)
                for name in placement.targets
            }
    state, tied = model.state_dict(keep_vars=True), defaultdict(list)
    for name in tensors:
        tied[id(state[name])].append(tensors[name])
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if tied[id(parameter)]:
            tensors.setdefault(name, tied[id(parameter)][0])
        elif is_often_absent(name):
            derived.setdefault(name, partial(torch.zeros, parameter.shape))
        elif name not in derived:
            raise aq.CheckpointError(
                f"cannot run {checkpoint.source.name}: {type(model).__name__} needs {name}, but "
                f"no tensor holds it{REMEDY}"
            )
    for name, tensor in tensors.items():
        if (shape := checkpoint.tensors[tensor].original_shape) != tuple(state[name].shape):
            raise aq.CheckpointError(
                f"{checkpoint.source.name}: {tensor} has shape {shape}, but the config implies "
                f"{tuple(state[name].shape)}"
            )
    return tensors, derived


def _converted(
    empty: hf.PreTrainedModel, checkpoint: Checkpoint, placement: Placement, name: str
) -> Tensor:
    values = [read_tensor(checkpoint, tensor, "cpu") for tensor in placement.sources]
    return placement.convert(empty, values, name)
