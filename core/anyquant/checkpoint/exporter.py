"""What an exporter is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from anyquant.arrays import Array
from anyquant.checkpoint.roles import Role
from anyquant.checkpoint.source import Checkpoint
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor

Tensors = Iterator[tuple[str, Array | QuantizedTensor]]


@dataclass(frozen=True)
class Plan:
    """What will be written. A tensor with a scheme is quantized; any other is in ``kept``.

    Layers may differ from ``scheme``. Per-tensor ``activations`` are static: ``tensors`` then has
    each layer's ``<module>.input_scale`` and, if asymmetric, ``.input_zero_point``, of shape (1,).
    With ``kv_cache`` it has each attention module's ``.k_scale`` and ``.v_scale``.
    """

    checkpoint: Checkpoint
    scheme: Scheme
    activations: Scheme | None
    tensors: list[TensorInfo]
    roles: dict[str, Role]
    kept: dict[str, str]  # name: why
    notices: list[str]
    kv_cache: Scheme | None = None

    @property
    def quantized(self) -> list[TensorInfo]:
        return [info for info in self.tensors if info.scheme is not None]


class Exporter(ABC):
    """Writes one file format. Every method but ``write`` is asked before any work starts."""

    whole_groups = False  # whether a group's size must divide the layer's width
    shares_tied_weights = False  # whether runtimes reuse the stored embedding as the head

    @abstractmethod
    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        """Raise if this cannot be written, whatever the model."""

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        """Why this tensor must stay unquantized; ``plan`` lists no tensors yet."""
        return None

    def review(self, plan: Plan) -> list[str]:
        """Raise if the finished plan cannot be written, or return notices for the user."""
        return []

    @abstractmethod
    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> None:
        """Create ``path`` from the tensors, which arrive one at a time in the plan's order.

        ``as_file`` says that the output's name asks for a single file rather than a folder.
        """
