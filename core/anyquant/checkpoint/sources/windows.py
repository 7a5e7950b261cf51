"""Cutting a corpus into the windows of tokens that a model is run on."""

from contextlib import closing
from dataclasses import replace

from anyquant.checkpoint.corpus import Corpus
from anyquant.checkpoint.sources.language_model import LanguageModel, Tokens
from anyquant.common.options import check_count
from anyquant.errors import CalibrationError, OptionError, naming

_CHARACTERS_PER_TOKEN = 5  # a first estimate
_SPARE_TOKENS = 64  # more than a tokenizer appends to a text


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
    tokens = _first_tokens(corpus, model, samples * length)
    if len(tokens) == samples * length:
        return [tokens[start : start + length] for start in range(0, len(tokens), length)]
    fewer = (
        f"pass --samples {len(tokens) // length}" if len(tokens) >= length else "lower --seq-len"
    )
    raise CalibrationError(
        f"{corpus.name} has {len(tokens):,} tokens, and {samples} samples of {length} need "
        f"{samples * length:,}; give more text, or {fewer}"
    )


def _first_tokens(corpus: Corpus, model: LanguageModel, count: int) -> Tokens:
    """The first ``count`` tokens of the whole corpus, or all of them if it has fewer.

    Cutting a long document changes the tokens near the cut. So the cut moves twice as far each
    time, until it lies beyond the tokens that are wanted and moving it no longer changes them.
    """
    longest, earlier = max(corpus.longest, _CHARACTERS_PER_TOKEN * count), None
    while True:
        tokens, is_cut = _tokens_until_cut(replace(corpus, longest=longest), model, count)
        if not is_cut or tokens[:count] == earlier:
            return tokens[:count]
        earlier = tokens[:count] if len(tokens) >= count + _SPARE_TOKENS else None
        longest *= 2


def _tokens_until_cut(corpus: Corpus, model: LanguageModel, count: int) -> tuple[Tokens, bool]:
    """Tokenize documents until there are ``count`` tokens or one is cut, and say if one was."""
    tokens: Tokens = []
    with closing(corpus.documents) as documents:
        for document in documents:
            with naming(corpus.name):
                tokens += model.tokenize(document, closed=corpus.has_records)
            if corpus.is_cut(document) or len(tokens) >= count:
                return tokens, corpus.is_cut(document)
    return tokens, False
