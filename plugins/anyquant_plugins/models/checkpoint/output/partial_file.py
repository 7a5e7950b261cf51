"""An output file that is being filled, and the journal of the tensors that are safely in it."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anyquant.storage.growing_files import grow
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.compute.pipeline import OutcomeSummary
from anyquant_plugins.models.checkpoint.plan.job import digest

_SECONDS_BETWEEN_COMMITS = 0.5


class PartialFile:
    """A file being filled. It gets its header and name last, so it is never loaded half done."""

    def __init__(self, folder: Path, layout: FileLayout) -> None:
        assert isinstance(layout.head, bytes)
        name = digest(layout.head + ascii(layout.spans).encode())
        self.layout, self.path = layout, folder / f"{name}.data"
        self._journal = folder / f"{name}.done"

    def prepare(self) -> None:
        """Create the file with an empty journal, unless an earlier run left it at its full size."""
        if not self._is_there():
            self._journal.unlink(missing_ok=True)
            with self.path.open("wb") as file:
                grow(file, self.layout.size)

    def _is_there(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == self.layout.size

    def done(self) -> dict[str, OutcomeSummary]:
        """Return the record of each tensor that the journal lists as written."""
        records = {}
        if self._is_there() and self._journal.exists():
            for line in self._journal.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # A crash can cut a line short.
                    records.update({key: OutcomeSummary(*rest) for key, *rest in json.loads(line)})
        return records

    @contextmanager
    def filling(self) -> Iterator[tuple[BinaryIO, "Journal"]]:
        with self.path.open("r+b") as file, self._journal.open("ab", buffering=0) as lines:
            journal = Journal(file, lines)
            try:
                yield file, journal
            finally:
                journal.close()

    def finish(self, path: Path) -> None:
        """Write the header and link the file to ``path``. Unlike a move, this survives a crash."""
        with self.path.open("r+b") as file:
            self.layout.write_head(file)
        try:
            path.hardlink_to(self.path)
        except OSError:  # The file system has no hard links.
            shutil.move(self.path, path)


class Journal:
    """Records each tensor once its bytes are on disk. A thread syncs, so writing does not wait."""

    def __init__(self, file: BinaryIO, lines: BinaryIO) -> None:
        self._file, self._lines = file, lines
        self._pool = ThreadPoolExecutor(1, "anyquant-journal")
        self._waiting: list[tuple[str, float | None, bool, str]] = []
        self._commit: Future[None] | None = None
        self._due = 0.0

    def tick(self) -> None:
        """Start a commit if one is due. Regular syncing also keeps dirty pages from piling up."""
        if time.monotonic() >= self._due and (self._commit is None or self._commit.done()):
            self._start_commit()

    def add(self, name: str, record: OutcomeSummary) -> None:
        self._waiting.append((name, *record))

    def close(self) -> None:
        with self._pool:
            self._start_commit().result()

    def _start_commit(self) -> Future[None]:
        if self._commit is not None:
            self._commit.result()
        self._file.flush()
        records, self._waiting = self._waiting, []
        self._due = time.monotonic() + _SECONDS_BETWEEN_COMMITS
        self._commit = self._pool.submit(self._write, records)
        return self._commit

    def _write(self, records: list[tuple[str, float | None, bool, str]]) -> None:
        os.fsync(self._file.fileno())
        if records:
            self._lines.write(b"\n" + json.dumps(records).encode())
