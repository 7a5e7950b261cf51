"""Shares a calibration among several processes. Only the first one plans and writes."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from anyquant.dispatch.lookup import use_backend
from anyquant_plugins.models.calibration.driver import Turn
from anyquant_plugins.models.calibration.memory import Memory
from anyquant_plugins.models.calibration.ranks import Ranks
from anyquant_plugins.models.calibration.turns import calibrate_in_turns
from anyquant_plugins.models.checkpoint.compute.rewritten import computed_once, rewritten
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.quantized_source import prepared
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.opening import read_origins
from anyquant_plugins.models.checkpoint.sources.source import Source


class Task(NamedTuple):
    """What the other ranks need to join a calibration. They read the first one's files."""

    source: Source
    job: Job
    folder: Path
    samples: list[Any]
    turns: Sequence[Turn]

    def announce(self, ranks: Ranks) -> None:
        turns = [turn._replace(notices=[], memory=Memory()) for turn in self.turns]
        ranks.first(lambda: self._replace(turns=turns))


def follow(ranks: Ranks) -> None:
    """Join each calibration that the first rank announces, until it announces None."""
    task: Task | None
    while (task := ranks.gather(None)[0]) is not None:
        with use_backend(task.job.backend):
            checkpoint = prepared(read_origins(task.source.origins), task.job)
            if task.job.settings.chain.before:
                checkpoint = computed_once(rewritten(checkpoint, task.job), task.folder)
            runner = load_model(checkpoint, task.job.device).runner(task.samples)
            deque(calibrate_in_turns(runner, task.turns, None, ranks), maxlen=0)
