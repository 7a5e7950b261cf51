"""What the core needs to know of a model, and to do to it. A backend supplies the adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from anyquant.common.arrays import Array
from anyquant.dispatch.selection import backends_for
from anyquant.errors import CalibrationError, DTypeError
from anyquant.models.layers import Site
from anyquant.observers.observer import Observer
from anyquant.quantizers.fp8 import FP8Config
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor

Tied = tuple[str, ...]
"""The layers that share one weight; mostly just one."""


class Phase(StrEnum):
    """What has been done to a model so far."""

    FLOAT = "not quantized"
    QAT = "prepared for quantization-aware training"
    FP8 = "prepared for FP8 training"
    QUANTIZED = "already quantized"


@dataclass(frozen=True)
class LayerInfo:
    """A module with a weight, which is seen as a matrix of shape (outputs, inputs)."""

    kind: str  # "linear", "conv", "conv1d" (GPT-2's transposed linear layer) or "embedding"
    dtype: str
    tied: Tied
    head: bool = False  # whether it gives a language model's logits
    bypassed: bool = False  # whether its parent reads its weight, and never calls it
    obstacle: str | None = None  # why it cannot be quantized


@dataclass(frozen=True)
class Activation:
    """How the values at a site are rounded: with fixed params, or else by their own range."""

    scheme: Scheme
    params: Params | None = None


@dataclass(frozen=True)
class Quantization:
    """A model's packed weights, and how its activations are rounded."""

    weights: Mapping[Tied, QuantizedTensor]
    activations: Mapping[Site, Activation]


@dataclass(frozen=True)
class Simulation:
    """How a tensor is rounded in training.

    Its params are ``params``, or come from ``observer``, and can then be ``learned`` further.
    With neither, ``aq.fake_quantize`` chooses them at every step, given ``options``.
    """

    scheme: Scheme
    options: Mapping[str, Any]
    params: Params | None = None
    observer: Observer | None = None
    learned: bool = False


class ModelAdapter(ABC):
    """One model. Layers go by their dotted names, in the model's own order."""

    @property
    @abstractmethod
    def phase(self) -> Phase: ...

    @property
    @abstractmethod
    def has_config(self) -> bool:
        """Whether the model has a config, and so names its layers by its library's conventions."""

    def config(self) -> Mapping[str, Any]:
        """The config of a model that has one, as its ``config.json`` would hold it."""
        return {}

    @abstractmethod
    def layers(self) -> dict[str, LayerInfo]: ...

    @abstractmethod
    def other_weights(self) -> list[str]:
        """The matrices that belong to no layer, such as a recurrent module's."""

    @abstractmethod
    def attention(self) -> list[str]:
        """The modules that write keys and values to a cache."""

    @abstractmethod
    def matrix(self, name: str) -> Array:
        """A layer's float weight."""

    @abstractmethod
    def runner(self, batches: Sequence[Any]) -> Any:
        """What calibration runs the model with."""

    @abstractmethod
    def watch(
        self, watchers: Mapping[Site, Callable[[Array], Any]], batches: Sequence[Any]
    ) -> None:
        """Run the model for inference, and show each watcher the values at its site."""

    @abstractmethod
    def install(self, quantization: Quantization) -> None:
        """Replace float weights with packed ones, and round activations from now on."""

    @abstractmethod
    def simulate(
        self, weights: Mapping[Tied, Simulation], inputs: Mapping[Site, Simulation]
    ) -> None:
        """Round in the forward pass, but keep the float weights and their gradients."""

    @abstractmethod
    def cast_to_fp8(self, names: Sequence[str], forward: FP8Config, backward: FP8Config) -> None:
        """Cast these layers' inputs and weights, and the gradients of their outputs."""

    @abstractmethod
    def quantization(self) -> Quantization:
        """What was installed, or what is being simulated."""

    @abstractmethod
    def stop_simulating(self) -> None:
        """Undo ``simulate`` or ``cast_to_fp8``."""

    @abstractmethod
    def state(self) -> dict[str, Array]:
        """All of the model's arrays, those that are shared under their first name only."""

    @abstractmethod
    def load_state(self, state: Mapping[str, Array]) -> None:
        """Make a float model the quantized one that ``state`` came from, or raise unchanged."""

    @abstractmethod
    def float_tensors(self) -> dict[str, Array]:
        """What runtimes need besides the quantization. They restore their own ties."""

    @abstractmethod
    def write_config(self, folder: Path) -> None:
        """Write the files from which a runtime builds this model."""


def adapter_for(model: Any, action: str, *phases: Phase) -> ModelAdapter:
    """The adapter of a model that is at one of the ``phases`` which ``action`` needs."""
    for entry in backends_for(type(model)):
        adapter: ModelAdapter | None = entry.value.model_adapter(model)
        if adapter is None:
            continue
        if (phase := adapter.phase) not in phases:
            remedy = "call aq.convert_model first"
            if phase is Phase.QUANTIZED:
                remedy = "start from the float model"
            elif phase is Phase.FLOAT:
                first = "quantize_model" if Phase.QUANTIZED in phases else "prepare_qat"
                remedy = f"call aq.{first} first"
            raise CalibrationError(f"cannot {action} a model that is {phase}; {remedy}")
        return adapter
    raise DTypeError(f"expected a model, such as a torch.nn.Module, got {type(model).__name__}")
