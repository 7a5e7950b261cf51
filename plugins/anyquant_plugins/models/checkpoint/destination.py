"""The options that say where an output goes and in which format, and the job that they lead to."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyquant.common.options import check_count
from anyquant.common.text_files import user_path
from anyquant.errors import OptionError
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant_plugins.models.checkpoint.exporters.abilities import (
    CalibratesActivations,
    HasMixtureMethod,
    SplitsFiles,
    mixtures_of,
)
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.plan.calibration_request import (
    CalibrationRequest,
    DataOptions,
)
from anyquant_plugins.models.checkpoint.plan.format_choice import (
    OWN_FORMAT,
    check_format,
    named_format,
    named_mixture,
)
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import SHARD_BYTES
from anyquant_plugins.models.checkpoint.plan.runtime_choice import check_runtime, runtime_and_format
from anyquant_plugins.models.checkpoint.size_budget.choice import check_sizable
from anyquant_plugins.models.policy.settings import AnyScheme, Settings


@dataclass(frozen=True)
class Destination:
    """An output. Its ``format`` and ``exporter`` are None if they will be chosen for the model."""

    output: Output
    format: str | None
    exporter: Exporter | None
    shard_size: int
    splits_file: bool
    runtime: str | None = None

    @classmethod
    def parse(
        cls,
        path: str | os.PathLike[str],
        format: str | None,
        shard_size: int | None,
        force: bool,
        runtime: str | None = None,
    ) -> "Destination":
        if shard_size is not None:
            check_count("shard_size", shard_size)
        format = named_format(Path(path), format)
        if runtime is not None:
            runtime, format = runtime_and_format(runtime, format, Path(path))
        exporter = None if format is None else registry().get("exporters", format)
        output = Output.of(path, force, exporter and exporter.suffix)
        can_split = isinstance(exporter, SplitsFiles) and exporter.splits_files
        if shard_size not in (None, SHARD_BYTES) and output.as_file and not can_split:
            raise OptionError(f"{output.path} is one file, so a shard size does not apply")
        splits_file = can_split and shard_size is not None
        return cls(output, format, exporter, int(shard_size or SHARD_BYTES), splits_file, runtime)

    def main_scheme(self, scheme: AnyScheme | None) -> AnyScheme | None:
        """Return the user's scheme, or else the format's. A mixture stands for its main scheme."""
        named = self._or_default(scheme)
        mixture = named_mixture(named, self.exporter)
        return mixtures_of(self.exporter)[mixture] if mixture else named

    def activations(self, given: str | Scheme | None, data: DataOptions) -> str | Scheme | None:
        """Return the user's scheme of the activations, or else the one that data implies."""
        is_implied = given is None and data.calibration is not None
        if is_implied and isinstance(self.exporter, CalibratesActivations):
            return self.exporter.default_activations
        return given

    def _or_default(self, scheme: AnyScheme | None) -> AnyScheme | None:
        return self.exporter.default_scheme if self.exporter and scheme is None else scheme

    def job(
        self,
        scheme: AnyScheme | None,
        settings: Settings,
        data: DataOptions,
        backend: str | None,
        device: Any,
    ) -> Job:
        """Choose the method, and check the groups of options against each other.

        ``scheme`` is the user's own argument, and ``settings`` has its ``main_scheme``.
        """
        exporter, is_chosen = self.exporter, settings.budget.chooses_schemes
        request = data.request(exporter, settings)
        runs_model = isinstance(request, CalibrationRequest)
        if runs_model and backend is not None and str(backend).lower() != "torch":
            raise OptionError(
                f"calibration computes in Torch, where the model runs, and not in {backend}; "
                "drop --backend, as --device alone chooses the device"
            )
        # A size or a loss chooses every tensor's scheme, so the default mixture does not apply.
        mixture = named_mixture(scheme if is_chosen else self._or_default(scheme), exporter)
        method = None
        if mixture and request is None and isinstance(exporter, HasMixtureMethod):
            method = exporter.mixture_method(data.imatrix is not None)
        settings = replace(settings.with_method(runs_model, method), runtime=self.runtime)
        job = Job(
            format=self.format or OWN_FORMAT,
            as_file=self.output.as_file,
            settings=replace(settings, scheme=None) if scheme is None else settings,
            calibration=request,
            shard_size=self.shard_size,
            splits_file=self.splits_file,
            mixture=mixture,
            importance_file=None if data.imatrix is None else user_path(data.imatrix).absolute(),
            backend=backend,
            device=device,
        )
        if self.format is not None:
            if is_chosen:
                check_sizable(job)
            check_format(self.format, settings, self.output.path)
            check_runtime(settings)
        if request is None:
            settings.check_without_data()
        return job
