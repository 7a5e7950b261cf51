"""Turns a GGUF file's tokenizer metadata back into the files that transformers reads."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from anyquant import CheckpointError
from anyquant_plugins.models.formats.gguf.tokenizer import byte_level, sentence_piece
from anyquant_plugins.models.formats.gguf.tokenizer.vocabulary import SPACE

_PREFIX = "tokenizer.ggml."
# Each special token has these names in transformers and in GGUF.
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_SPECIAL |= {"mask": "mask", "eot": "eot", "eom": "eom"}
_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_WORD_PIECE_STAGES = {
    "normalizer": {
        "type": "BertNormalizer",
        **dict.fromkeys(("clean_text", "handle_chinese_chars", "strip_accents", "lowercase"), True),
    },
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
}


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return each file's text or JSON value by its name. Raise if the tokenizer is not known."""
    own = {key.removeprefix(_PREFIX): x for key, x in metadata.items() if key.startswith(_PREFIX)}
    texts, kind = _list(own, "tokens", str), own.get("model")
    kinds = _list(own, "token_type", int, len(texts))
    if kind == "bert":  # llama.cpp marks the start of a word, and WordPiece its continuation.
        pairs = zip(texts, kinds, strict=True)
        texts = [_word_piece(text) if use == TokenType.NORMAL else text for text, use in pairs]
    count = max((at + 1 for at, use in enumerate(kinds) if use != TokenType.UNUSED), default=0)
    stated = {use: own.get(f"{name}_token_id") for use, name in _SPECIAL.items()}
    ids = {use: at for use, at in stated.items() if type(at) is int and 0 <= at < count}
    vocabulary = {text: at for at, text in enumerate(texts[:count])}
    stages, model = _stages_and_model(own, texts, kinds)
    unknown = texts[ids["unk"]] if "unk" in ids and kind != "gpt2" else None
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": at, "content": texts[at], "special": use != TokenType.USER_DEFINED, **flags}
        for at, use in enumerate(kinds)
        if use in _WHOLE
    ]
    # These are llama.cpp's defaults for a file that does not say.
    adds_bos = own.get("add_bos_token", kind != "gpt2" or model["ignore_merges"])
    adds_eos = own.get("add_eos_token", kind == "bert")
    last = "sep" if kind == "bert" and "sep" in ids else "eos"
    ends = [ids.get(use) if adds else None for use, adds in (("bos", adds_bos), (last, adds_eos))]
    names = {f"{use}_token": texts[at] for use, at in ids.items() if use not in ("eot", "eom")}
    stops = [ids[use] for use in ("eos", "eot", "eom") if use in ids]
    files: dict[str, Any] = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": added,
            "post_processor": _frame(texts, *ends),
            "model": model | {"vocab": vocabulary, "unk_token": unknown},
            **stages,
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **names},
    }
    if kind != "bert" and stops:
        files["generation_config.json"] = {"bos_token_id": ids.get("bos"), "eos_token_id": stops}
    for key, template in metadata.items():
        start, _, name = key.partition("tokenizer.chat_template")
        if key != start and not start and isinstance(template, str) and template:
            if not name:
                files["chat_template.jinja"] = template
            elif name[1:].isidentifier() and name.isascii():  # The name becomes a file's.
                files[f"additional_chat_templates/{name[1:65]}.jinja"] = template
    return files


def _stages_and_model(
    own: Mapping[str, Any], texts: list[str], kinds: list[int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    match own.get("model"):
        case "gpt2":
            stages, ignore_merges = byte_level.stages_of(own.get("pre"))
            merges = [merge.split(" ", 1) for merge in _list(own, "merges", str)]
            return stages, {"type": "BPE", "ignore_merges": ignore_merges, "merges": merges}
        case "llama":
            rows = zip(texts, _list(own, "scores", float, len(texts)), kinds, strict=True)
            scores = {text: score for text, score, use in rows if use == TokenType.NORMAL}
            stages = sentence_piece.stages_of(bool(own.get("add_space_prefix", True)))
            model = {"type": "BPE", "byte_fallback": True, "fuse_unk": True}
            return stages, model | {"merges": sentence_piece.merges_of(scores)}
        case "bert":
            model = {"type": "WordPiece", "continuing_subword_prefix": "##"}
            return _WORD_PIECE_STAGES, model | {"max_input_chars_per_word": 100}
    raise CheckpointError(f"anyquant does not know its kind, {own.get('model')!r:.80}")


def _frame(texts: list[str], first: int | None, last: int | None) -> dict[str, Any]:
    """Return the stage that puts these tokens before and after each text."""
    before, after = (
        [] if at is None else [{"SpecialToken": {"id": texts[at], "type_id": 0}}]
        for at in (first, last)
    )
    a, b = ({"Sequence": {"id": name, "type_id": at}} for at, name in enumerate("AB"))
    used = {texts[at]: at for at in (first, last) if at is not None}
    return {
        "type": "TemplateProcessing",
        "single": [*before, a, *after],
        "pair": [*before, a, *after, b, *after],
        "special_tokens": {x: {"id": x, "ids": [at], "tokens": [x]} for x, at in used.items()},
    }


def _word_piece(text: str) -> str:
    return text[1:] if text.startswith(SPACE) else f"##{text}"


def _list(own: Mapping[str, Any], key: str, kind: type, length: int | None = None) -> list[Any]:
    values = own.get(key)
    is_list = isinstance(values, list) and length in (None, len(values))
    if not (is_list and all(type(value) is kind for value in values or ())):
        raise CheckpointError(f"its {_PREFIX}{key} is missing or malformed")
    return list(values or ())
