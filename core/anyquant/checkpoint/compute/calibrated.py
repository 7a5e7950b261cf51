"""Quantizing a checkpoint's layers by running its model, with the results kept on disk."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from anyquant.checkpoint.compute.data_free import DataFree
from anyquant.checkpoint.compute.pipeline import Outcome, Piece, Producer
from anyquant.checkpoint.compute.result_store import Notebook
from anyquant.checkpoint.exporters.exporter import Exporter, Plan
from anyquant.checkpoint.output.writer import Progress
from anyquant.checkpoint.plan.calibration_request import CalibrationRequest
from anyquant.checkpoint.plan.job import Job
from anyquant.checkpoint.plan.planner import reviewed, with_scale_dtype
from anyquant.checkpoint.sources.language_model import LanguageModel, Tokens, load_model
from anyquant.checkpoint.sources.windows import windows_of
from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.selection import host, resolve_dtype
from anyquant.errors import CheckpointError, PluginError
from anyquant.models.calibration.budget import allocate
from anyquant.models.calibration.driver import Calibrated, Memory, Rescaled, calibrate, check_method
from anyquant.models.calibration.runner import Group
from anyquant.models.conventions import module_name
from anyquant.ops.transposition import transpose, transposed
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor


def calibrated(
    draft: Plan, exporter: Exporter, job: Job, folder: Path, progress: Progress | None
) -> tuple[Plan, Producer]:
    """The final plan and its tensors, which wait in ``folder`` beside those of an earlier run."""
    request, method = job.calibration, str(job.method)
    assert isinstance(request, CalibrationRequest)
    model = load_model(draft.checkpoint, job.device)
    _check_layers(draft, model)
    windows = windows_of(request.corpus, model, request.samples, request.seq_len)
    run = _Run(draft, model, windows, Notebook(folder))
    if request.bits is not None:
        run.meet_budget(request.bits)
    run.plan = reviewed(run.plan, exporter)
    static = draft.activations is not None and draft.activations.per_tensor
    if check_method(method, job.options, True) is None and not static and request.bits is None:
        run.plan.notices.append(f"The method {method} uses no data, so calibration had no effect.")
    return run.plan, run.finish(method, job.options, request.observer, progress)


def _is_turned(plan: Plan, model: LanguageModel, tensor: str) -> bool:
    """Whether a tensor is planned as (in, out), the reverse of what calibration works on."""
    return model.layers[tensor].transposed and tensor not in plan.transposed


def _check_layers(plan: Plan, model: LanguageModel) -> None:
    for info in plan.quantized:
        assert info.scheme is not None
        if info.name not in model.layers:
            raise CheckpointError(
                f"{info.name} is no linear layer or embedding of the model that is run, so it "
                "cannot be calibrated; pass it to --ignore"
            )
        nested = any(part and not part.per_tensor for part in info.scheme.parts.values())
        if nested and _is_turned(plan, model, info.name):
            raise CheckpointError(
                f"{info.name} is stored transposed, which calibration cannot do with the nested "
                f"blocks of {info.scheme}; choose a scheme with plain scales"
            )


class _Run(Memory):
    """Speaks of tensors to the plan, and of modules to the calibration."""

    def __init__(
        self, plan: Plan, model: LanguageModel, windows: list[Tokens], notebook: Notebook
    ) -> None:
        self._notebook = notebook
        self.plan, self._model, self._runner = plan, model, model.runner(windows)
        self._tensors = {model.layers[info.name].module: info.name for info in plan.quantized}

    def meet_budget(self, bits: float) -> None:
        chosen = allocate(self._runner, self._schemes(), bits)
        stored = {
            name: self._turned(name, chosen[module]) for module, name in self._tensors.items()
        }
        tensors = [dataclasses.replace(i, scheme=stored.get(i.name)) for i in self.plan.tensors]
        self.plan = dataclasses.replace(self.plan, tensors=tensors)

    def finish(
        self, method: str, options: dict[str, Any], observer: str, progress: Progress | None
    ) -> Producer:
        """Calibrate into the notebook, adding to the plan's notices."""
        plan, notebook, pages, notices = self.plan, self._notebook, dict[str, str](), list[str]()
        infos, inputs = {info.name: info for info in plan.tensors}, plan.activations
        if inputs is not None and inputs.per_tensor:  # runtimes cast the scale to the model's dtype
            inputs = with_scale_dtype(inputs, plan.quantized[0].dtype)
        resumed = sum(map(notebook.has, self._tensors.values()))
        for result in calibrate(
            self._runner,
            self._schemes(),
            method,
            options,
            inputs,
            observer,
            notices,
            progress,
            self,
        ):
            notebook.keep_notices(notices)
            if isinstance(result, Rescaled):
                name = self._model.tensors[result.name]
                notebook.write(name, {name: _as_planned(result.values, infos[name])})
                pages[name] = name
                continue
            name = self._tensors[result.name]
            if not notebook.has(name):
                notebook.write(name, self._layer_values(result, infos))
            pages.update(dict.fromkeys([name, *_input_params(name, infos).values()], name))
        plan.notices.extend(notebook.keep_notices(notices))
        if resumed:
            plan.notices.append(
                f"An interrupted run had calibrated {resumed} layers, which are kept."
            )
        untouched = DataFree(plan, None, {}, None)

        def pieces(info: TensorInfo, multiple: int | None) -> Iterable[Piece]:
            if info.name in pages:
                read = partial(notebook.read, pages[info.name])
                return [
                    Piece(info, info.size, info.name, read, lambda v: (v[info.name], Outcome()))
                ]
            if info.scheme is not None or info.name not in plan.checkpoint.tensors:
                raise PluginError(f"calibration gave no result for {info.name}")
            return untouched(info, multiple)

        return pieces

    def factors(self, group: Group, choose: Callable[[], Array | None]) -> Array | None:
        page = f"factors of {group}"
        if not self._notebook.has(page):
            found = choose()
            self._notebook.write(page, {} if found is None else {"factors": found})
            return found
        return self._notebook.read(page).get("factors")

    def weight(self, name: str) -> QuantizedTensor | None:
        tensor = self._tensors[name]
        if not self._notebook.has(tensor):
            return None
        q = self._notebook.read(tensor)[tensor]
        return transpose(q) if _is_turned(self.plan, self._model, tensor) else q

    def _schemes(self) -> dict[str, Scheme]:
        return {
            self._model.layers[info.name].module: self._turned(info.name, info.scheme)
            for info in self.plan.tensors
            if info.scheme is not None
        }

    def _turned(self, tensor: str, scheme: Scheme) -> Scheme:
        return transposed(scheme) if _is_turned(self.plan, self._model, tensor) else scheme

    def _layer_values(self, result: Calibrated, infos: dict[str, TensorInfo]) -> dict[str, Any]:
        info, weight = infos[self._tensors[result.name]], result.weight
        if _is_turned(self.plan, self._model, info.name):
            weight = transpose(weight)
        values = {info.name: dataclasses.replace(weight, dtype=info.dtype)}
        for part, name in _input_params(info.name, infos).items():
            values[name] = _as_planned(getattr(result.inputs, part), infos[name])
        return values


def _input_params(tensor: str, infos: dict[str, TensorInfo]) -> dict[str, str]:
    names = {part: f"{module_name(tensor)}.input_{part}" for part in ("scale", "zero_point")}
    return {part: name for part, name in names.items() if name in infos}


def _as_planned(values: Array, info: TensorInfo) -> Array:
    values = host().adopt(values)
    xp = namespace(values)
    return xp.reshape(xp.astype(values, resolve_dtype(info.dtype, values)), info.shape)
