"""The interface of a checkpoint that can be run as a model. Loaders implement it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from anyquant.common.arrays import Array
from anyquant.errors import CheckpointError
from anyquant.registry.entries import registry
from anyquant_plugins.models.calibration.runner import Runner
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.layers import Site

Tokens = list[int]

_HOW_TO_GIVE = {
    "text": "a file of text",
    "images": "a folder of images",
    "audio": "a folder of audio files",
}


class Layer(NamedTuple):
    """The module that a stored matrix belongs to.

    Attributes:
        module: the module's name in the loaded model.
        transposed: whether the matrix is stored as (inputs, outputs).
    """

    module: str
    transposed: bool


class LanguageModel(ABC):
    """A model that reads its weights from a checkpoint as it needs them.

    A sample is a window of tokens, or a result of ``image_samples`` or ``audio_samples``. A model
    that is not a causal language model sets ``measure``, defines ``outputs``, and raises from
    ``generate``.

    Attributes:
        context: the context length in tokens, or None if there is no known limit.
        layers: the layer that each stored matrix belongs to, by tensor name.
        tensors: the name of the checkpoint's tensor that holds each parameter, by parameter name.
        measure: what the loss compares: ``"next token"``, ``"logits"``, ``"embeddings"``, or
            ``"values"`` for the relative squared error.
        takes: the kinds of data that the model takes, of ``"text"``, ``"images"`` and ``"audio"``.
        takes_prompts: whether each line or record of a text is one prompt, for ``prompt_samples``.
    """

    measure = "next token"
    takes: Sequence[str] = ("text",)
    takes_prompts = False
    context: int | None
    layers: Mapping[str, Layer]
    tensors: Mapping[str, str]

    @abstractmethod
    def tokenize(self, document: str | list[dict[str, Any]], closed: bool) -> Tokens:
        """Return the tokens of a text or a chat. If ``closed``, a text ends with an EOS token."""

    @abstractmethod
    def generate(self, samples: int, length: int) -> list[Tokens]:
        """Generate ``samples`` windows of ``length`` tokens, the same ones on every call."""

    @abstractmethod
    def log_probabilities(self, window: Tokens) -> Array:
        """Return next-token log-probabilities, as float32 of shape (tokens, vocabulary)."""

    def log_probability_runs(self, window: Tokens, rows: int) -> Iterator[Array]:
        """Yield ``log_probabilities`` in chunks of ``rows`` rows. Override it to save memory."""
        whole = self.log_probabilities(window)
        for start in range(0, len(window), rows):
            yield whole[start : start + rows]

    def outputs(self, sample: Any) -> Array:
        """Return a sample's logits or embeddings, as a float32 matrix with one of them per row."""
        raise NotImplementedError

    def named_outputs(self, sample: Any) -> Mapping[str, Array]:
        """Return what the loss compares, by name. Override it if a model has several outputs."""
        return {"logits" if self.measure == "next token" else self.measure: self.outputs(sample)}

    def image_samples(self, images: Sequence[tuple[Path, str | None]]) -> list[Any]:
        """Return a sample for each image file and its caption, if it has one."""
        raise CheckpointError(f"this model takes no images; {data_advice(self.takes)}")

    def audio_samples(self, files: Sequence[Path]) -> list[Any]:
        """Return a sample for each audio file."""
        raise CheckpointError(f"this model takes no audio; {data_advice(self.takes)}")

    def prompt_samples(self, prompts: Sequence[str]) -> list[Any]:
        """Return a sample for each prompt, if the model ``takes_prompts``."""
        raise NotImplementedError

    def keeping_weights(self) -> AbstractContextManager[None]:
        """Return a context for running many samples, in which weights may stay on the device."""
        return nullcontext()

    def attention(self) -> list[str]:
        """Return the checkpoint's names of the modules that write to a KV cache."""
        return []

    def watch_cache(
        self, watchers: Mapping[Site, Callable[[Array], Any]], windows: Sequence[Tokens]
    ) -> None:
        """Run the model, and call each watcher with the keys or values that its module caches."""
        raise NotImplementedError

    @abstractmethod
    def runner(self, windows: Sequence[Tokens]) -> Runner:
        """Return the ``Runner`` with which calibration runs the model on these samples."""


def data_advice(kinds: Sequence[str]) -> str:
    """Tell the user how to give data to a model that takes these kinds."""
    if not kinds:
        return "calibrate it in Python, with aq.quantize_model"
    return f"give it {' or '.join(_HOW_TO_GIVE[kind] for kind in kinds)}"


def load_model(checkpoint: Checkpoint, device: Any) -> LanguageModel:
    model: LanguageModel | None = registry().ask("loaders", checkpoint, device)
    if model is not None:
        return model
    missing = checkpoint.config is None
    why = "it has no config.json; give the model's folder" if missing else "no loader knows it"
    raise CheckpointError(f"cannot run {checkpoint.source.name}: {why}")
