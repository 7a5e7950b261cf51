"""Writes files atomically, so that each appears complete or not at all."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from anyquant.errors import file_access


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a hidden temporary path. The file written there replaces ``target`` on success."""
    target = target.resolve()
    new = target.with_name(f".{target.name[:60]}.partial-{os.urandom(4).hex()}")
    with file_access("write", target):
        try:
            yield new
            flush(new)
            copy_access(target, new)
            move_file(new, target)
        finally:
            with suppress(OSError):
                new.unlink()


def copy_access(old: Path, new: Path) -> None:
    """Copy the mode and owner of ``old`` to its replacement, so that it stays as private."""
    if old.is_symlink() or not old.is_file():
        return
    status = old.stat()
    # Some file systems have no modes, and only the superuser may change a file's owner.
    with suppress(OSError):
        new.chmod(stat.S_IMODE(status.st_mode) & 0o777 | stat.S_IWUSR)
        if hasattr(os, "chown"):
            os.chown(new, status.st_uid, status.st_gid)


def move_file(path: Path, target: Path) -> None:
    """Rename a file, or copy it if ``target`` is on another disk or is a mount point itself."""
    try:
        path.replace(target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EBUSY):
            raise
        shutil.copyfile(path, target)
        flush(target)
        path.unlink()


def remove_file(path: Path) -> None:
    """Remove a file if it exists. A file that is a mount point is emptied instead."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        os.truncate(path, 0)


def flush(path: Path) -> None:
    """Wait until a file, or every file in a folder, is written to disk."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())


def flush_names(folder: Path) -> None:
    """Wait until the renames in a folder are written to disk, where the system supports it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
