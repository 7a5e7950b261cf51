"""What the table of architectures says about one model type."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anyquant_plugins.models.policy.layers import module_name

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def pattern_of(tensor: str) -> str:
    """Return a tensor's module name with ``*`` for each index, so that repeated blocks agree."""
    return _INDEX.sub("*", module_name(tensor))


def with_indices(pattern: str, name: str) -> str:
    indices = _INDEX.findall(name)
    if pattern.count("*") != len(indices):
        return pattern
    return pattern.replace("*", "{}").format(*indices)


def class_name(config: Mapping[str, Any]) -> str | None:
    """Return the name of the class that saved the model."""
    match config.get("architectures"):
        case [str(name), *_] if name.isidentifier():
            return name
    return None


def text_sections(config: Mapping[str, Any]) -> list[Any]:
    """Return the config, and the part of a multimodal config that describes the language model."""
    return [part for part in (config, config.get("text_config")) if isinstance(part, Mapping)]


@dataclass
class Description:
    """One model type, as the table stores it. Names are patterns without the base model's prefix.

    Attributes:
        roles: The name of each stored matrix's ``Role``.
        modules: The modules that a stored name is loaded into, where their names differ from it.
        merged: The weights of single experts, which transformers stacks while it loads them.
        rearranged: The weights that it splits, joins or renames only if they are floats.
        read: The weights that it reads or ties while loading, so that they must be decoded by then.
        tied: The linear modules that may share another module's weight, and so be in no file.
        rebuilt: The endings of the names of buffers that old files hold, and it does not load.
        classes: Whether each model class has a head that can be tied to the embedding.
        ties_by_default: The value of ``tie_word_embeddings`` when the config has none.
        bypasses_forward: Whether methods such as ``generate`` run layers before ``forward``.
        misreads_compressed: Whether its converters fail on any model in compressed-tensors.
        has_weight_buffers: Whether a stored buffer's name ends in "weight".
        replaces_experts: Whether it expects other tensors once a model is in compressed-tensors.
    """

    roles: dict[str, str] = field(default_factory=dict)
    modules: dict[str, list[str]] = field(default_factory=dict)
    merged: list[str] = field(default_factory=list)
    rearranged: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    tied: list[str] = field(default_factory=list)
    rebuilt: list[str] = field(default_factory=list)
    classes: dict[str, bool] = field(default_factory=dict)
    ties_by_default: bool = False
    bypasses_forward: bool = False
    misreads_compressed: bool = False
    has_weight_buffers: bool = False
    replaces_experts: bool = False
