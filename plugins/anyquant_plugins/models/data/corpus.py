"""The text, images or audio that a model is run on, and their division into samples."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from anyquant.common.options import check_count
from anyquant.common.text_files import user_path
from anyquant.errors import CalibrationError, FileFormatError, OptionError
from anyquant.registry.entries import registry
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, Tokens

Item = TypeVar("Item")

_MOST_TOKENS = 10**8  # The activations of more tokens would take hundreds of gigabytes.


class Corpus(ABC):
    """The text of a file for calibration or evaluation, as a corpus reader returns it.

    Attributes:
        name: the file as the user named it, for messages.
    """

    name: str

    @abstractmethod
    def first_tokens(self, model: LanguageModel, count: int) -> Tokens:
        """Return the first ``count`` tokens of the concatenated documents, or all if fewer."""

    def samples(self, model: LanguageModel, count: int, length: int) -> list[Any]:
        """Return ``count`` samples for the model. For text, they are windows of tokens."""
        return windows_of(self, model, count, length)

    def further_samples(self, model: LanguageModel, count: int, length: int) -> list[Any]:
        """Return some samples that are not among the ``count`` of ``samples``, if there are any.

        Neighbouring windows are alike, so these are spread over the text that follows.
        """
        tokens = self.first_tokens(model, 3 * count * length)
        starts = range(count * length, len(tokens) - length + 1, length)
        return [tokens[start : start + length] for start in evenly(starts, further_count(count))]

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a value that changes with the text, so that a resumed run can detect a change."""


def further_count(count: int) -> int:
    """Return how many texts are kept aside for the loss, if calibration takes ``count``."""
    return max(count // 4, 2)


def evenly(items: Sequence[Item], count: int) -> list[Item]:
    """Return ``count`` evenly spaced items, or all of them if there are fewer."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def read_corpus(file: str | os.PathLike[str]) -> Corpus:
    if not isinstance(file, str | os.PathLike):
        raise OptionError(f"expected the path of a text file, not a {type(file).__name__}")
    corpus: Corpus | None = registry().ask("corpus_readers", os.fspath(file), user_path(file))
    if corpus is None:
        raise FileFormatError(f"no installed plugin reads text from {os.fspath(file)}")
    return corpus


def check_sizes(samples: int, length: int) -> None:
    check_count("samples", samples)
    check_count("seq_len", length)
    if length < 2:
        raise OptionError("seq_len must be at least 2: one token, and one to predict")
    if int(samples) * int(length) > _MOST_TOKENS:
        raise OptionError(
            f"{samples:,} samples of {length:,} tokens are more than {_MOST_TOKENS:,} tokens; "
            "lower --samples or --seq-len"
        )


def samples_of(corpus: Corpus | None, model: LanguageModel, count: int, length: int) -> list[Any]:
    if corpus is None:
        return windows_of(None, model, count, length)
    return corpus.samples(model, count, length)


def windows_of(
    corpus: Corpus | None, model: LanguageModel, samples: int, length: int
) -> list[Tokens]:
    """Return the corpus's first ``samples`` windows of tokens. With no corpus, generate them."""
    if model.context is not None and length > model.context:
        raise OptionError(
            f"the model takes at most {model.context} tokens, not {length}; lower --seq-len"
        )
    if corpus is None:
        return model.generate(samples, length)
    tokens = corpus.first_tokens(model, samples * length)
    if len(tokens) == samples * length:
        return [tokens[start : start + length] for start in range(0, len(tokens), length)]
    fewer = (
        f"pass --samples {len(tokens) // length}" if len(tokens) >= length else "lower --seq-len"
    )
    raise CalibrationError(
        f"{corpus.name} has {len(tokens):,} tokens, and {samples} samples of {length} need "
        f"{samples * length:,}; give more text, or {fewer}"
    )
