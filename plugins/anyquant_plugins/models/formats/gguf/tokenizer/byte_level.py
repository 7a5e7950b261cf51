"""Matches a byte-level BPE tokenizer to one of llama.cpp's pre-tokenizers."""

from pathlib import Path
from typing import Any

from anyquant import CheckpointError, FileFormatError
from anyquant.common.text_files import read_text
from anyquant_plugins.models.formats.gguf.tokenizer.vocabulary import Vocabulary
from anyquant_plugins.models.json_files import read_object

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_LLAMA3 = f"{_WORDS}|{_DIGIT}{{1,3}}|{_REST}"
_QWEN2 = f"{_WORDS}|{_DIGIT}|{_REST}"
_QWEN35 = (
    rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_SLASHED = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_TEKKEN = "|".join([*_CASED, _DIGIT, _SLASHED])
_GPT4O = "|".join([*(f"{word}{_ENDINGS}?" for word in _CASED), _DIGIT + "{1,3}", _SLASHED])
_DEEPSEEK = (
    _DIGIT + "{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
# The key is the sequence of splitting patterns, and the tokenizer's ``ignore_merges`` setting.
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
    # llama.cpp always merges here, which reaches every token of OpenAI's vocabulary too.
    ((_GPT4O,), True): "gpt-4o",
    ((_GPT4O,), False): "gpt-4o",
    (_DEEPSEEK, False): "deepseek-v3",
}
# llama.cpp has further names for the same patterns.
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_NOT_NORMALIZED = "llama.cpp does not normalize text to NFC as this tokenizer does; give it NFC."
_ASCII_CASE = (
    "llama.cpp's version of this tokenizer splits differently at combining marks, and at changes "
    "of case outside ASCII."
)


def recognise(
    vocabulary: Vocabulary, normalizers: list[Any], steps: list[Any], ignore_merges: bool
) -> None:
    """Set the pre-tokenizer from the steps of a ``tokenizer.json``, which end with ByteLevel."""
    if normalizers == [{"type": "NFC"}]:
        vocabulary.notices.append(_NOT_NORMALIZED)
    elif normalizers:
        vocabulary.refuse(f"the normalizer {normalizers}")
    patterns = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False} if step is steps[-1]:
                patterns += [_GPT2] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            # The known patterns match all of a text, so keeping only the matches loses nothing.
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": how} if (
                how == "Isolated" or (how == "Removed" and step.get("invert") and pattern != _DIGIT)
            ):
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                vocabulary.refuse(f"the pre-tokenizer {step}")
    vocabulary.pre_tokenizer = _PRE_TOKENIZERS.get((tuple(patterns), ignore_merges))
    if vocabulary.pre_tokenizer is None:
        vocabulary.refuse(
            f"an unknown pre-tokenizer, {patterns} with ignore_merges {ignore_merges}"
        )
    if vocabulary.pre_tokenizer in ("tekken", "gpt-4o"):
        vocabulary.notices.append(_ASCII_CASE)


def stages_of(name: object) -> tuple[dict[str, Any], bool]:
    """Return the stages of a ``tokenizer.json`` for llama.cpp's name, and its ``ignore_merges``."""
    name = _ALIASES.get(str(name), name)
    for (patterns, ignore_merges), own in _PRE_TOKENIZERS.items():
        if own == name:
            how = {"type": "Split", "behavior": "Isolated", "invert": False}
            steps = [*(how | {"pattern": {"Regex": pattern}} for pattern in patterns), _BYTE_LEVEL]
            return {
                "normalizer": {"type": "NFC"} if name in ("qwen2", "qwen35") else None,
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
                "decoder": _BYTE_LEVEL,
            }, ignore_merges
    raise CheckpointError(f"anyquant does not know the pre-tokenizer {name!r:.80}")


def read_vocab_and_merges(folder: Path, tokenizer_class: str) -> Vocabulary:
    """Read vocab.json and merges.txt. Only the tokenizer's class tells their pre-tokenizer."""
    vocabulary = Vocabulary(folder / "vocab.json")
    by_class = {"gpt2tokenizer": "gpt-2", "qwen2tokenizer": "qwen2", "qwen3tokenizer": "qwen2"}
    vocabulary.pre_tokenizer = by_class.get(tokenizer_class.lower().removesuffix("fast"))
    if vocabulary.pre_tokenizer is None:
        vocabulary.refuse(f"no tokenizer.json beside it to describe its {tokenizer_class}")
    if vocabulary.pre_tokenizer == "qwen2":
        vocabulary.notices.append(_NOT_NORMALIZED)
    for text, number in read_object(vocabulary.path).items():
        vocabulary.add(number, text)
    path = folder / "merges.txt"
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.startswith("#version"):
            continue
        if len(pair := line.split()) != 2:
            raise FileFormatError(f"{path}, line {number}: {line!r:.80} is not a pair of tokens")
        vocabulary.merges.append(" ".join(pair))
    return vocabulary
