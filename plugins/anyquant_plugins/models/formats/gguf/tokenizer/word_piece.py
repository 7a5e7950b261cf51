"""Adds BERT's WordPiece tokenizer to a GGUF writer."""

from pathlib import Path

from gguf import GGUFWriter, TokenType

from anyquant import CheckpointError
from anyquant.common.text_files import read_text
from anyquant_plugins.models.formats.gguf.config_values import JsonValues
from anyquant_plugins.models.formats.gguf.tokenizer.vocabulary import SPACE, Vocabulary
from anyquant_plugins.models.json_files import read_object

# GGUF's first and last tokens of a text are BERT's class and separator tokens.
_SPECIAL = {"bos": "cls", "eos": "sep", "sep": "sep", "unk": "unk", "pad": "pad", "mask": "mask"}


def read_word_piece(folder: Path, settings: JsonValues) -> Vocabulary:
    if (path := folder / "tokenizer.json").is_file():
        file, vocabulary = JsonValues(path, read_object(path)), Vocabulary(path)
        model, normalizer = file.section("model"), file.section("normalizer")
        splitter = file.section("pre_tokenizer")
        kinds = model.get("type", "WordPiece"), normalizer.get("type"), splitter.get("type")
        if kinds != ("WordPiece", "BertNormalizer", "BertPreTokenizer"):
            vocabulary.refuse(f"the model, normalizer and pre-tokenizer {kinds}")
        for text, number in model.section("vocab").values.items():
            vocabulary.add(number, text)
        for token in file.items("added_tokens"):
            vocabulary.add_whole(token.get("id") if isinstance(token, dict) else None, token)
        folds = normalizer.flag("lowercase", True), normalizer.flag("strip_accents", True)
    elif (path := folder / "vocab.txt").is_file():
        vocabulary = Vocabulary(path)
        for number, text in enumerate(read_text(path).rstrip(" \t\r\n").split("\n")):
            vocabulary.add(number, text.rstrip(" \t\r"))
        folds = settings.flag("do_lower_case", True), settings.flag("strip_accents", True)
    else:
        raise CheckpointError(
            f"{folder} has no tokenizer.json or vocab.txt, and a GGUF file holds its tokenizer; "
            "copy the model's tokenizer there"
        )
    if not all(folds):
        vocabulary.refuse("a vocabulary that keeps capitals or accents")
    return vocabulary


def add_word_piece(
    writer: GGUFWriter, vocabulary: Vocabulary, names: dict[str, str | None], size: int
) -> None:
    """``names`` has the text of each special token that the tokenizer's config gives."""
    numbers = {text: number for number, text in vocabulary.tokens.items()}
    for use, ours in _SPECIAL.items():
        if (token := names.get(ours) or f"[{ours.upper()}]") in numbers:
            vocabulary.kinds[numbers[token]] = TokenType.CONTROL
            getattr(writer, f"add_{use}_token_id")(numbers[token])
        elif use not in ("pad", "mask"):
            vocabulary.refuse(f"no token {token}")
    texts, kinds = [], []
    for text, kind in vocabulary.listed(size):
        if kind == TokenType.NORMAL:  # llama.cpp marks the start of a word instead.
            text = text[2:] if text.startswith("##") and text[2:] else SPACE + text
        texts.append(text)
        kinds.append(kind)
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
