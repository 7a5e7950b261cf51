"""Matches an empty model's parameters to a checkpoint's tensors."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import transformers as hf
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.transformers.experts import unstack
from anyquant_plugins.models.libraries.transformers.placement import Placement, Placer
from anyquant_plugins.models.libraries.transformers.skeleton import REMEDY, is_often_absent
from anyquant_plugins.models.libraries.transformers.weights import Derived, read_tensor


def locate(model: hf.PreTrainedModel, checkpoint: Checkpoint) -> tuple[dict[str, str], Derived]:
    """Return the tensor of each parameter and stored buffer, and how to compute the others.

    Raise if a parameter has no tensor, or if a tensor has the wrong shape.
    """
    found, derived = _renamed(model, checkpoint), dict[str, Callable[[], Tensor]]()
    for each in Placer(model).placements(checkpoint.tensors.keys() - found.values()):
        is_matrices = all(len(checkpoint.tensors[name].shape) == 2 for name in each.sources)
        if each.converter is None:
            found.setdefault(each.target, next(iter(each.sources)))
        elif is_matrices and each.experts():
            found |= unstack(model, each, checkpoint)
        else:
            derived |= {
                name: partial(_converted, model, checkpoint, each, name) for name in each.targets
            }
    state, tied = model.state_dict(keep_vars=True), defaultdict(list)
    for name in found:
        tied[id(state[name])].append(found[name])
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if tied[id(parameter)]:
            found.setdefault(name, tied[id(parameter)][0])
        elif is_often_absent(name):
            derived.setdefault(name, partial(torch.zeros, parameter.shape))
        elif name not in derived:
            raise aq.CheckpointError(
                f"cannot run {checkpoint.source.name}: {type(model).__name__} needs {name}, but "
                f"no tensor holds it; {REMEDY}"
            )
    for name, tensor in found.items():
        if (shape := checkpoint.tensors[tensor].original_shape) != tuple(state[name].shape):
            raise aq.CheckpointError(
                f"{checkpoint.source.name}: {tensor} has shape {shape}, but the config implies "
                f"{tuple(state[name].shape)}"
            )
    return found, derived


def _renamed(model: hf.PreTrainedModel, checkpoint: Checkpoint) -> dict[str, str]:
    """Return the tensors that become a parameter or a buffer as they are."""
    state, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    mapping = get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if not isinstance(each, WeightRenaming)]
    found = {}
    for tensor in checkpoint.tensors:
        key = tensor
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        if any(each.rename_source_key(key)[1] is not None for each in converters):
            continue
        for name in (key, prefix + key, key.removeprefix(prefix), tensor):
            if name in state:
                found[name] = tensor
                break
    return found


def _converted(
    model: hf.PreTrainedModel, checkpoint: Checkpoint, placement: Placement, name: str
) -> Tensor:
    values = [read_tensor(checkpoint, each, "cpu") for each in placement.sources]
    return placement.convert(model, values)[name]
