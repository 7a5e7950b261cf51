"""The interface through which the toolkit inspects and changes a model of any framework."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import backends_for
from anyquant.errors import BackendError, CalibrationError, DTypeError, FileFormatError
from anyquant.methods.lookup import without_search
from anyquant.observers.observer import Observer
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.frameworks.fp8_recipes import Operand
from anyquant_plugins.models.policy.layers import Role, Site

Tied = tuple[str, ...]
"""The names of the layers that share one weight. Usually there is only one."""

# Each framework has a class of models and an adapter, which is imported when it is first needed.
_FRAMEWORKS = {
    "torch": ("torch.nn:Module", f"{__package__}.torch.adapter:TorchAdapter"),
    "flax.nnx": ("flax.nnx:Module", f"{__package__}.flax.adapter:FlaxAdapter"),
}


class Phase(StrEnum):
    """What has been done to a model so far."""

    FLOAT = "not quantized"
    QAT = "prepared for quantization-aware training"
    FP8 = "prepared for FP8 training"
    QUANTIZED = "already quantized"


def common_phase(phases: set[Phase]) -> Phase | None:
    """Return the one phase of a model's quantized layers, or None if it has none."""
    if len(phases) > 1:
        raise CalibrationError(
            f"some parts of the model are {' and others are '.join(sorted(phases))}; "
            "pass each part separately"
        )
    return next(iter(phases), None)


@dataclass(frozen=True)
class LayerInfo:
    """A module with a weight, which is treated as a matrix of shape (outputs, inputs).

    Attributes:
        kind: ``"linear"``, ``"conv"``, ``"embedding"``, or ``"conv1d"`` for a linear layer whose
            weight is stored transposed. A bare matrix is a ``"projection"`` in attention or a
            recurrent cell, and ``"recurrent"`` in a recurrent module, whose input is never rounded.
        dtype: the name of the weight's dtype.
        tied: the names of all the layers that share the weight, including this one.
        head: whether the layer computes a language model's logits.
        bypassed: whether the parent module reads the weight directly and never calls the layer.
        obstacle: why the layer cannot be quantized, or None if it can.
        adapter: whether the layer belongs to a trainable adapter, as LoRA's matrices do.
    """

    kind: str
    dtype: str
    tied: Tied
    head: bool = False
    bypassed: bool = False
    obstacle: str | None = None
    adapter: bool = False


def role_of_kind(kind: str) -> Role:
    """Return the role that a ``LayerInfo.kind`` implies, whatever the layer's name."""
    roles = {"embedding": Role.EMBEDDING, "conv": Role.CONVOLUTION, "conv1d": Role.CONV1D}
    return roles.get(kind, Role.LINEAR)


@dataclass(frozen=True)
class Activation:
    """How a site's values are quantized: with static ``params``, or dynamically without them.

    In a scheme such as NVFP4, ``params`` fix only the per-tensor scale of the dynamic block scales.
    Dynamic scales are never searched for, since the runtimes do not do that.
    """

    scheme: Scheme
    params: Params | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords with which ``aq.fake_quantize`` rounds the site's values."""
        fixed = "params" if self.scheme.tensor_scale is None else "scale_params"
        method = without_search(self.scheme, self.params is not None and fixed == "params")
        return {"scheme": self.scheme, fixed: self.params, **method}


@dataclass(frozen=True)
class Quantization:
    """A model's quantized ``weights``, and how each site's ``activations`` are quantized."""

    weights: Mapping[Tied, QuantizedTensor]
    activations: Mapping[Site, Activation]


@dataclass(frozen=True)
class Simulation:
    """How a tensor is fake-quantized during training.

    Attributes:
        scheme: the scheme to round to.
        options: the keywords of ``aq.fake_quantize``, which chooses the scales at every step if
            there are neither ``params`` nor an ``observer``.
        params: the scales and zero points to use.
        observer: the observer that supplies the scales and zero points instead.
        learned: whether the scales are trained, starting from those of either source.
    """

    scheme: Scheme
    options: Mapping[str, Any]
    params: Params | None = None
    observer: Observer | None = None
    learned: bool = False


@dataclass(frozen=True)
class Trace:
    """Relates a quantized model to the float graph that was recorded from it.

    Attributes:
        feed: the example, as a NumPy array for each of the graph's inputs.
        outputs: what the graph should compute from ``feed``, by the names of its outputs.
        weights: the layers whose decoded weight each of these initializers holds.
        sites: the site at which the model rounds each of these values. An Identity node computes
            each of them.
    """

    feed: Mapping[str, Array]
    outputs: Mapping[str, Array]
    weights: Mapping[str, Tied]
    sites: Mapping[str, Site]


