"""The hidden folder in which one run at a time prepares an output, and a later run resumes it."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from anyquant.errors import (
    AnyquantError,
    CheckpointError,
    FileAccessError,
    OutputExistsError,
    file_access,
)
from anyquant_plugins.models.checkpoint.output.swap import Swap
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.plan.job import digest, source_state
from anyquant_plugins.models.checkpoint.sources.source import Source

# A run writes these names, and the operating system may add hidden ones.
_OWN_NAMES = re.compile(r"lock|run\.json|stale\.json|swapping|new|committed|[0-9a-f]{24}|\..*")


class Workspace:
    """A locked working folder. Only a run with the same ``source`` and ``options`` resumes it.

    Attributes:
        progress: the folder of the partial results that a later run can reuse. It is named by a
            hash of the source's state and the options, so that a worker that outlives its run
            cannot write into another run's folder.
        new: the path at which the finished output is assembled, under its final name.
    """

    def __init__(
        self, output: Output, source: Source | None = None, options: dict[str, Any] | None = None
    ) -> None:
        from importlib.metadata import version  # This import is slow, so it is deferred.

        self.output, self._source = output, source
        self._state = {} if source is None else source_state(source)
        identity = {
            "option": options or {},
            "source file": self._state,
            "anyquant": {"version": version("anyquant")},
        }
        self._folder = output.workspace
        self._identity = json.dumps(identity, sort_keys=True)
        self._identity_file = self._folder / "run.json"
        self.progress = self._folder / digest(self._identity.encode())
        self.swap = Swap(output, self._folder)
        self.new = self.swap.new

    def check(self) -> None:
        """Raise if this run could not start now."""
        self._check_is_ours()
        if (self._folder / "lock").exists():
            with self._locked():
                self._check_same_run()

    @contextmanager
    def entered(self) -> Iterator["Workspace"]:
        """Lock and prepare the folder. Afterwards remove it, unless a later run can resume."""
        made = [parent for parent in self._folder.parents if not parent.exists()]
        with file_access("write", self.output.path), ExitStack() as after_unlocking:
            self._check_is_ours()
            self._folder.mkdir(parents=True, exist_ok=True)
            with self._locked():
                self.swap.finish()
                self._check_same_run()
                keep, resumes = False, self.progress.exists() and self._has_progress()
                try:
                    self._start()
                    yield self
                except BaseException as error:
                    keep = (resumes or _is_retryable(error)) and self._has_progress()
                    if keep and isinstance(error, OSError) and not isinstance(error, AnyquantError):
                        cause = f"{error.strerror}; repeat the command to resume"
                        raise OSError(error.errno, cause) from error
                    raise
                finally:
                    if not keep and not self.swap.is_committed:
                        with suppress(OSError):
                            after_unlocking.callback(self._remove, self._empty(), made)

    def publish(self) -> list[str]:
        """Move the output into its place, and return notices about the files that stay there."""
        if self._source and source_state(self._source) != self._state:
            raise CheckpointError(f"{self._source.name} changed while it was read; run it again")
        self.output.check()
        notices = self.swap.commit()
        self.swap.finish()
        return notices

    def _locked(self) -> AbstractContextManager[object]:
        from filelock import FileLock, Timeout

        try:
            return FileLock(self._folder / "lock", timeout=0).acquire()
        except Timeout:
            raise FileAccessError(
                f"another run is writing {self.output.path}; wait for it, or name another output"
            ) from None

    def _check_is_ours(self) -> None:
        """Raise if the folder, which a run removes, holds something that no run puts there."""
        for path in self._folder.glob("*"):
            if not _OWN_NAMES.fullmatch(path.name):
                raise OutputExistsError(
                    f"{path} is in the way, and may be your only copy of an earlier output; take "
                    f"what you need from it, and remove {self._folder}"
                )

    def _check_same_run(self) -> None:
        if self.output.force or self.progress.exists() or not self._has_progress():
            return
        try:
            earlier = _flat(json.loads(self._identity_file.read_bytes()))
        except (OSError, ValueError):
            return
        now = _flat(json.loads(self._identity))
        changed = sorted(key for key in earlier.keys() | now if earlier.get(key) != now.get(key))
        if changed:
            raise OutputExistsError(
                f"an unfinished run on {self.output.path} differs in: {', '.join(changed[:5])}; "
                "repeat that run to finish it, or pass --force (force=True) to start again"
            )

    def _start(self) -> None:
        if not self._is_same_run():  # Only the run that began a swap may replace what it left.
            self.output.swap_marker.unlink(missing_ok=True)
        self.output.check()  # Another run may have finished meanwhile.
        self._clear(keep_progress=True)
        self._identity_file.write_text(self._identity, encoding="utf-8")
        self.progress.mkdir(exist_ok=True)
        self.swap.staging.mkdir()

    def _is_same_run(self) -> bool:
        path = self._identity_file
        return path.exists() and path.read_bytes() == self._identity.encode()

    def _clear(self, keep_progress: bool) -> None:
        for path in self._folder.iterdir():
            if path.is_dir() and not (keep_progress and path == self.progress):
                shutil.rmtree(path)

    def _empty(self) -> list[Path]:
        """Remove what the folder holds, and return the files that cannot go while they are open."""
        self._clear(keep_progress=False)
        refused = []
        # The lock goes last, as another run can start once it is gone.
        for path in sorted(self._folder.iterdir(), key=lambda path: path.name == "lock"):
            try:
                path.unlink()
            except OSError:
                refused.append(path)
        return refused

    def _remove(self, refused: list[Path], parents: list[Path]) -> None:
        """Remove the unlocked folder. On Windows, a lock that another run has opened stays."""
        with suppress(OSError):
            for path in refused:
                path.unlink(missing_ok=True)
            for folder in (self._folder, *parents):
                folder.rmdir()

    def _has_progress(self) -> bool:
        return any(path.stat().st_size for path in self._folder.glob("*/*.done"))


def _is_retryable(error: BaseException) -> bool:
    """Return whether repeating the command might succeed, unlike after bad data or options."""
    return isinstance(error, OSError) or not isinstance(error, AnyquantError)


def _flat(identity: Any) -> dict[str, Any]:
    parts = identity.items() if isinstance(identity, dict) else ()
    return {f"{part} {key}": value for part, values in parts for key, value in values.items()}
