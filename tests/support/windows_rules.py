"""Makes this Linux process follow Windows's rules for files.

``pytest -p windows_rules`` applies them to every test.
"""

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest


def in_use():
    """Return the files that this process has open or mapped."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    paths = {line.split(maxsplit=5)[-1] for line in lines}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if descriptor.is_file():
                paths.add(str(descriptor.readlink()))
    return paths


def refuse_if_in_use(path, folder=None):
    """A folder counts as in use if any file below it is."""
    path = Path("" if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(path))
    name = str(path.parent.resolve() / path.name)
    if any(f"{other}/".startswith(f"{name}/") for other in in_use()):
        raise PermissionError(errno.EACCES, "The file is being used by another process", name)


def impose(monkeypatch):
    real_unlink, real_replace = os.unlink, os.replace

    def unlink(path, *, dir_fd=None):
        refuse_if_in_use(path, dir_fd)
        real_unlink(path, dir_fd=dir_fd)

    def replace(source, target):
        refuse_if_in_use(source)
        refuse_if_in_use(target)
        if Path(target).is_dir():
            raise PermissionError(errno.EACCES, "Access is denied", str(target))
        real_replace(source, target)

    def rename(source, target):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "That file already exists", str(target))
        replace(source, target)

    def is_mount(_):
        raise NotImplementedError("Path.is_mount() is unsupported on this system")

    for name, rule in {
        "unlink": unlink,
        "remove": unlink,
        "replace": replace,
        "rename": rename,
    }.items():
        monkeypatch.setattr(os, name, rule)
    monkeypatch.setattr(Path, "is_mount", is_mount)
    for name in ("pread", "pwrite", "chown", "sched_getaffinity"):
        monkeypatch.delattr(os, name)


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch):
    if sys.platform == "linux":
        impose(monkeypatch)
    elif os.name != "nt":
        pytest.skip("it needs Windows, or Linux's list of open files")