class ModelAdapter(ABC):
    """Gives access to one model. Layers have dotted names, and keep the model's order."""

    @property
    @abstractmethod
    def phase(self) -> Phase:
        """Whether the model is a float model, is prepared for training, or is quantized."""

    @property
    @abstractmethod
    def has_config(self) -> bool:
        """Whether the model has a config, and so names its layers by its library's conventions."""

    def check_loaded(self) -> None:  # noqa: B027
        """Raise if a weight has no values, in which case only the ``load`` methods may be used."""

    def config(self) -> Mapping[str, Any]:
        """Return the model's config, if it has one, as its ``config.json`` would hold it."""
        return {}

    @abstractmethod
    def layers(self) -> dict[str, LayerInfo]:
        """Return every linear, convolution and embedding layer, by name."""

    @abstractmethod
    def other_weights(self) -> list[str]:
        """Return the names of the matrices that belong to no layer, such as an RNN's."""

    @abstractmethod
    def attention(self) -> list[str]:
        """Return the names of the modules that write keys and values to a KV cache."""

    @abstractmethod
    def matrix(self, name: str) -> Array:
        """Return a layer's float weight as a matrix of shape (outputs, inputs)."""

    @abstractmethod
    def runner(self, batches: Sequence[Any]) -> Any:
        """Return the ``Runner`` with which calibration runs the model on these batches."""

    def made_up_batches(self) -> list[Any]:
        """Return a batch on which the model can run without data, or none if that is not known."""
        return []

    @abstractmethod
    def watch(
        self, watchers: Mapping[Site, Callable[[Array], Any]], batches: Sequence[Any]
    ) -> None:
        """Run the model on the batches, and call each watcher with the values at its site."""

    @abstractmethod
    def install(self, quantization: Quantization) -> None:
        """Replace float weights with packed ones, and quantize the activations from now on."""

    @abstractmethod
    def simulate(
        self, weights: Mapping[Tied, Simulation], inputs: Mapping[Site, Simulation]
    ) -> None:
        """Fake-quantize in the forward pass, but keep the float weights and their gradients."""

    @abstractmethod
    def cast_to_fp8(self, names: Sequence[str], operands: dict[str, Operand]) -> None:
        """Cast the ``"input"``, the ``"weight"`` and the ``"gradient"`` of these layers."""

    @abstractmethod
    def quantization(self) -> Quantization:
        """Return the quantization that was installed, or the one that is being simulated."""

    @abstractmethod
    def stop_simulating(self) -> None:
        """Undo ``simulate`` or ``cast_to_fp8``."""

    @abstractmethod
    def state(self) -> dict[str, Array]:
        """Return all of the model's arrays by name. A shared array has only its first name."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Array]) -> None:
        """Turn a float model into the quantized one that ``state`` came from.

        If the state does not fit the model, raise and leave the model unchanged.
        """

    def load_checkpoint(self, tensors: Mapping[str, Array | QuantizedTensor]) -> None:
        """Fill a float model with a checkpoint's tensors, and keep the quantized ones packed.

        If the tensors do not fit the model, raise and leave the model unchanged.
        """
        raise FileFormatError("it is a checkpoint, not a file from aq.save_model; use aq.load")

    @abstractmethod
    def float_tensors(self) -> dict[str, Array]:
        """Return the unquantized tensors to export, without the copies that runtimes tie again."""

    @abstractmethod
    def write_config(self, folder: Path) -> None:
        """Write the files from which a runtime builds this model."""

    def trace(self, example: Any, path: Path) -> Trace:
        """Write the graph that runs on ``example`` as a float32 ONNX file, and keep the model.

        The graph has decoded weights and rounds nothing. Other files may be made beside ``path``.
        """
        raise BackendError("this model's framework cannot record a graph")


def adapter_for(model: Any, action: str, *phases: Phase, loaded: bool = True) -> ModelAdapter:
    """Return the model's adapter. Raise unless the model is in one of the given ``phases``.

    Its weights must have values too, unless ``loaded`` is false.
    """
    adapter = _new_adapter(model)
    if loaded:
        adapter.check_loaded()
    if (phase := adapter.phase) not in phases:
        remedy = "call aq.convert_model first"
        if phase is Phase.QUANTIZED:
            remedy = "start from the float model"
        elif phase is Phase.FLOAT:
            first = "quantize_model" if Phase.QUANTIZED in phases else "prepare_qat"
            remedy = f"call aq.{first} first"
        raise CalibrationError(f"cannot {action} a model that is {phase}; {remedy}")
    return adapter


def _new_adapter(model: Any) -> ModelAdapter:
    """Ask the backends that define ``model_adapter``, and then try the bundled frameworks."""
    for entry in backends_for(type(model)):
        if hasattr(entry.value, "model_adapter") and (own := entry.value.model_adapter(model)):
            return cast(ModelAdapter, own)
    for library, (model_class, adapter) in _FRAMEWORKS.items():
        if library in sys.modules and isinstance(model, resolve_name(model_class)):
            return cast(ModelAdapter, resolve_name(adapter)(model))
    raise DTypeError(f"expected a model, such as a torch.nn.Module, got {type(model).__name__}")
