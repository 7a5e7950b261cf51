"""Reads text files in the Unicode encodings that editors and shells write."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import Path

from anyquant.errors import FileFormatError, file_access

_CHUNK_BYTES = 1 << 16
# Code pages are left out, because a wrong guess would silently change the text. ASCII is left out,
# because a file that starts as ASCII may continue as UTF-8.
_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be",
)  # fmt: skip


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand ``~`` in a path. ``Path.expanduser`` would raise for a name like ``~notes.txt``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file, with or without a byte order mark.

    Line endings become line feeds. Binary data or another encoding raises ``FileFormatError``.
    """
    with file_access("read", path), path.open("rb") as file:
        return "".join(text_chunks(file, path))


def text_chunks(file: io.BufferedIOBase, path: Path) -> Iterator[str]:
    """Yield the text of an open file in chunks, decoded as in ``read_text``.

    ``path`` names the file in error messages.
    """
    import chardet

    data = file.read(_CHUNK_BYTES)
    check_not_pointer(path, data)
    found = chardet.detect(data, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    # chardet names no encoding for text that starts like a binary format, as "BMW" does.
    encoding = found["encoding"] or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    while data:
        following = file.read(_CHUNK_BYTES)
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise FileFormatError(
                f"{path}, line {line}: byte {error.object[error.start]:#04x} is not "
                f"{encoding.upper()} text; save the file as UTF-8"
            ) from None
        if "\0" in text:
            raise FileFormatError(f"{path} holds binary data, not text; save it as UTF-8")
        # Concatenated files keep their byte order marks, and DOS tools end a file with Ctrl-Z.
        text = text.replace("\ufeff", "")
        text = newlines.decode(text if following else text.removesuffix("\x1a"), not following)
        yield text
        data, line = following, line + text.count("\n")


def check_not_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FileFormatError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
