"""Reads a ``tokenizer.json`` file."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from anyquant import FileFormatError
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.tokenizer import byte_level, sentence_piece
from anyquant_plugins.models.formats.gguf.tokenizer.vocabulary import Vocabulary
from anyquant_plugins.models.json_files import read_object


def read_description(path: Path, is_gemma4: bool = False) -> Vocabulary:
    file, vocabulary = JsonValues(path, read_object(path)), Vocabulary(path)
    model = file.section("model")
    if not model.values:
        raise FileFormatError(f"{path} describes no tokenizer model")
    if model.get("type", "BPE") != "BPE":
        vocabulary.refuse(f"a model of type {model.get('type')}")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            vocabulary.refuse(f"a {key}")
    for text, number in model.section("vocab").values.items():
        vocabulary.add(number, text, TokenType.UNKNOWN if text == model.get("unk_token") else None)
    vocabulary.merges = [_merge(path, merge) for merge in model.items("merges")]
    for token in file.items("added_tokens"):
        vocabulary.add_whole(token.get("id") if isinstance(token, dict) else None, token)

    normalizers = _steps(file.get("normalizer"), "normalizers")
    steps = _steps(file.get("pre_tokenizer"), "pretokenizers")
    match steps:
        case [*_, {"type": "ByteLevel"}]:
            byte_level.recognise(vocabulary, normalizers, steps, model.flag("ignore_merges"))
        case _ if model.flag("byte_fallback"):
            sentence_piece.recognise(vocabulary, normalizers, steps, is_gemma4)
        case _:
            vocabulary.refuse("a BPE that neither works on bytes nor falls back to them")
    for step in _steps(file.get("post_processor"), "processors"):
        _read_post_processor(vocabulary, step)
    return vocabulary


def _merge(path: Path, merge: Any) -> str:
    pair = merge.split(" ") if isinstance(merge, str) else merge
    # A match statement would take several times as long, and there are many merges.
    if isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is type(pair[1]) is str:
        joined = " ".join(pair)
        if all(pair) and joined.count(" ") == 1:
            return joined
    raise FileFormatError(f"{path}: the merge {merge!r:.80} is not two tokens without spaces")


def _steps(stage: Any, key: str) -> list[Any]:
    if isinstance(stage, dict) and isinstance(inner := stage.get(key), list):
        return [step for part in inner for step in _steps(part, key)]
    return [] if stage is None else [stage]


def _read_post_processor(vocabulary: Vocabulary, step: Any) -> None:
    match step:
        case {"type": "ByteLevel"}:  # This step changes only the tokens' offsets.
            pass
        case {"type": "TemplateProcessing", "single": list(parts)}:
            before, after = vocabulary.frame = [], []
            side = before
            for part in parts:
                match part:
                    case {"SpecialToken": {"id": str(text)}}:
                        side.append(text)
                    case _:
                        side = after
            if len(before) > 1 or len(after) > 1:
                vocabulary.refuse("more than one token at an end of every text")
        case _:
            vocabulary.refuse(f"the post-processor {step}")
