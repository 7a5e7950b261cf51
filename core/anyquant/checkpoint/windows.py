"""Cutting a corpus into the windows of tokens that a model is run on."""

from anyquant.checkpoint.corpus import Corpus
from anyquant.checkpoint.language_model import LanguageModel, Tokens
from anyquant.errors import CalibrationError, OptionError, naming
from anyquant.options import check_count


def check_sizes(samples: int, length: int) -> None:
    check_count("samples", samples)
    check_count("seq_len", length)
    if length < 2:
        raise OptionError("seq_len must be at least 2: one token, and one to predict")


def windows_of(
    corpus: Corpus | None, model: LanguageModel, samples: int, length: int
) -> list[Tokens]:
    """The first windows of the documents, laid end to end; with no corpus, the model's own."""
    if model.context is not None and length > model.context:
        raise OptionError(
            f"the model takes at most {model.context} tokens, not {length}; lower --seq-len"
        )
    if corpus is None:
        return model.generate(samples, length)
    tokens: Tokens = []
    for document in corpus.documents:
        with naming(corpus.name):
            tokens += model.tokenize(document, closed=corpus.has_records)
        if len(tokens) >= samples * length:
            return [tokens[start : start + length] for start in range(0, samples * length, length)]
    fewer = (
        f"pass --samples {len(tokens) // length}" if len(tokens) >= length else "lower --seq-len"
    )
    raise CalibrationError(
        f"{corpus.name} has {len(tokens):,} tokens, and {samples} samples of {length} need "
        f"{samples * length:,}; give more text, or {fewer}"
    )
