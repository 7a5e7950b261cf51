"""A checkpoint as a model that can be run, which a loader plugin supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.common.arrays import Array
from anyquant.errors import CheckpointError
from anyquant.models.calibration.runner import Runner
from anyquant.models.layers import Site
from anyquant.registry.entries import registry

Tokens = list[int]


class Layer(NamedTuple):
    """The module that a stored matrix belongs to."""

    module: str
    transposed: bool  # stored as (inputs, outputs)


class LanguageModel(ABC):
    """A causal language model that reads its weights from a checkpoint as it needs them."""

    context: int | None  # the most tokens that it takes at once
    layers: Mapping[str, Layer]  # by tensor
    tensors: Mapping[str, str]  # the tensor that holds each parameter

    @abstractmethod
    def tokenize(self, document: str | list[dict[str, Any]], closed: bool) -> Tokens:
        """The tokens of one document of a corpus. If ``closed``, they end with an end-of-text."""

    @abstractmethod
    def generate(self, samples: int, length: int) -> list[Tokens]:
        """The model's own text, the same each time."""

    @abstractmethod
    def log_probabilities(self, window: Tokens) -> Array:
        """Next-token log-probabilities at each position: float32, as (tokens, vocabulary)."""

    def log_probability_runs(self, window: Tokens, rows: int) -> Iterator[Array]:
        """``log_probabilities``, ``rows`` rows at a time. Override it to hold only those rows."""
        whole = self.log_probabilities(window)
        for start in range(0, len(window), rows):
            yield whole[start : start + rows]

    def attention(self) -> list[str]:
        """The modules that write keys and values to a cache, by the checkpoint's names."""
        return []

    def watch_cache(
        self, watchers: Mapping[Site, Callable[[Array], Any]], windows: Sequence[Tokens]
    ) -> None:
        """Run the model, and show each watcher the ``"k"`` or ``"v"`` that its module caches."""
        raise NotImplementedError

    @abstractmethod
    def runner(self, windows: Sequence[Tokens]) -> Runner:
        """What calibration drives the model through."""


def load_model(checkpoint: Checkpoint, device: Any) -> LanguageModel:
    model: LanguageModel | None = registry().ask("loaders", checkpoint, device)
    if model is not None:
        return model
    missing = checkpoint.config is None
    why = "it has no config.json; give the model's folder" if missing else "no loader knows it"
    raise CheckpointError(f"cannot run {checkpoint.source.name}: {why}")
