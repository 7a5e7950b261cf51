"""Output that appears whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from anyquant.errors import file_access


@contextmanager
def staged(
    target: Path,
    replaces: Callable[[Path], bool] = lambda _: True,
    before: Callable[[], None] | None = None,
) -> Iterator[Path]:
    """A hidden path to create a file or folder at, which becomes ``target`` on success.

    A folder already at ``target`` keeps each entry that the new one lacks, unless ``replaces``
    it. ``before`` is a last check, just ahead of the move.
    """
    target = target.resolve()
    workspace = target.with_name(f".{target.name[:100]}.partial-{os.urandom(4).hex()}")
    new, old = workspace / "new", workspace / "old"
    with file_access("write", target):
        workspace.mkdir()
        try:
            yield new
            _flush(new)
            if before:
                before()
            if target.is_dir() and new.is_dir():
                _swap(new, target, old, replaces)
            else:
                new.replace(target)
        finally:
            if not old.exists():  # else it holds what an interrupted swap has not put back
                shutil.rmtree(workspace, ignore_errors=True)


def _swap(new: Path, target: Path, old: Path, replaces: Callable[[Path], bool]) -> None:
    target.rename(old)
    try:
        new.rename(target)
    except BaseException:
        if not target.exists():
            old.rename(target)
        raise
    for entry in list(old.iterdir()):
        if not replaces(entry) and not os.path.lexists(target / entry.name):
            entry.rename(target / entry.name)
    shutil.rmtree(old)


def _flush(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
