"""Reading text as editors and shells save it."""

import codecs
import os
from pathlib import Path

from anyquant.errors import FileFormatError, file_access

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ``~`` expanded. ``Path.expanduser`` raises for a name such as ``~notes.txt``."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark. Every line ends in a line feed."""
    with file_access("read", path):
        data = path.read_bytes()
    check_not_pointer(path, data)
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileFormatError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not {encoding.upper()} text; "
            "save the file as UTF-8, uncompressed"
        ) from None
    if "\0" in text:
        raise FileFormatError(f"{path} holds binary data, not text; save it as UTF-8")
    # Joined files keep their marks, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_not_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FileFormatError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, the zero half of each space or Latin letter gives UTF-16 away.
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > 8 * min(even, odd) + len(data[:4096]) // 32:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
