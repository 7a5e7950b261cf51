"""Running jobs on one checkpoint, as a dry run or for real."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from anyquant.errors import OptionError
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.compute.data_free import DataFree
from anyquant_plugins.models.checkpoint.compute.pipeline import Producer, Progress, one_of
from anyquant_plugins.models.checkpoint.exporters.abilities import MeasuresLoss
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.finished import finished_report, note_finished
from anyquant_plugins.models.checkpoint.output.cluster import Cluster
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.checkpoint.output.writer import Writer
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.memory_need import check_memory, memory_need
from anyquant_plugins.models.checkpoint.plan.planner import make_plan, reviewed
from anyquant_plugins.models.checkpoint.plan.runtime_choice import check_loads
from anyquant_plugins.models.checkpoint.report import CheckpointReport, report_of
from anyquant_plugins.models.checkpoint.sources.runtime import ask_runtimes
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, left_out_notices
from anyquant_plugins.models.evaluation.loss import MeasuredLoss
from anyquant_plugins.models.policy.problems import Problems

if TYPE_CHECKING:  # A run without data does not import calibration.
    from anyquant_plugins.models.checkpoint.compute.calibrated import CalibratedRun
    from anyquant_plugins.models.checkpoint.compute.samples import Split
    from anyquant_plugins.models.checkpoint.size_budget.goal import Goal


class PlannedJob:
    """Plans and checks a job. ``preview`` then reports on it, and ``carry_out`` writes it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        job: Job,
        output: Output,
        cluster: Cluster | None,
        problems: Problems,
        notices: list[str],
        goal: "Goal | None" = None,
    ) -> None:
        exporter = job.exporter
        self._exporter, self._job, self._cluster, self._problems = exporter, job, cluster, problems
        if cluster and not isinstance(exporter, StreamingExporter):
            raise OptionError(f"{job.format} is written by one process; drop the cluster")
        with problems.noting():
            output.check_apart_from(checkpoint.source)
        self._workspace = Workspace(output, checkpoint.source, job.description())
        self._plan = self._draft = make_plan(checkpoint, job, problems)
        usual, notices = len(self._draft.notices), [*checkpoint.notices, *notices]
        if not job.as_file:
            notices += left_out_notices(checkpoint.source)
            notices += ask_runtimes(lambda runtime: runtime.caveats(checkpoint)) or ()
        self._draft.notices.extend(notices)
        self._goal, self._notices = goal, notices
        with problems.noting():
            self._plan = reviewed(self._draft, exporter)
            check_loads(self._plan, job)
        self._memory = memory_need(self._plan, job)
        with problems.noting():
            check_memory(self._memory)
        self.loading_notices = self._plan.notices[usual:]
        self._data_free = DataFree.of(self._plan, job)
        if job.request is None:
            self._plan.notices.extend(self._data_free.notices(self._row_multiple))

    @property
    def only_converts(self) -> bool:
        """Whether every selected layer is quantized in the source, so no scales are chosen."""
        stored, layers = self._plan.checkpoint.tensors, self._plan.quantized
        return bool(layers) and all(stored[info.name].scheme for info in layers)

    def preview(self, together: Sequence["PlannedJob"]) -> CheckpointReport:
        plan, problems, output = self._plan, self._problems, self._workspace.output
        nbytes = sum(info.nbytes for info in plan.tensors)
        with problems.noting():
            self._workspace.check()
        with problems.noting():
            writer = self._writer()
            nbytes = writer.nbytes
            self._check_room(writer, together)
        if self._memory is not None:
            plan.notices.append(
                f"Calibrating will take about {self._memory / 1e9:.1f} GB of memory."
            )
        if self._job.settings.budget.bits is not None:
            plan.notices.append("--bits will change the layers' bit widths in the real run.")
        if self._goal is not None:
            plan.notices.append("These schemes are a prediction, which the real run will correct.")
        return report_of(plan, self._job, output, nbytes, {}, problems.messages)

    @staticmethod
    def carry_out(
        together: Sequence["PlannedJob"], progress: Progress | None
    ) -> list[CheckpointReport]:
        """Write jobs that differ only in their schemes, and that share their calibration."""
        with ExitStack() as stack:
            # Every workspace stays until the last output is in place, so that the run can resume.
            reports = {
                own: finished_report(stack.enter_context(own._workspace.entered()))
                for own in together
            }
            waiting = [own for own in together if reports[own] is None]
            for own in waiting:
                own._check_room(Writer(own._plan, own._exporter, own._workspace), waiting)
            runs: Sequence[CalibratedRun | None] = [None] * len(waiting)
            if waiting and waiting[0]._job.request is not None:
                runs = PlannedJob._calibrate(waiting, progress)
                progress = None  # Calibration has already reported all the progress.
            for number, (own, run) in enumerate(zip(waiting, runs, strict=True)):
                report, writer = own._write(run, progress and one_of(progress, number, len(runs)))
                reports[own] = report
                if len(together) > 1:
                    note_finished(own._workspace, writer.files, report)
        return list(filter(None, reports.values()))

    def _write(
        self, run: "CalibratedRun | None", progress: Progress | None
    ) -> tuple[CheckpointReport, Writer]:
        job, workspace = self._job, self._workspace
        producer: Producer = self._data_free
        loss: MeasuredLoss | str | None = None
        if run is not None:
            job, self._plan, producer, loss = run
        writer = self._writer()
        spread = partial(self._cluster.spread, job, self._plan) if self._cluster else None
        records = writer.write(producer, progress, spread)
        if self._plan.samples is not None:
            loss = f"the {job.format} format cannot run its output"
            if isinstance(self._exporter, MeasuresLoss):
                loss = self._exporter.written_loss(self._plan, workspace.new)
        self._plan.notices.extend(workspace.publish())
        report = report_of(self._plan, job, workspace.output, writer.nbytes, records, [], loss)
        if not job.as_file or len(writer.files) < 2:
            return report, writer
        first = workspace.output.file_named(next(iter(writer.files)))
        notices = (*report.notices, f"It is split into {len(writer.files)} files; open the first.")
        return replace(report, output=str(first), notices=notices), writer

    @staticmethod
    def _calibrate(
        together: Sequence["PlannedJob"], progress: Progress | None
    ) -> list["CalibratedRun"]:
        from anyquant_plugins.models.checkpoint.compute.calibrated import calibrated

        if (first := together[0])._goal is None:
            drafts = [(own._draft, own._job, own._workspace.progress) for own in together]
            return calibrated(drafts, progress)

        def attempt(job: Job, samples: "Split") -> "CalibratedRun":
            draft = make_plan(first._draft.checkpoint, job, first._problems)
            draft.notices.extend(first._notices)
            return calibrated([(draft, job, first._workspace.progress)], progress, samples)[0]

        return [first._goal.meet(attempt)]

    def _writer(self) -> Writer:
        writer, notices = Writer(self._plan, self._exporter, self._workspace), self._plan.notices
        if writer.resumed:
            done = f"{len(writer.resumed)} of {len(self._plan.tensors)} tensors"
            notices.append(f"An interrupted run had written {done}, which are kept.")
        if self._cluster and len(writer.files) < (self._cluster.workers or 2):
            remedy = "" if self._job.as_file else "; a smaller --shard-size gives more"
            shards = f"this output has {len(writer.files)}"
            notices.append(f"Each worker takes whole shards, and {shards}{remedy}.")
        return writer

    def _check_room(self, writer: Writer, together: Sequence["PlannedJob"]) -> None:
        """Calibrated layers are kept on disk until their output is written, in about its size."""
        stored = [own for own in together if own is not self or self._job.request]
        writer.check_room(sum(own._bytes_to_store for own in stored))

    @property
    def _bytes_to_store(self) -> int:
        waiting = sum(path.stat().st_size for path in self._workspace.progress.glob("*.done"))
        source = self._plan.checkpoint
        kept = [*self._plan.quantized, *(source.tensors[name] for name in source.rewritten)]
        return max(sum(info.nbytes for info in kept) - waiting, 0)

    def _row_multiple(self, info: TensorInfo) -> int | None:
        if isinstance(self._exporter, StreamingExporter):
            return self._exporter.row_multiple(self._plan, info)
        return None
