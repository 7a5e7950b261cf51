"""Where output may go."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from anyquant.checkpoint import files
from anyquant.errors import FileAccessError, OptionError, OutputExistsError, file_access
from anyquant.text_files import user_path


@dataclass(frozen=True)
class Output:
    path: Path
    force: bool
    as_file: bool

    @classmethod
    def of(cls, path: str | os.PathLike[str], force: bool, suffix: str | None = None) -> "Output":
        """``suffix`` is that of a format whose output is always one file."""
        path = user_path(path)
        if suffix is not None and path.suffix.lower() != suffix:
            raise OptionError(f"this format is one file, so the output {path} must end in {suffix}")
        return cls(path, force, path.suffix.lower() == (suffix or files.WEIGHTS))

    def check(self) -> None:
        path = self.path
        with file_access("write", path):
            if Path.cwd().is_relative_to(path.resolve()):
                raise OptionError(f"the output {path} holds the current folder; name a new one")
            if not path.exists():
                return
            if path.is_dir() == self.as_file:
                there, wanted = ("folder", "file") if self.as_file else ("file", "folder")
                raise OutputExistsError(f"{path} is a {there}, and the output is a {wanted}")
            if not self.force and (path.is_file() or any(path.iterdir())):
                raise OutputExistsError(f"{path} exists; pass --force (force=True) to replace it")

    def check_apart_from(self, source: Path) -> None:
        ours, theirs = self.path.resolve(), source.resolve()
        linked = source.is_dir() and any(p.resolve().is_relative_to(ours) for p in source.iterdir())
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours) or linked:
            raise OptionError(f"the output {self.path} overlaps the source; put it elsewhere")

    def check_space(self, needed: int) -> None:
        folder = self.path.resolve().parent
        with file_access("write", self.path):
            free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
        if needed > free:
            raise FileAccessError(
                f"{self.path} needs {needed:,} more bytes, and its disk has {free:,} free"
            )
