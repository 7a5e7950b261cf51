"""Where output may go."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from anyquant.checkpoint import files
from anyquant.errors import OptionError, OutputExistsError, file_access
from anyquant.storage.staging import staged


@dataclass(frozen=True)
class Output:
    path: Path
    force: bool

    @classmethod
    def checked(cls, path: str | os.PathLike[str], force: bool) -> "Output":
        output = cls(Path(path).expanduser(), force)
        output.check()
        return output

    @property
    def as_file(self) -> bool:
        return self.path.suffix.lower() == files.WEIGHTS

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

    @contextmanager
    def staged(self) -> Iterator[Path]:
        missing = [parent for parent in self.path.resolve().parents if not parent.exists()]
        with file_access("write", self.path):
            self.path.resolve().parent.mkdir(parents=True, exist_ok=True)
        try:
            with staged(self.path, files.is_model_file, before=self.check) as new:
                yield new
        except BaseException:
            with suppress(OSError):
                for parent in missing:
                    parent.rmdir()
            raise

    @property
    def weight_bytes(self) -> int:
        paths = [self.path] if self.path.is_file() else self.path.glob(f"*{files.WEIGHTS}")
        return sum(p.stat().st_size for p in paths if p == self.path or files.is_model_file(p))
