"""What only some exporters can do. An exporter has an ability if it has that ability's members."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from anyquant.common.arrays import Array
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.evaluation.loss import MeasuredLoss
from anyquant_plugins.models.frameworks.adapter import ModelAdapter


@runtime_checkable
class HasMixtures(Protocol):
    mixtures: Mapping[str, str]
    """The main scheme of each mixture, by a name in lower case that can be given as the scheme."""


@runtime_checkable
class HasMixtureMethod(Protocol):
    def mixture_method(self, has_importances: bool) -> str | None:
        """Return the default method for a mixture without calibration, or None for the usual."""


@runtime_checkable
class ReadsImportances(Protocol):
    def read_importances(self, plan: Plan) -> Mapping[str, Array]:
        """Return the importance of each tensor's columns, from ``plan.importance_file``."""


@runtime_checkable
class SplitsFiles(Protocol):
    splits_files: bool
    """Whether a single file can be written in parts, if ``plan.splits_file``."""


@runtime_checkable
class RenamesTensors(Protocol):
    def as_source(self, output: Checkpoint, source: Checkpoint) -> Checkpoint | None:
        """Return an output under its source's tensor names, or None if they are the same.

        ``source.roles`` has the role of every tensor.
        """


@runtime_checkable
class CalibratesActivations(Protocol):
    default_activations: str
    """The scheme that the exporter calibrates on ``plan.samples`` if the user names none."""


@runtime_checkable
class MeasuresLoss(Protocol):
    def written_loss(self, plan: Plan, path: Path) -> MeasuredLoss | str:
        """Return the loss on the ``plan.samples`` that were kept aside, or why there is none."""


@runtime_checkable
class CarriesFiles(Protocol):
    def files_beside(self, plan: Plan, output: Path) -> tuple[dict[str, Path], list[str]]:
        """Return the files to copy beside a single file, by their new names, and notices.

        Leave out any name that is taken there, since ``--force`` would replace that file.
        """


@runtime_checkable
class WritesGraphs(Protocol):
    def write_traced(self, model: ModelAdapter, example: Any, path: Path) -> list[str]:
        """Create ``path`` from the graph that a model runs on ``example``, and return notices."""


def mixtures_of(exporter: object) -> Mapping[str, str]:
    return exporter.mixtures if isinstance(exporter, HasMixtures) else {}
