"""A file that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from anyquant.errors import file_access


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A hidden path to create a file at, which replaces ``target`` on success."""
    target = target.resolve()
    new = target.with_name(f".{target.name[:60]}.partial-{os.urandom(4).hex()}")
    with file_access("write", target):
        try:
            yield new
            flush(new)
            new.replace(target)
        finally:
            with suppress(OSError):
                new.unlink()


def flush(path: Path) -> None:
    """Wait until a file, or each one in a folder, is on the disk."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
