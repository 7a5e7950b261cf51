"""Fake-quantizes layer inputs and the KV cache, as a runtime does for a quantized checkpoint."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import transformers as hf
from torch import Tensor, nn

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.frameworks.adapter import Activation
from anyquant_plugins.models.libraries.transformers.weights import read_tensor

Rounder = Callable[[Tensor], Tensor]


def round_inputs(model: nn.Module, checkpoint: Checkpoint, modules: Mapping[str, str]) -> None:
    """Add hooks that fake-quantize the layer inputs that the checkpoint marks as quantized.

    ``modules`` maps the checkpoint's module names to the model's.
    """
    for name, scheme in checkpoint.activations.items():
        if name in modules:
            rounder = _rounder(checkpoint, f"{name}.input", scheme)
            model.get_submodule(modules[name]).register_forward_pre_hook(
                lambda _, inputs, rounder=rounder: (rounder(inputs[0]), *inputs[1:])
            )


def cache_maker(
    model: hf.PreTrainedModel, checkpoint: Checkpoint, modules: Mapping[str, str]
) -> Callable[[], hf.Cache] | None:
    """Return a factory of KV caches that fake-quantize, or None if the checkpoint needs none."""
    rounders = {}
    for name, scheme in checkpoint.kv_cache.items():
        index = name in modules and getattr(model.get_submodule(modules[name]), "layer_idx", None)
        if type(index) is not int:
            raise aq.CheckpointError(f"{name} has KV-cache scales, but is not an attention module")
        rounders[index] = [_rounder(checkpoint, f"{name}.{part}", scheme) for part in "kv"]

    return partial(cache_through, model, rounders) if rounders else None


def cache_through(model: hf.PreTrainedModel, steps: Mapping[int, Sequence[Rounder]]) -> hf.Cache:
    """Return an empty KV cache that transforms keys and values before it stores them.

    ``steps`` maps a layer's index to two functions: one for its keys and one for its values.
    """
    cache = hf.DynamicCache(config=model.config)
    store = cache.update

    def update(
        keys: Tensor, values: Tensor, index: int, *more: Any, **named: Any
    ) -> tuple[Tensor, Tensor]:
        if index in steps:
            keys, values = steps[index][0](keys), steps[index][1](values)
        return store(keys, values, index, *more, **named)

    vars(cache)["update"] = update
    return cache


def _rounder(checkpoint: Checkpoint, stem: str, scheme: aq.Scheme | None) -> Rounder:
    arguments = activation_of(checkpoint, stem, scheme).arguments
    return partial(aq.fake_quantize, **arguments, backend="torch")


def activation_of(checkpoint: Checkpoint, stem: str, scheme: aq.Scheme | None) -> Activation:
    """Return how a site is rounded. ``stem`` starts the names of its static scales."""
    if scheme is None:
        raise aq.CheckpointError(
            f"{checkpoint.source.name} quantizes {stem} in a way that anyquant cannot reproduce"
        )
    if scheme.tensor_scale is not None:
        name = f"{stem}_global_scale"
        if not 2.0**-126 <= (reciprocal := _number(checkpoint, name)) < math.inf:
            raise aq.FileFormatError(
                f"{checkpoint.source.name}: {name} is {reciprocal}, not a positive number"
            )
        return Activation(scheme, aq.Params(1 / reciprocal))
    if not scheme.per_tensor:
        return Activation(scheme)
    parts = [_number(checkpoint, f"{stem}_{part}") for part in scheme.parts]
    return Activation(scheme, aq.Params(*parts))


def _number(checkpoint: Checkpoint, name: str) -> float:
    if name not in checkpoint.tensors or checkpoint.tensors[name].size != 1:
        raise aq.FileFormatError(
            f"{checkpoint.source.name} lacks {name}, which must be a single number"
        )
    return read_tensor(checkpoint, name, "cpu").item()
