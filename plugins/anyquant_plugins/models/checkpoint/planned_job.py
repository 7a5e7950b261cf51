"""Running one job on one checkpoint, as a dry run or for real."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from anyquant.errors import OptionError
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.compute.data_free import DataFree
from anyquant_plugins.models.checkpoint.compute.pipeline import Producer, Progress
from anyquant_plugins.models.checkpoint.exporters.abilities import MeasuresLoss
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.output.cluster import Cluster
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.checkpoint.output.writer import Writer
from anyquant_plugins.models.checkpoint.plan.job import Job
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
        self._plan = self._draft = make_plan(checkpoint, exporter, job, problems)
        usual, notices = len(self._draft.notices), [*checkpoint.notices, *notices]
        if not job.as_file:
            notices += left_out_notices(checkpoint.source)
            notices += ask_runtimes(lambda runtime: runtime.caveats(checkpoint)) or ()
        self._draft.notices.extend(notices)
        self._goal, self._notices = goal, notices
        with problems.noting():
            self._plan = reviewed(self._draft, exporter)
            check_loads(self._plan, job)
        self.loading_notices = self._plan.notices[usual:]
        self._data_free = DataFree.of(self._plan, job)
        if job.request is None:
            self._plan.notices.extend(self._data_free.notices(self._row_multiple))

    @property
    def only_converts(self) -> bool:
        """Whether every selected layer is quantized in the source, so no scales are chosen."""
        stored, layers = self._plan.checkpoint.tensors, self._plan.quantized
        return bool(layers) and all(stored[info.name].scheme for info in layers)

    def preview(self) -> CheckpointReport:
        plan, problems, output = self._plan, self._problems, self._workspace.output
        nbytes = sum(info.nbytes for info in plan.tensors)
        with problems.noting():
            self._workspace.check()
        with problems.noting():
            writer = self._writer()
            nbytes = writer.nbytes
            self._check_room(writer)
        if self._job.settings.budget.bits is not None:
            plan.notices.append("--bits will change the layers' bit widths in the real run.")
        if self._goal is not None:
            plan.notices.append("These schemes are a prediction, which the real run will correct.")
        return report_of(plan, self._job, output, nbytes, {}, problems.messages)

    def carry_out(self, progress: Progress | None) -> CheckpointReport:
        job, workspace = self._job, self._workspace
        producer: Producer = self._data_free
        loss: MeasuredLoss | str | None = None
        with workspace.entered():
            if job.request is not None:
                self._check_room(Writer(self._plan, self._exporter, workspace))
                calibrate = partial(self._calibrated, progress)
                run = self._goal.meet(calibrate) if self._goal else calibrate(job, None)
                job, self._plan, producer, loss = run
                progress = None  # Calibration has already reported all the progress.
            writer = self._writer()
            if job.request is None:
                self._check_room(writer)
            spread = partial(self._cluster.spread, job, self._plan) if self._cluster else None
            records = writer.write(producer, progress, spread)
            if self._plan.samples is not None:
                loss = f"the {job.format} format cannot run its output"
                if isinstance(self._exporter, MeasuresLoss):
                    loss = self._exporter.written_loss(self._plan, workspace.new)
            self._plan.notices.extend(workspace.publish())
        report = report_of(self._plan, job, workspace.output, writer.nbytes, records, [], loss)
        if not job.as_file or len(writer.files) < 2:
            return report
        first = workspace.output.file_named(next(iter(writer.files)))
        notices = (*report.notices, f"It is split into {len(writer.files)} files; open the first.")
        return replace(report, output=str(first), notices=notices)

    def _calibrated(
        self, progress: Progress | None, job: Job, samples: "Split | None"
    ) -> "CalibratedRun":
        from anyquant_plugins.models.checkpoint.compute.calibrated import calibrated

        draft = self._draft
        if self._goal is not None:  # Each attempt has its own recipe.
            draft = make_plan(draft.checkpoint, self._exporter, job, self._problems)
            draft.notices.extend(self._notices)
        return calibrated(draft, job, self._workspace.progress, progress, samples)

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

    def _check_room(self, writer: Writer) -> None:
        needed = 0
        if self._job.request:  # Calibrated layers are kept on disk until the end.
            waiting = sum(path.stat().st_size for path in self._workspace.progress.glob("*.done"))
            source = self._plan.checkpoint
            kept = [*self._plan.quantized, *(source.tensors[name] for name in source.rewritten)]
            needed = max(sum(info.nbytes for info in kept) - waiting, 0)
        writer.check_room(needed)

    def _row_multiple(self, info: TensorInfo) -> int | None:
        if isinstance(self._exporter, StreamingExporter):
            return self._exporter.row_multiple(self._plan, info)
        return None
