"""Reads text files in the encodings that editors, shells and spreadsheets write."""

import codecs
import io
import os
from collections.abc import Iterator
from pathlib import Path

from anyquant.errors import FileFormatError, file_access, not_installed

_CHUNK_BYTES = 1 << 16
# The code pages of other scripts are listed so that they are not taken for Windows-1252. Other
# Latin ones are left out, because chardet confuses them with it.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le",
    "utf-32-be", "cp1252", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030",
    "big5hkscs",
)  # fmt: skip


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand ``~`` in a path. ``Path.expanduser`` would raise for a name like ``~notes.txt``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """Read a text file in the encoding that chardet finds, such as UTF-8, UTF-16 or Windows-1252.

    Line endings become line feeds. Binary data raises ``FileFormatError``.
    """
    with file_access("read", path), path.open("rb") as file:
        return "".join(text_chunks(file, path))


def text_chunks(file: io.BufferedIOBase, path: Path) -> Iterator[str]:
    """Yield the text of an open file in chunks, decoded as in ``read_text``.

    ``path`` names the file in error messages.
    """
    try:
        import chardet
    except ModuleNotFoundError as error:
        raise not_installed(f"reading the text file {path}", error) from error

    data = file.read(_CHUNK_BYTES)
    check_not_pointer(path, data)
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    ascii_so_far = True
    while data:
        following = file.read(_CHUNK_BYTES)
        if ascii_so_far:  # ASCII may go on in any encoding, so it settles nothing.
            sample = (data + following).removesuffix(b"\x1a")
            result = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding=None)
            if (encoding := result["encoding"]) is None:
                raise FileFormatError(
                    f"{path} holds binary data, or text in no known encoding; save it as UTF-8"
                )
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(data, final=not following)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise FileFormatError(
                f"{path}, line {line}: byte {error.object[error.start]:#04x} is not "
                f"{str(encoding).upper()} text; save the file as UTF-8"
            ) from None
        if "\0" in text:
            raise FileFormatError(f"{path} holds binary data, not text; save it as UTF-8")
        ascii_so_far = ascii_so_far and text.isascii() and len(text) == len(data)
        # Concatenated files keep their byte order marks, and DOS tools end a file with Ctrl-Z.
        text = text.replace("\ufeff", "")
        text = newlines.decode(text if following else text.removesuffix("\x1a"), not following)
        yield text
        data, line = following, line + text.count("\n")


def check_not_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FileFormatError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
