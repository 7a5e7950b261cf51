"""The hidden folder beside an output, where one run at a time prepares it and can take it up."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anyquant.checkpoint import files
from anyquant.checkpoint.job import digest, source_state
from anyquant.checkpoint.output import Output
from anyquant.checkpoint.source import Source
from anyquant.errors import (
    AnyquantError,
    CheckpointError,
    FileAccessError,
    OutputExistsError,
    file_access,
)
from anyquant.storage.staging import flush


class Workspace:
    """Work is taken up only by a run with the same ``source`` and ``options``.

    Attributes:
        progress: the folder of whatever a later run can use. Its name follows from those two,
            so that a worker that outlives its run cannot write into another's.
        new: where the finished output is put together, under its own name.
    """

    def __init__(
        self, output: Output, source: Source | None = None, options: dict[str, Any] | None = None
    ) -> None:
        from importlib.metadata import version  # slow, and not needed to import anyquant

        self.output, self._source = output, source
        self._state = {} if source is None else source_state(source.path)
        identity = {
            "option": options or {},
            "source file": self._state,
            "anyquant": {"version": version("anyquant")},
        }
        self._target = output.path.resolve()
        name = self._target.name
        name = name if len(name) <= 50 else f"{name[:50]}-{digest(os.fsencode(name))}"
        self._folder = self._target.with_name(f".{name}.partial")
        self._text = json.dumps(identity, sort_keys=True)
        self.progress = self._folder / digest(self._text.encode())
        self.new = self._folder / "new" / self._target.name
        self._record, self._old = self._folder / "run.json", self._folder / "old"

    def check(self) -> None:
        """Raise if this run could not start now."""
        if (self._folder / "lock").exists():
            with self._locked():
                self._check_same_run()

    @contextmanager
    def entered(self) -> Iterator["Workspace"]:
        made = [parent for parent in self._folder.parents if not parent.exists()]
        with file_access("write", self.output.path):
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                self._check_same_run()
                keep, resumes = False, self.progress.exists() and self._has_progress()
                try:
                    self._start()
                    yield self
                except BaseException as error:
                    keep = (resumes or _can_pass(error)) and self._has_progress()
                    if keep and isinstance(error, OSError) and not isinstance(error, AnyquantError):
                        cause = f"{error.strerror}; the same command goes on from here"
                        raise OSError(error.errno, cause) from error
                    raise
                finally:
                    # What an interrupted swap has not put back is the user's.
                    if not keep and not self._old.exists():
                        shutil.rmtree(self._folder, ignore_errors=True)
                        with suppress(OSError):
                            for parent in made:
                                parent.rmdir()

    def publish(self) -> None:
        """Move the output into its place, after any files that were made beside it."""
        if self._source and source_state(self._source.path) != self._state:
            raise CheckpointError(f"{self._source.name} changed while it was read; run it again")
        flush(self.new.parent)
        self.output.check()
        beside = [path for path in self.new.parent.iterdir() if path != self.new]
        for path in beside:
            Output(self._target.with_name(path.name), self.output.force, path.is_file()).check()
        if self._target.is_dir() or (beside and self._target.exists()):
            self._target.rename(self._old)
        try:
            for path in [*beside, self.new]:
                path.replace(self._target.with_name(path.name))
        finally:
            self._settle_swap()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        lock = FileLock(self._folder / "lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise FileAccessError(
                f"another run is writing {self.output.path}; wait for it, or name another output"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def _check_same_run(self) -> None:
        if self.output.force or self.progress.exists() or not self._has_progress():
            return
        try:
            earlier = _flat(json.loads(self._record.read_bytes()))
        except (OSError, ValueError):
            return
        now = _flat(json.loads(self._text))
        changed = sorted(key for key in earlier.keys() | now if earlier.get(key) != now.get(key))
        raise OutputExistsError(
            f"an unfinished run on {self.output.path} differs in: {', '.join(changed[:5])}; "
            "repeat that run to finish it, or pass --force (force=True) to start again"
        )

    def _start(self) -> None:
        self._settle_swap()
        self.output.check()  # another run may have finished meanwhile
        for path in self._folder.iterdir():
            if path.is_dir() and path != self.progress:
                shutil.rmtree(path)
        if not self.progress.exists():
            self._record.write_text(self._text, encoding="utf-8")
            self.progress.mkdir()
        self.new.parent.mkdir()

    def _has_progress(self) -> bool:
        return any(path.stat().st_size for path in self._folder.glob("*/*.done"))

    def _settle_swap(self) -> None:
        """Undo or complete the replacing of an output. A folder keeps what is not of the model."""
        if not self._old.exists():
            return
        if not self._target.exists():
            self._old.rename(self._target)
        elif self._old.is_file():
            self._old.unlink()
        else:
            for entry in list(self._old.iterdir()):
                there = self._target / entry.name
                if not files.is_model_file(entry) and not os.path.lexists(there):
                    entry.rename(there)
            shutil.rmtree(self._old)


def _can_pass(error: BaseException) -> bool:
    """Whether the same command might get further: not so after bad data or bad options."""
    return isinstance(error, OSError) or not isinstance(error, AnyquantError)


def _flat(identity: Any) -> dict[str, Any]:
    parts = identity.items() if isinstance(identity, dict) else ()
    return {f"{part} {key}": value for part, values in parts for key, value in values.items()}
