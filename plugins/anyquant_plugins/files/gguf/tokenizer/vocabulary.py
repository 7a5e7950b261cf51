"""What any of the tokenizer's file formats is read into."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from gguf import TokenType

from anyquant import CheckpointError, FileFormatError

SPACE = "\u2581"  # as SentencePiece spells it
BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))


@dataclass
class Vocabulary:
    """Byte-level BPE if it has a ``splitter``, llama.cpp's name for a pre-tokenizer.

    Otherwise SentencePiece's BPE, which merges by ``scores``.
    """

    path: Path
    splitter: str | None = None
    tokens: dict[int, str] = field(default_factory=dict)
    kinds: dict[int, int] = field(default_factory=dict)  # of those that are not normal
    merges: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    space_prefix: bool = False
    # The tokens put before and after a text, where the file says.
    frame: tuple[list[str], list[str]] | None = None
    notices: list[str] = field(default_factory=list)

    def add(self, number: Any, text: Any, kind: int | None = None) -> None:
        if type(number) is not int or number < 0 or not isinstance(text, str) or not text:
            raise FileFormatError(f"{self.path} has the token {text!r} with the id {number!r}")
        self.tokens[number] = text
        if kind is not None:
            self.kinds[number] = kind

    def add_whole(self, number: Any, token: Any) -> None:
        """An added token, which is matched in the text before that is split."""
        details = token if isinstance(token, dict) else {"content": token}
        text = details.get("content")
        kind = TokenType.CONTROL if details.get("special") else TokenType.USER_DEFINED
        known = type(number) is int and self.tokens.get(number) == text
        stays = known and self.kinds.get(number) in (TokenType.CONTROL, TokenType.UNKNOWN)
        self.add(number, text, None if stays else kind)
        notice = "llama.cpp ignores the lstrip, rstrip and single_word of added tokens."
        if any(map(details.get, ("lstrip", "rstrip", "single_word"))):
            self.notices += [] if notice in self.notices else [notice]

    def refuse(self, what: str) -> NoReturn:
        raise CheckpointError(f"{self.path} has {what}, so llama.cpp would tokenize differently")
