"""Turns a loss into a recipe, which calibrated attempts then check and correct."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from anyquant_plugins.models.calibration.layer_method import get_layer_method
from anyquant_plugins.models.checkpoint.compute.calibrated import CalibratedRun
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.compute.samples import Split, split_samples
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.size_budget.choice import Sizing, sizing_for
from anyquant_plugins.models.checkpoint.size_budget.losses import (
    GRADIENT_SAMPLES,
    costs_of,
    sensitivities_on,
)
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.evaluation.loss import measure_named
from anyquant_plugins.models.policy.budget import Schemes
from anyquant_plugins.models.policy.loss_goal import FITTED_SHARE, LossGoal

# Sensitivities are measured for each token. An embedding is a mean over tokens, in which some of
# their errors cancel, so it has about this share of the estimated loss.
_POOLED_SHARE = 0.7


@dataclass(frozen=True)
class Goal:
    """A checkpoint's loss goal, with the samples that all its attempts share."""

    sizing: Sizing
    search: LossGoal
    samples: Split

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        job: Job,
        output: Path,
        chooses_format: bool,
        progress: Progress | None,
    ) -> tuple["Goal", list[str]]:
        """Return the goal, and notices."""
        settings = job.settings
        assert job.request is not None
        sizing, notices = sizing_for(checkpoint, job, output, chooses_format)
        model = load_model(checkpoint, job.device)
        samples = split_samples(job.request, model, has_goal=True)
        sensitivities = sensitivities_on(
            model, list(sizing.candidates), samples.fitted[:GRADIENT_SAMPLES]
        )
        costs = costs_of(checkpoint, sizing.candidates, sensitivities, progress)
        factor = _POOLED_SHARE if model.measure == "embeddings" else 1
        factor *= 1 if get_layer_method(settings.method, settings.options) is None else FITTED_SHARE
        max_loss = settings.budget.loss_goal(measure_named(model.measure).good)
        return cls(sizing, LossGoal(sizing.groups, costs, max_loss, factor), samples), notices

    @property
    def first_job(self) -> Job:
        """The job whose recipe is predicted to meet the goal."""
        return self.sizing.job_for(self.search.first_choice)

    def meet(self, calibrate: Callable[[Job, Split], CalibratedRun]) -> CalibratedRun:
        def attempt(schemes: Schemes) -> tuple[float, CalibratedRun]:
            run = calibrate(self.sizing.job_for(schemes), self.samples)
            assert not isinstance(run.loss, str)
            return run.loss.mean, run

        return self.search.meet(attempt)
