"""The adapter through which the toolkit inspects and modifies a ``torch.nn.Module``."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import place
from anyquant.errors import naming, warn_of
from anyquant_backends.torch.internals import parameters_of
from anyquant_plugins.models.frameworks.adapter import (
    Activation,
    LayerInfo,
    ModelAdapter,
    Phase,
    Quantization,
    Simulation,
    Tied,
    Trace,
    common_phase,
)
from anyquant_plugins.models.frameworks.fp8_recipes import Operand
from anyquant_plugins.models.frameworks.torch import layers, projections, survey
from anyquant_plugins.models.frameworks.torch.fp8 import FP8Cast
from anyquant_plugins.models.frameworks.torch.kinds import weight_of
from anyquant_plugins.models.frameworks.torch.onnx_graph import failing_as, record_graph
from anyquant_plugins.models.frameworks.torch.parameters import (
    Stored,
    check_only_layers,
    replace_parameters,
)
from anyquant_plugins.models.frameworks.torch.quantizers import (
    PackedWeight,
    Quantizer,
    Rounder,
)
from anyquant_plugins.models.frameworks.torch.replicas import set_ignored_by_ddp
from anyquant_plugins.models.frameworks.torch.runner import TorchRunner
from anyquant_plugins.models.frameworks.torch.state_loading import (
    aliases_of,
    blank_quantizers,
    completed,
    device_of,
    fill,
    rebuild_unsaved_buffers,
    untied_like,
)
from anyquant_plugins.models.frameworks.torch.stateful import Stateful
from anyquant_plugins.models.frameworks.torch.training_rounder import TrainingRounder
from anyquant_plugins.models.policy.layers import Site

_PHASES = {PackedWeight: Phase.QUANTIZED, TrainingRounder: Phase.QAT, FP8Cast: Phase.FP8}


class TorchAdapter(ModelAdapter):
    def __init__(self, model: nn.Module) -> None:
        self._model, self._module = model, partial(projections.layer_at, model)

    @property
    def phase(self) -> Phase:
        phases = {_PHASES[type(own)] for _, slot, own in self._quantizers() if slot == "weight"}
        is_packed = any(isinstance(module, PackedWeight) for module in self._model.modules())
        return common_phase(phases) or (Phase.QUANTIZED if is_packed else Phase.FLOAT)

    def check_loaded(self) -> None:
        survey.check_loaded(self._model)

    @property
    def has_config(self) -> bool:
        return hasattr(getattr(self._model, "config", None), "save_pretrained")

    def config(self) -> Mapping[str, Any]:
        config: Any = self._model.config
        return dict(config.to_dict())

    def layers(self) -> dict[str, LayerInfo]:
        return survey.find_layers(self._model)

    def other_weights(self) -> list[str]:
        return survey.find_other_weights(self._model)

    def attention(self) -> list[str]:
        return survey.find_attention(self._model)

    def matrix(self, name: str) -> Tensor:
        return layers.float_matrix(self._module(name)).detach()

    def runner(self, batches: Sequence[Any]) -> TorchRunner:
        if batches:
            self._keep_inputs_dense()
        modules = projections.modules_of(self._model).items()
        own = {name: x for name, x in modules if isinstance(x, projections.Projection)}
        return TorchRunner(self._model, batches, projections=own)

    def made_up_batches(self) -> list[Any]:
        # transformers offers token ids even for a model that takes images.
        name, made_up = (getattr(self._model, n, None) for n in ("main_input_name", "dummy_inputs"))
        if not isinstance(made_up, Mapping) or name not in made_up:
            return []
        return [{key: x.to(device_of(self._model)) for key, x in made_up.items()}]

    def watch(
        self, watchers: Mapping[Site, Callable[[Tensor], object]], batches: Sequence[Any]
    ) -> None:
        self._keep_inputs_dense()
        runner = TorchRunner(self._model, batches)
        self._attach({at: _Watcher(own, f"the {at[1]} of {at[0]}") for at, own in watchers.items()})
        try:
            runner.run_all()
        finally:
            for name, slot in watchers:
                layers.detach(self._module(name), slot)
            projections.settle(self._model)

    def install(self, quantization: Quantization) -> None:
        quantizers: dict[Site, nn.Module] = {
            site: Rounder.of(activation, device_of(self._module(site[0])))
            for site, activation in quantization.activations.items()
        }
        for tied, q in quantization.weights.items():
            packed = PackedWeight.holding(q, self.matrix(tied[0]))
            quantizers.update({(name, "weight"): packed for name in tied})
        self._attach(quantizers)
        self._finish()

    def simulate(
        self, weights: Mapping[Tied, Simulation], inputs: Mapping[Site, Simulation]
    ) -> None:
        quantizers = {
            (name, slot): TrainingRounder(plan, self.matrix(name).device, name)
            for (name, slot), plan in inputs.items()
        }
        for tied, plan in weights.items():
            rounder = TrainingRounder(plan, self.matrix(tied[0]).device, tied[0])
            quantizers.update({(name, "weight"): rounder for name in tied})
        self._attach(quantizers)
        set_ignored_by_ddp(self._model, self._training_buffers(), True)
        self._finish()

    def cast_to_fp8(self, names: Sequence[str], operands: dict[str, Operand]) -> None:
        self._attach(
            {
                (name, slot): FP8Cast(operands[slot], name, slot, tuple(self.matrix(name).shape))
                for name in names
                for slot in ("weight", "input", "gradient")
            }
        )
        self._finish()

    def quantization(self) -> Quantization:
        self._check_unsharded()
        owners, activations = defaultdict[nn.Module, list[str]](list), {}
        for name, slot, quantizer in self._quantizers():
            if slot == "weight":
                owners[quantizer].append(name)
            else:
                assert isinstance(quantizer, Rounder)
                activations[name, slot] = quantizer.activation()
        weights = {}
        for quantizer, tied in owners.items():
            with naming(tied[0]):
                if isinstance(quantizer, PackedWeight):
                    weights[tuple(tied)] = quantizer.tensor
                else:
                    assert isinstance(quantizer, TrainingRounder)
                    weights[tuple(tied)] = quantizer.quantize(self.matrix(tied[0]))
        return Quantization(weights, activations)

    def stop_simulating(self) -> None:
        self._check_unsharded()
        set_ignored_by_ddp(self._model, self._training_buffers(), False)
        for name, slot, _ in list(self._quantizers()):
            layers.detach(self._module(name), slot)
        layers.stop_auditing(self._model)
        projections.settle(self._model)

    def state(self) -> dict[str, Tensor]:
        check_only_layers(self._model)
        state = self._model.state_dict()
        for name, module in self._model.named_modules():
            # Layers with one input may share a scale's memory, which a new model's layers do not.
            if isinstance(module, Rounder):
                state |= {key: buffer.clone() for key, buffer in module.named_buffers(name)}
        return {first: state[first] for first, *_ in aliases_of(state)}

    def load_state(self, state: Mapping[str, Array]) -> None:
        state = _in_torch(state)
        survey.check_built(self._model)
        with untied_like(self._model, state):
            self._load_state(state)

    def _load_state(self, state: Mapping[str, Tensor]) -> None:
        quantizers = blank_quantizers(self._model, state)
        rebuild_unsaved_buffers(self._model)
        modules = [projections.adopt(self._model, n) for n, slot in quantizers if slot == "weight"]
        before = [(module, parameters_of(module).copy()) for module in modules]
        self._attach(quantizers)
        try:
            state = completed(state, self._model.state_dict(keep_vars=True))
        except BaseException:
            for module, parameters in before:
                parameters_of(module).clear()
                parameters_of(module).update(parameters)
            self.stop_simulating()
            raise
        fill(self._model, state)
        self._finish()

    def load_checkpoint(self, tensors: Mapping[str, Array | aq.QuantizedTensor]) -> None:
        survey.check_built(self._model)
        own = self._model.state_dict(keep_vars=True)
        packed = {n: q for n, q in tensors.items() if isinstance(q, aq.QuantizedTensor)}
        state = _in_torch({name: x for name, x in tensors.items() if name not in packed})
        for name, q in packed.items():
            # Only shapes are checked here, and a convolution may be stored as a matrix.
            fits = name in own and q.shape in (
                own[name].shape,
                own[name].reshape(*own[name].shape[:1], -1).shape,
            )
            state[name] = own[name] if fits else torch.empty(q.shape, device="meta")
        state = completed(state, own)
        rebuild_unsaved_buffers(self._model)
        fill(self._model, state)
        replace_parameters(self._model, packed)
        self._finish()

    def float_tensors(self) -> dict[str, Tensor]:
        check_only_layers(self._model)
        modules = self._model.named_modules(remove_duplicate=False)
        ours = {name for name, module in modules if isinstance(module, Quantizer)}
        state = self._model.state_dict()
        state = {name: x for name, x in state.items() if name.rpartition(".")[0] not in ours}
        for name, module in self._model.named_modules():
            if isinstance(module, projections.Projection):  # No runtime has such a layer.
                key = f"{name.rpartition('.')[0]}.{module.parameter}".lstrip(".")
                state[key] = module.weight + 0  # The sum is a plain tensor of the decoded values.
        # transformers ties these weights again when it loads the model, so they are not stored.
        retied = getattr(self._model, "all_tied_weights_keys", None) or {}
        for names in aliases_of(state):
            for name in names:
                if retied.get(name) in names:
                    del state[name]
        return state

    def write_config(self, folder: Path) -> None:
        if not hasattr(self._model, "dtype"):
            raise aq.CheckpointError(
                f"{type(self._model).__name__} has a config, but is not a transformers model; "
                "export the transformers model inside it, or use aq.save_model"
            )
        config: Any = copy.deepcopy(self._model.config)
        config.architectures, config.dtype = [type(self._model).__name__], self._model.dtype
        config.save_pretrained(folder)
        if (generation := getattr(self._model, "generation_config", None)) is not None:
            generation.to_json_file(folder / "generation_config.json")

    def trace(self, example: Any, path: Path) -> Trace:
        if find_spec("onnxscript") is None:
            raise aq.BackendError("Torch needs onnxscript for an ONNX graph; install it with pip")
        check_only_layers(self._model)
        quantization = self.quantization()
        problem = "a graph is recorded from a copy of the model, and copy.deepcopy fails"
        with failing_as(aq.CheckpointError, problem):
            plain = copy.deepcopy(self._model)
        TorchAdapter(plain).stop_simulating()
        for tied in quantization.weights:
            decoded = nn.Parameter(weight_of(self._module(tied[0])).detach().clone())
            for name in tied:
                plain.get_submodule(name).weight = decoded
        # The exporter rearranges a recurrent module's weights, so the graph has them decoded.
        infos = self.layers()
        weights = {t: q for t, q in quantization.weights.items() if infos[t[0]].kind != "recurrent"}
        if len(weights) < len(quantization.weights):
            advice = "to pack them, export the float model and quantize that ONNX file"
            if not weights:
                raise aq.CheckpointError(f"a graph holds recurrent weights decoded; {advice}")
            warn_of([f"The graph holds the recurrent weights decoded; {advice}."])
        return record_graph(plain, Quantization(weights, quantization.activations), example, path)

    def _quantizers(self) -> Iterator[tuple[str, str, nn.Module]]:
        for name, module in self._model.named_modules():
            for slot in layers.SLOTS:
                if isinstance(own := layers.quantizer_of(module, slot), Quantizer | FP8Cast):
                    yield name, slot, own

    def _training_buffers(self) -> Iterator[str]:
        for name, module in self._model.named_modules(remove_duplicate=False):
            if isinstance(module, TrainingRounder):
                yield from (own for own, _ in module.named_buffers(name))

    def _check_unsharded(self) -> None:
        stateful = [module for module in self._model.modules() if isinstance(module, Stateful)]
        if any(module.replicas.mesh is not None for module in stateful):
            raise aq.CalibrationError(
                "cannot convert a sharded model; load its full state dict into a new model that is "
                "prepared in the same way, and convert that"
            )

    def _attach(self, quantizers: Mapping[Site, nn.Module]) -> None:
        for (name, slot), quantizer in quantizers.items():
            layers.attach(projections.adopt(self._model, name), slot, quantizer)
        projections.settle(self._model)

    def _finish(self) -> None:
        self._keep_inputs_dense()
        if any(slot == "input" for _, slot, _ in self._quantizers()):
            layers.audit_first_call(self._model)
        if self.phase is Phase.QUANTIZED:
            for module in self._model.modules():
                if hasattr(module, "save_pretrained"):
                    vars(module)["save_pretrained"] = _refuse_to_save

    def _keep_inputs_dense(self) -> None:
        """Stop ``nn.TransformerEncoder`` from passing nested tensors to its layers."""
        for module in self._model.modules():
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False


def install_packed(
    model: nn.Module, weights: Mapping[str, Stored], activations: Mapping[Site, Activation]
) -> None:
    """Make a model quantized, as ``aq.quantize_model`` would leave it.

    Args:
        model: the model. The parameters that are replaced may be on the meta device.
        weights: the new value of each parameter, by its name in the state dict. A convolution may
            be given as a matrix.
        activations: how each layer's input, and each attention module's cache, is rounded.
    """
    replace_parameters(model, weights)
    TorchAdapter(model).install(Quantization({}, activations))


class _Watcher(nn.Module):
    """Takes a quantizer's place, shows each tensor to ``watcher`` and returns it unchanged."""

    def __init__(self, watcher: Callable[[Tensor], object], subject: str) -> None:
        super().__init__()
        self._watcher, self._subject = watcher, subject

    def forward(self, x: Tensor) -> Tensor:
        with naming(self._subject):
            self._watcher(x)
        return x


def _in_torch(arrays: Mapping[str, Array]) -> dict[str, Tensor]:
    with aq.use_backend("torch"):
        return {name: place(array) for name, array in arrays.items()}


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise aq.CheckpointError(
        "save_pretrained cannot save a quantized model, because from_pretrained would fill its "
        "quantized layers at random; use aq.export_model or aq.save_model"
    )
