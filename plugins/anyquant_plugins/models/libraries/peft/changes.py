"""Sorts an adapter's tensors into the changes that they make to each parameter of the model."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from anyquant import CheckpointError
from anyquant.common.arrays import Shape
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.peft.arithmetic import SavedTensor, Update
from anyquant_plugins.models.libraries.peft.config import LoraConfig

_PREFIX = "base_model.model."
_LORA = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(\.weight)?"
)
# peft wraps each module that it changes, and some saved names still show the wrapper.
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(\.default)?(?=\.)")


@dataclass
class Change:
    """What an adapter does to one parameter.

    Attributes:
        saved: the parameter's new value, which any parameter that is tied to it shares.
        own_copy: the value of a separate copy that was trained, which breaks a tie.
        a: LoRA's first factor.
        b: LoRA's second factor, or its bias if the parameter is a bias.
        magnitudes: DoRA's magnitudes.
        is_embedding: whether the factors belong to an embedding.
    """

    saved: SavedTensor | None = None
    own_copy: SavedTensor | None = None
    a: SavedTensor | None = None
    b: SavedTensor | None = None
    magnitudes: SavedTensor | None = None
    is_embedding: bool = False


def changes_of(adapter: Checkpoint, config: LoraConfig) -> dict[str, Change]:
    """Return the adapter's changes, by the name of the parameter in the loaded model."""
    changes: dict[str, Change] = defaultdict(Change)
    for key, info in adapter.tensors.items():
        name, tensor = key.removeprefix(_PREFIX), SavedTensor(adapter, key)
        if lora := _LORA.fullmatch(name):
            if not info.size or not info.shape or "float" not in info.dtype or info.scheme:
                raise CheckpointError(f"its {key} is empty, or does not hold plain floats")
            part = lora["part"]
            change = changes[f"{lora['module']}.{'bias' if part == 'B.bias' else 'weight'}"]
            change.is_embedding |= part.startswith("embedding")
            field = "magnitudes" if part.startswith("m") else "a" if "A" in part else "b"
            setattr(change, field, tensor)
            continue
        parameter, wrapper = _WRAPPER.sub("", name), _WRAPPER.search(name)
        is_copy = wrapper[1] == "modules_to_save" if wrapper else config.is_saved_whole(name)
        setattr(changes[parameter], "own_copy" if is_copy else "saved", tensor)
    if not changes:
        raise CheckpointError("it holds no tensors")
    return dict(changes)


def update_of(
    parameter: str, change: Change, config: LoraConfig, shape: Shape, inputs_first: bool | None
) -> Update | None:
    """Return the update of a parameter of this shape, if it has one. Raise if it does not fit.

    ``inputs_first`` says whether the layer stores (inputs, outputs), or is None if that is unknown.
    """
    a, b, magnitudes = change.a, change.b, change.magnitudes
    if not (a or b or magnitudes):
        return None
    module, _, own = parameter.rpartition(".")
    rank, scale = config.rank_of(module), config.scale_of(module)
    if b and own == "bias" and b.info.shape == shape:
        return Update(None, b, scale)
    if a is None or b is None:
        raise CheckpointError(f"it lacks one of the two LoRA factors of {module}")
    if config.is_dora != (magnitudes is not None):
        raise CheckpointError(f"use_dora does not agree with the tensors that it has for {module}")
    if a.info.shape[0] != rank:
        raise CheckpointError(f"{module} has rank {a.info.shape[0]}, and its config says {rank}")
    outputs, inputs = b.info.shape[0], a.info.shape[1:]
    if inputs_first is None:
        is_square = shape == shape[::-1]
        inputs_first = config.inputs_first if is_square else shape == (*inputs, outputs)
    is_transposed = len(shape) == 2 and (change.is_embedding or inputs_first)
    fits = shape == ((*inputs, outputs) if is_transposed else (outputs, *inputs))
    if not fits or math.prod(b.info.shape[1:]) != rank or len(shape) < 2:
        raise CheckpointError(
            f"the factors of {module} have shapes {a.info.shape} and {b.info.shape}, which do not "
            f"fit the base's weight of shape {shape}"
        )
    if magnitudes and magnitudes.info.size != outputs:
        raise CheckpointError(f"{module} has {outputs} outputs, and another number of magnitudes")
    return Update(a, b, scale, is_transposed, magnitudes)
