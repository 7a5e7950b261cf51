"""The path of an output, and the checks on whether it may be written."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from anyquant.common.text_files import user_path
from anyquant.errors import FileAccessError, OptionError, OutputExistsError, file_access
from anyquant_plugins.models.checkpoint.output.input_files import InputFiles
from anyquant_plugins.models.checkpoint.plan.job import digest
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source

_INNER_WORKSPACE = ".anyquant.partial"
# A freshly formatted disk has lost+found, and still counts as empty.
_NOT_CONTENT = (_INNER_WORKSPACE, "lost+found")


@dataclass(frozen=True)
class Output:
    """An output's path, whether it may be replaced, and whether it is a file or a folder."""

    path: Path
    force: bool
    as_file: bool
    inputs: InputFiles = field(default_factory=InputFiles)

    @classmethod
    def of(cls, path: str | os.PathLike[str], force: bool, suffix: str | None = None) -> "Output":
        """Parse an output's path. ``suffix`` is set if the format is always a single file."""
        if not os.fspath(path):
            raise OptionError("the output's path is empty; write . for the current folder")
        path = user_path(path)
        if suffix is not None and path.suffix.lower() != suffix:
            raise OptionError(f"this format is one file, so the output {path} must end in {suffix}")
        return cls(path, force, path.suffix.lower() == (suffix or model_folder.WEIGHTS))

    def sparing(self, checkpoint: Checkpoint, *options: object) -> "Output":
        """Return this output, barred from replacing the checkpoint's files or the options' own."""
        return replace(self, inputs=InputFiles.of(checkpoint, *options))

    @property
    def workspace(self) -> Path:
        """The hidden folder in which the output is prepared.

        If the output folder exists, the workspace is inside it, because that folder may be a mount
        point or have a read-only parent. Otherwise the workspace is beside the output, and stays
        there until the run is finished.
        """
        target = self.path.resolve()
        name = target.name
        name = name if len(name) <= 50 else f"{name[:50]}-{digest(os.fsencode(name))}"
        beside = target.parent / f".{name}.partial"
        if self.as_file or not target.is_dir() or (beside.exists() and not os.path.ismount(target)):
            return beside
        return target / _INNER_WORKSPACE

    @property
    def swap_marker(self) -> Path:
        """A file that exists once a run has begun to move its files into the output."""
        return self.workspace / "swapping"

    def file_named(self, name: str, path: Path | None = None) -> Path:
        """Return where a file of the exporter's layout goes, for the output at ``path``.

        In a folder, the name is relative to it. The parts of a single file replace its suffix, and
        its companions contain its stem.
        """
        path = path or self.path
        if self.is_companion(name):
            return path.with_name(name.format(path.stem))
        return path.with_name(path.stem + name) if self.as_file and name else path / name

    def is_companion(self, name: str) -> bool:
        return self.as_file and "{}" in name

    def check(self) -> None:
        """Raise if something at the path may not be replaced, or is of the wrong kind."""
        path = self.path
        with file_access("write", path):
            if path.is_symlink() and not path.exists():
                with suppress(FileNotFoundError):
                    path.stat()  # This raises for a link that leads back to itself.
            if not path.exists():
                return
            if path.is_dir() == self.as_file:
                there, wanted = ("folder", "file") if self.as_file else ("file", "folder")
                raise OutputExistsError(f"{path} is a {there}, and the output is a {wanted}")
            if not (path.is_dir() or path.is_file()):
                raise OutputExistsError(f"{path} is a device or a pipe; name a file or a folder")
            if path.is_file() or any(child.name not in _NOT_CONTENT for child in path.iterdir()):
                self.check_may_replace(path)

    @property
    def may_replace(self) -> bool:
        return self.force or self.swap_marker.exists()

    def check_may_replace(self, path: Path) -> None:
        if not self.may_replace:
            raise OutputExistsError(f"{path} exists; pass --force (force=True) to replace it")

    def check_apart_from(self, source: Source) -> None:
        """Raise if the output overlaps the source. A source in one of its subfolders is allowed."""
        ours = self.path.resolve()
        written = [ours, *([] if self.as_file else map(ours.joinpath, source.carried_files))]
        for origin in source.origins:
            theirs = origin.path.resolve()
            read = [path.resolve() for path in theirs.iterdir()] if theirs.is_dir() else [theirs]
            is_inside = any(path.is_relative_to(theirs) for path in written)
            if is_inside or any(ours in (path, path.parent) for path in read):
                raise OptionError(f"the output {self.path} overlaps the source; put it elsewhere")

    def check_space(self, needed: int) -> None:
        with file_access("write", self.path):
            free = shutil.disk_usage(next(p for p in self.workspace.parents if p.exists())).free
        if needed > free:
            raise FileAccessError(
                f"{self.path} needs {needed:,} more bytes, and its disk has {free:,} free"
            )
