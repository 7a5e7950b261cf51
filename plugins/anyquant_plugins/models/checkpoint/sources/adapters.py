"""The interface through which a plugin merges a fine-tuning adapter into a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.conventions import Conventions


@dataclass(frozen=True)
class Merge:
    """A model with an adapter merged into it.

    Attributes:
        checkpoint: the base's checkpoint with the merged tensors and any notices in it.
        config: the merged model's config, or None if the base has none.
        files: the path of each side file of the merged model, by its name in an output.
    """

    checkpoint: Checkpoint
    config: dict[str, Any] | None
    files: dict[str, Path]


class AdapterFormat(Conventions, ABC):
    """The conventions of a fine-tuning library: how it stores an adapter, and how to merge one.

    Attributes:
        config_file: the name of an adapter's config.
        weight_files: the names that its weight file may have, the preferred one first.
    """

    config_file: str
    weight_files: tuple[str, ...]

    def is_adapter_file(self, name: str) -> bool:
        return name in (self.config_file, *self.weight_files)

    @abstractmethod
    def base_of(self, config: Path) -> tuple[str | None, str | None]:
        """Return the name and revision of the base model. Raise if the adapter cannot be merged."""

    @abstractmethod
    def merge(self, base: Checkpoint, adapter: Checkpoint, config: Path) -> Merge:
        """Return the merged model, whose tensors are computed only when they are read."""
