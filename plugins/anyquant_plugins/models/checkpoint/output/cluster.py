"""Spreading an output's shards over dask.distributed workers that share a file system."""

import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyquant.common.options import check_count
from anyquant.common.text_files import user_path
from anyquant.dispatch.lookup import use_backend
from anyquant.dispatch.threads import get_num_threads, use_threads
from anyquant.errors import AnyquantWarning, BackendError, FileAccessError, OptionError
from anyquant.registry.entries import registry
from anyquant_plugins.models.checkpoint.compute.data_free import DataFree
from anyquant_plugins.models.checkpoint.output.partial_file import PartialFile
from anyquant_plugins.models.checkpoint.output.writer import Advance, fill
from anyquant_plugins.models.checkpoint.plan.job import Job, source_state
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import make_plan
from anyquant_plugins.models.checkpoint.plan.quantized_source import prepared
from anyquant_plugins.models.checkpoint.sources.opening import read_origins
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.policy.problems import Problems


@dataclass(frozen=True)
class Cluster:
    """A running scheduler's address, or how many local workers to start."""

    scheduler: str | None
    workers: int | None

    def __post_init__(self) -> None:
        if self.scheduler is not None and self.workers is not None:
            raise OptionError("give --scheduler for a running cluster, or --workers to start one")
        if self.workers is not None:
            check_count("workers", self.workers, most=1024)
        try:
            import distributed  # noqa: F401
        except ImportError as error:
            raise BackendError(f"a cluster needs the dask extra: {error}") from error

    def spread(self, job: Job, plan: Plan, files: dict[str, PartialFile], advance: Advance) -> None:
        """Fill each shard in one task, as network file systems can corrupt a shared file."""
        from distributed import KilledWorker, as_completed

        source, sizes = plan.checkpoint.source, {info.name: info.size for info in plan.tensors}
        left = {name: file.layout.spans.keys() - file.done() for name, file in files.items()}
        threads = max(get_num_threads() // self.workers, 1) if self.workers else 1
        # Workers read the files that this process found, so they cannot fetch another revision.
        sent = replace(_in_full(source), merged_from=tuple(map(_in_full, source.merged_from)))
        state = source_state(sent)
        with self._client() as client:
            tasks = {
                client.submit(
                    _fill_shard, job, sent, state, name, file.path, threads, pure=False
                ): name
                for name, file in files.items()
                if left[name]
            }
            advance("", 0)
            for task in as_completed(tasks, loop=client.loop):
                try:
                    task.result()
                except (KilledWorker, CancelledError) as error:
                    raise FileAccessError(
                        f"the cluster could not finish {tasks[task] or 'the file'}: {error}; "
                        "repeat the command to resume"
                    ) from error
                advance(tasks[task], sum(sizes[name] for name in left[tasks[task]]))

    @contextmanager
    def _client(self) -> Iterator[Any]:
        from distributed import Client, LocalCluster

        with ExitStack() as stack:
            address = self.scheduler or stack.enter_context(
                LocalCluster(
                    n_workers=self.workers,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    silence_logs=logging.CRITICAL,
                )
            )
            try:
                client = stack.enter_context(Client(address, set_as_default=False))
            except (OSError, ValueError) as error:
                raise FileAccessError(f"cannot reach the scheduler {address}: {error}") from error
            if not client.nthreads():
                warnings.warn(f"{address} has no workers yet; waiting", AnyquantWarning, 2)
            yield client


def _in_full(source: Source) -> Source:
    """Name a local source by its absolute path, as workers have their own working directory."""
    place = source.path.absolute()
    return Source(str(place) if source.path == user_path(source.name) else source.name, place)


def _fill_shard(
    job: Job, source: Source, state: dict[str, list[int]], name: str, path: Path, threads: int
) -> None:
    """Fill one shard. The worker makes its own plan, so no tensor or header crosses the network."""
    places = [origin.path for origin in source.origins]
    if not all(place.exists() for place in [path, *places]) or source_state(source) != state:
        raise FileAccessError(
            f"a worker does not see the same {', '.join(map(str, places))} and {path.parents[2]}; "
            "the cluster needs shared storage, under the same paths"
        )
    with use_backend(job.backend), use_threads(threads):
        exporter = registry().get("exporters", job.format)
        plan = make_plan(prepared(read_origins(source.origins), job), job, Problems())
        layout = exporter.lay_out(plan, job.as_file).get(name)
        if layout is None or (file := PartialFile(path.parent, layout)).path != path:
            raise BackendError("a worker's plan differs; install the same anyquant on every worker")
        fill(file, plan, exporter, DataFree.of(plan, job), lambda *_: None)
