"""The files that a command reads, which nothing that it writes may replace."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from anyquant.common.text_files import user_path
from anyquant.errors import OptionError
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint


class InputFiles:
    """A set of files. Naming one through a link, or in another case, does not disguise it."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._entries = {_entry(step) for path in paths for step in _links(path)} - {None}

    @classmethod
    def of(cls, checkpoint: Checkpoint, *options: object) -> "InputFiles":
        """Collect the checkpoint's files, and those of the options that name a file."""
        named = (user_path(name) for name in options if isinstance(name, str | os.PathLike))
        return cls([*_files_of(checkpoint), *named])

    def __contains__(self, place: Path) -> bool:
        return _entry(place) in self._entries

    def check_spared(self, place: Path) -> None:
        if place in self:
            raise OptionError(f"{place} is an input, so it is not replaced; name another output")


def _files_of(checkpoint: Checkpoint) -> Iterator[Path]:
    yield from checkpoint.parts
    for source in checkpoint.source.origins:
        yield source.path
        yield from source.carried_files.values()
        shards = model_folder.indexed_files(source.names, source.path.joinpath)
        yield from (source.path / name for name in [*source.names, *shards])


def _links(path: Path) -> Iterator[Path]:
    """Yield the path and each one that it links to. Replacing any would change what it holds."""
    yield path
    with suppress(OSError):  # The name may be too long for any file.
        while path.is_symlink() and path.exists():
            yield (path := path.parent / path.readlink())


def _entry(path: Path) -> tuple[int, int, int] | None:
    """Identify a file in its folder. Replacing a hard link elsewhere would leave it intact."""
    try:
        own, folder = path.lstat(), path.parent.stat()
    except (OSError, ValueError):
        return None
    return own.st_dev, own.st_ino, folder.st_ino
