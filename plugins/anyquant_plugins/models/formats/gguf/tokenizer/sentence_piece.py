"""Reads a SentencePiece BPE tokenizer from ``tokenizer.model`` or ``tokenizer.json``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType

from anyquant import BackendError, CheckpointError, FileFormatError
from anyquant.errors import file_access
from anyquant_plugins.models.formats.gguf.tokenizer.vocabulary import BYTES, SPACE, Vocabulary

_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_LONGEST_PIECE = 512  # SentencePiece makes none that is longer.
_MORE_SPACES = (
    "llama.cpp puts a space before all text, as SentencePiece does; transformers leaves it out "
    "where the text starts with a space or follows a special token."
)


def read_model(path: Path) -> Vocabulary:
    try:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError as error:
        raise BackendError(
            f"reading {path} needs sentencepiece and protobuf; install anyquant's gguf extra"
        ) from error
    try:
        with file_access("read", path):
            model = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        model = None
    if model is None or not model.pieces or not model.HasField("normalizer_spec"):
        raise FileFormatError(f"{path} is truncated, or is not a SentencePiece model")
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    vocabulary = Vocabulary(path, space_prefix=normalizer.add_dummy_prefix)
    for present, what in (
        (trainer.model_type != trainer.BPE, "a model that is not BPE"),
        (not trainer.byte_fallback, "no byte fallback"),
        (trainer.treat_whitespace_as_suffix, "spaces at the ends of its pieces"),
        (normalizer.precompiled_charsmap, f"the normalizer {normalizer.name}"),
        (normalizer.remove_extra_whitespaces, "a normalizer that removes spaces"),
    ):
        if present:
            vocabulary.refuse(what)
    for number, piece in enumerate(model.pieces):
        # GGUF numbers the token types as SentencePiece does.
        vocabulary.add(number, piece.piece, None if piece.type == piece.NORMAL else piece.type)
        vocabulary.scores[piece.piece] = piece.score
    return vocabulary


def recognise(
    vocabulary: Vocabulary, normalizers: list[Any], steps: list[Any], is_gemma4: bool
) -> None:
    """Complete a vocabulary from ``tokenizer.json`` whose BPE falls back to bytes."""
    match steps:
        case [] if normalizers in ([_PREPEND, _REPLACE], [_REPLACE]):
            vocabulary.space_prefix = _PREPEND in normalizers
        # Gemma splits at spaces, of which its normalizer has left none.
        case [{"type": "Split", "pattern": {"String": " "}}] if normalizers == [_REPLACE]:
            vocabulary.space_prefix = False
        case [{"type": "Metaspace", "replacement": "\u2581", "split": False} as step] if (
            not normalizers
        ):
            vocabulary.space_prefix = step.get("prepend_scheme") != "never"
            vocabulary.notices += [_MORE_SPACES] if vocabulary.space_prefix else []
        case _:
            vocabulary.refuse(f"the normalizer {normalizers} and the pre-tokenizer {steps}")
    byte_ids = {number for number, text in vocabulary.tokens.items() if text in BYTES}
    if len(byte_ids) < len(BYTES):
        vocabulary.refuse("no token for some bytes")
    vocabulary.kinds |= dict.fromkeys(byte_ids, TokenType.BYTE)
    vocabulary.is_gemma4 = is_gemma4 and not vocabulary.space_prefix
    if not vocabulary.is_gemma4:
        vocabulary.scores = _own_scores(vocabulary) or _scores_of_merges(vocabulary)


def stages_of(space_prefix: bool) -> dict[str, Any]:
    """Return the stages of a ``tokenizer.json`` that tokenizes as SentencePiece does."""
    back = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    decoders = [back, {"type": "ByteFallback"}, {"type": "Fuse"}, *[strip] * space_prefix]
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*[_PREPEND] * space_prefix, _REPLACE]},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def merges_of(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Return every pair of tokens that spells another, the best first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=lambda token: -scores[token])
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in scores and token[cut:] in scores
    ]


def _own_scores(vocabulary: Vocabulary) -> dict[str, float] | None:
    """Return the scores in ``tokenizer.model``, or None if it is absent or does not match.

    They are preferred to the merges, whose order cannot express equal scores.
    """
    path = vocabulary.path.with_name("tokenizer.model")
    if not path.is_file():
        return None
    try:
        scores = read_model(path).scores
    except CheckpointError:  # The file holds a different kind of tokenizer than tokenizer.json.
        return None
    return scores if scores.keys() >= _normal_tokens(vocabulary) else None


def _scores_of_merges(vocabulary: Vocabulary) -> dict[str, float]:
    """Return a score for each merged token, from the rank of its first merge.

    llama.cpp joins any two neighbours that spell a token, so this raises if such a pair is missing
    from the merges.
    """
    tokens, merges = _normal_tokens(vocabulary), set(vocabulary.merges)
    for token in sorted(tokens):
        for left, right in ((token[:cut], token[cut:]) for cut in range(1, len(token))):
            if left in tokens and right in tokens and f"{left} {right}" not in merges:
                vocabulary.refuse(f"the token {token!r} but no merge of {left!r} and {right!r}")
    scores: dict[str, float] = {}
    for rank, merge in enumerate(vocabulary.merges):
        scores.setdefault(merge.replace(" ", ""), -float(rank))
    return scores


def _normal_tokens(vocabulary: Vocabulary) -> set[str]:
    return {text for number, text in vocabulary.tokens.items() if number not in vocabulary.kinds}
