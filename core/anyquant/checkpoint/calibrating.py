"""Quantizing a checkpoint's layers by running its model, with the results kept on disk."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anyquant.arrays import Array, namespace
from anyquant.checkpoint.data_free import Values
from anyquant.checkpoint.exporter import Exporter, Plan
from anyquant.checkpoint.language_model import LanguageModel, Tokens, load_model
from anyquant.checkpoint.planning import reviewed, transposed, with_scale_dtype
from anyquant.checkpoint.request import CalibrationRequest
from anyquant.checkpoint.roles import module_name
from anyquant.checkpoint.source import open_checkpoint
from anyquant.checkpoint.windows import windows_of
from anyquant.dispatch.selection import host, resolve_dtype
from anyquant.errors import CheckpointError, PluginError
from anyquant.model.budget import allocate
from anyquant.model.calibration import Calibrated, calibrate, check_method
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.storage.saving import save
from anyquant.tensor import QuantizedTensor


def calibrated_values(
    draft: Plan,
    exporter: Exporter,
    request: CalibrationRequest,
    method: str,
    options: dict[str, Any],
    device: Any,
    folder: Path,
    progress: Callable[[str, int, int], None] | None,
) -> tuple[Plan, Values]:
    """The final plan and its tensors, which wait in the new ``folder``."""
    model = load_model(draft.checkpoint, device)
    _check_layers(draft, model)
    run = _Run(draft, model, windows_of(request.corpus, model, request.samples, request.seq_len))
    if request.bits is not None:
        run.meet_budget(request.bits)
    run.plan = reviewed(run.plan, exporter)
    static = draft.activations is not None and draft.activations.per_tensor
    if check_method(method, options, True) is None and not static and request.bits is None:
        run.plan.notices.append(f"The method {method} uses no data, so calibration had no effect.")
    return run.plan, run.finish(method, options, request.observer, folder, progress)


def _check_layers(plan: Plan, model: LanguageModel) -> None:
    for info in plan.quantized:
        assert info.scheme is not None
        if info.name not in model.layers:
            raise CheckpointError(
                f"{info.name} is no linear layer or embedding of the model that is run, so it "
                "cannot be calibrated; pass it to --ignore"
            )
        nested = any(part and not part.per_tensor for part in info.scheme.parts.values())
        if nested and model.layers[info.name].transposed:
            raise CheckpointError(
                f"{info.name} is stored transposed, which calibration cannot do with the nested "
                f"blocks of {info.scheme}; choose a scheme with plain scales"
            )


class _Run:
    """Speaks of tensors to the plan, and of modules to the calibration."""

    def __init__(self, plan: Plan, model: LanguageModel, windows: list[Tokens]) -> None:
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
        self,
        method: str,
        options: dict[str, Any],
        observer: str,
        folder: Path,
        progress: Callable[[str, int, int], None] | None,
    ) -> Values:
        """Calibrate into the new ``folder``, adding to the plan's notices."""
        plan, files = self.plan, dict[str, Path]()
        infos, inputs = {info.name: info for info in plan.tensors}, plan.activations
        if inputs is not None and inputs.per_tensor:  # runtimes cast the scale to the model's dtype
            inputs = with_scale_dtype(inputs, plan.quantized[0].dtype)
        folder.mkdir()
        results = calibrate(
            self._runner, self._schemes(), method, options, inputs, observer, plan.notices, progress
        )
        for number, result in enumerate(results):
            if isinstance(result, Calibrated):
                values = self._layer_values(result, infos)
            else:
                name = self._model.tensors[result.name]
                values = {name: _as_planned(result.values, infos[name])}
            path = folder / f"{number}.safetensors"
            save(path, values)
            files.update(dict.fromkeys(values, path))

        def value_of(info: TensorInfo) -> tuple[Array | QuantizedTensor, None]:
            if info.name in files:
                return open_checkpoint(files[info.name]).read(info.name), None
            if info.scheme is not None or info.name not in plan.checkpoint.tensors:
                raise PluginError(f"calibration gave no result for {info.name}")
            return plan.checkpoint.read(info.name), None

        return value_of

    def _schemes(self) -> dict[str, Scheme]:
        return {
            self._model.layers[info.name].module: self._turned(info.name, info.scheme)
            for info in self.plan.tensors
            if info.scheme is not None
        }

    def _turned(self, tensor: str, scheme: Scheme) -> Scheme:
        return transposed(scheme) if self._model.layers[tensor].transposed else scheme

    def _layer_values(self, result: Calibrated, infos: dict[str, TensorInfo]) -> dict[str, Any]:
        info, weight = infos[self._tensors[result.name]], result.weight
        if self._model.layers[info.name].transposed:
            params = weight.params and weight.params.map(_transpose)
            weight = QuantizedTensor.from_codes(weight.codes.T, transposed(weight.scheme), params)
        values = {info.name: dataclasses.replace(weight, dtype=info.dtype)}
        for part in ("scale", "zero_point"):
            name = f"{module_name(info.name)}.input_{part}"
            if result.inputs is not None and name in infos:
                values[name] = _as_planned(getattr(result.inputs, part), infos[name])
        return values


def _transpose(part: Array) -> Array:
    return part.T if part.ndim == 2 else part


def _as_planned(values: Array, info: TensorInfo) -> Array:
    values = host().adopt(values)
    xp = namespace(values)
    return xp.reshape(xp.astype(values, resolve_dtype(info.dtype, values)), info.shape)
