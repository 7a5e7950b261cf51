"""The vocabulary that every tokenizer file format is read into."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from gguf import TokenType

from anyquant import CheckpointError, FileFormatError

SPACE = "\u2581"  # SentencePiece writes a space as this character.
BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# In a model named Phi-3, llama.cpp looks these up, and strips the spaces after other added tokens.
PHI3_TOKENS = frozenset(("</s>", "<unk>", "<s>", "<|endoftext|>"))


@dataclass
class Vocabulary:
    """A BPE tokenizer's tokens and settings.

    If ``pre_tokenizer`` holds llama.cpp's name for one, this is byte-level BPE. Otherwise it is
    SentencePiece's BPE, which merges by ``scores``, or by ``merges`` if it ``is_gemma4``.
    """

    path: Path
    pre_tokenizer: str | None = None
    tokens: dict[int, str] = field(default_factory=dict)
    kinds: dict[int, int] = field(default_factory=dict)  # Normal tokens have no entry.
    merges: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    space_prefix: bool = False
    is_gemma4: bool = False
    # The special tokens that go before and after each text, or None if the file does not say.
    frame: tuple[list[str], list[str]] | None = None
    stripping: set[str] = field(default_factory=set)  # These tokens swallow the spaces after them.
    notices: list[str] = field(default_factory=list)

    def add(self, number: Any, text: Any, kind: int | None = None) -> None:
        if type(number) is not int or number < 0 or not isinstance(text, str) or not text:
            raise FileFormatError(f"{self.path} has the token {text!r} with the id {number!r}")
        self.tokens[number] = text
        if kind is not None:
            self.kinds[number] = kind

    def add_whole(self, number: Any, token: Any) -> None:
        """Register an added token, which is matched in the text before pre-tokenization."""
        details = token if isinstance(token, dict) else {"content": token}
        text = details.get("content")
        kind = TokenType.CONTROL if details.get("special") else TokenType.USER_DEFINED
        known = type(number) is int and self.tokens.get(number) == text
        stays = known and self.kinds.get(number) in (TokenType.CONTROL, TokenType.UNKNOWN)
        self.add(number, text, None if stays else kind)
        if details.get("rstrip"):
            self.stripping.add(self.tokens[number])
        notice = "Except in Phi-3, llama.cpp ignores added tokens' lstrip, rstrip and single_word."
        if any(map(details.get, ("lstrip", "rstrip", "single_word"))):
            self.notices += [] if notice in self.notices else [notice]

    def listed(self, size: int) -> Iterator[tuple[str, int]]:
        """Yield the text and the type of each row of the embedding, padding the unused ones."""
        for number in range(size):
            text = self.tokens.get(number)
            kind = self.kinds.get(number, TokenType.NORMAL if text else TokenType.UNUSED)
            yield text or f"[PAD{number}]", int(kind)

    def refuse(self, what: str) -> NoReturn:
        raise CheckpointError(f"{self.path} has {what}, so llama.cpp would tokenize differently")
