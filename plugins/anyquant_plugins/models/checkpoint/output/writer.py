"""Writing a plan's tensors, piece by piece, to the files in the workspace."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from anyquant.errors import PluginError
from anyquant.storage.spans import FileLayout, SpanWriter, write_file
from anyquant_plugins.models.checkpoint.compute.pipeline import (
    Outcome,
    OutcomeSummary,
    PieceTask,
    Producer,
    Progress,
    results,
)
from anyquant_plugins.models.checkpoint.exporters.abilities import CarriesFiles
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter, Tensors
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.output.partial_file import PartialFile
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import (
    RECORD_KEY,
    RecordEntry,
    record_metadata,
    record_text,
)
from anyquant_plugins.models.checkpoint.sources.source import copy_files

# This is called with a tensor's name and the number of values that were just finished.
Advance = Callable[[str, int], None]
# This fills the named files by other means, such as the workers of a cluster.
Spread = Callable[[dict[str, PartialFile], Advance], None]


class Writer:
    """Writes a plan. It knows in advance the output's size, and what an earlier run wrote."""

    def __init__(self, plan: Plan, exporter: Exporter, workspace: Workspace) -> None:
        self._plan, self._exporter, self._workspace = plan, exporter, workspace
        self._layouts: dict[str, FileLayout] = {}
        if isinstance(exporter, StreamingExporter):
            self._layouts = exporter.lay_out(plan, workspace.output.as_file)
        self._filled = {
            name: PartialFile(workspace.progress, layout)
            for name, layout in self._layouts.items()
            if layout.spans
        }
        # These files hold the model itself, without its companions.
        self.files = {n: f for n, f in self._filled.items() if not workspace.output.is_companion(n)}
        self.resumed = self._records()
        # This is the size of the weight files. Without a layout, it is an estimate until written.
        self.nbytes = sum(file.layout.size for file in self._filled.values()) or sum(
            info.nbytes for info in plan.tensors
        )

    def check_room(self, spare_bytes: int = 0) -> None:
        """Raise if the output's disk is too full, or files that must stay are in the way."""
        self._workspace.swap.check(self._layouts.keys())
        self._workspace.output.check_space(self._bytes_to_write + spare_bytes)

    @property
    def _bytes_to_write(self) -> int:
        layouts = self._layouts.values()
        spans = {name: own for layout in layouts for name, own in layout.spans.items()}
        written = sum(span.size for name in self.resumed for span in spans[name])
        return self.nbytes - written + sum(layout.size for layout in layouts if not layout.spans)

    def write(
        self, producer: Producer, progress: Progress | None, spread: Spread | None = None
    ) -> dict[str, OutcomeSummary]:
        """Assemble the whole output at ``workspace.new``, and return each tensor's record."""
        total = sum(info.size for info in self._plan.tensors)
        done = sum(info.size for info in self._plan.tensors if info.name in self.resumed)

        def advance(name: str, values: int) -> None:
            nonlocal done
            if progress:
                progress(name, done, total)
            done += values

        if not isinstance(self._exporter, StreamingExporter):
            return self._write_at_once(producer, advance)
        for file in self._filled.values():
            file.prepare()
        if spread is None:
            for file in self._filled.values():
                fill(file, self._plan, self._exporter, producer, advance)
        else:
            spread(self._filled, advance)
        records = self._records()
        if missing := [i.name for i in self._plan.tensors if i.name not in records]:
            raise PluginError(f"{missing[0]!r} was planned but never written")
        blank, filled = self._record_bytes(records)
        for file in self._filled.values():
            assert isinstance(file.layout.head, bytes)
            file.layout = replace(file.layout, head=file.layout.head.replace(blank, filled))
        self._assemble(self._workspace.new)
        return records

    def _record_bytes(self, records: dict[str, OutcomeSummary]) -> tuple[bytes, bytes]:
        """Return the blank that exporters store, and the record that takes its place."""
        companions = (file for name, file in self._filled.items() if name not in self.files)
        apart = {name for file in companions for name in file.layout.spans}
        plan = replace(self._plan, tensors=[i for i in self._plan.tensors if i.name not in apart])
        blank = record_metadata(plan).get(RECORD_KEY, "")
        text = record_text(plan, {name: record.entry for name, record in records.items()})
        return blank.encode(), text.ljust(len(blank)).encode() if blank else b""

    def _records(self) -> dict[str, OutcomeSummary]:
        return dict(chain.from_iterable(file.done().items() for file in self._filled.values()))

    def _assemble(self, path: Path) -> None:
        if not self._workspace.output.as_file:
            path.mkdir()
        for name, file in self._filled.items():
            file.finish(self._workspace.output.file_named(name, path))
        # The side files come last, because the config makes a folder look like a complete model.
        for name, layout in self._layouts.items():
            if name not in self._filled:
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                write_file(path / name, layout, ())

    def _write_at_once(self, producer: Producer, advance: Advance) -> dict[str, OutcomeSummary]:
        records, new = {}, self._workspace.new
        pieces = (piece for info in self._plan.tensors for piece in producer(info, None))

        def tensors(made: Iterator[tuple[PieceTask, Any, Outcome]]) -> Tensors:
            for piece, value, outcome in made:
                advance(piece.info.name, piece.size)
                records[piece.info.name] = outcome.summary
                yield piece.info.name, value

        with closing(results(pieces, lambda _, value: value)) as made:
            as_file = self._workspace.output.as_file
            adjusted = self._exporter.write(self._plan, tensors(made), new, as_file)
        for name in adjusted or ():
            records[name] = records[name]._replace(
                entry=str(RecordEntry("adjusted", math.nan, math.nan))
            )
        if new.is_file() and new.stat().st_size:
            _overwrite(new, *self._record_bytes(records))
        sides = {new / name for name in self._plan.checkpoint.source.carried_files}
        written = (path for path in new.parent.rglob("*") if path.is_file() and path not in sides)
        self.nbytes = sum(path.stat().st_size for path in written)
        if isinstance(self._exporter, CarriesFiles):
            output = self._workspace.output.path.resolve()
            files, notices = self._exporter.files_beside(self._plan, output)
            copy_files(files, new.parent)
            self._plan.notices.extend(notices)
        return records


def _overwrite(path: Path, old: bytes, new: bytes) -> None:
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            start = content.rfind(old)
        if start >= 0:
            file.seek(start)
            file.write(new)


def fill(
    file: PartialFile,
    plan: Plan,
    exporter: StreamingExporter,
    producer: Producer,
    advance: Advance,
) -> None:
    """Write each tensor that the file still lacks."""
    spans, done = file.layout.spans, file.done()
    infos = [info for info in plan.tensors if info.name in spans and info.name not in done]
    pieces = chain.from_iterable(producer(i, exporter.row_multiple(plan, i)) for i in infos)
    with (
        file.filling() as (handle, journal),
        closing(results(pieces, partial(exporter.arrays, plan))) as made,
    ):
        for name, own in groupby(made, lambda result: result[0].info.name):
            writer, total = SpanWriter(handle, name, spans[name]), Outcome()
            for piece, arrays, outcome in own:
                advance(name, piece.size)
                writer.append(arrays)
                total.merge(outcome)
                journal.tick()
            writer.check_full()
            journal.add(name, total.summary)
