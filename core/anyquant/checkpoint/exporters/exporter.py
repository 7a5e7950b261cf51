"""What an exporter is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from anyquant.checkpoint.plan.plan import Plan
from anyquant.common.arrays import Array
from anyquant.models.layers import Role
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor

Tensors = Iterator[tuple[str, Array | QuantizedTensor]]
"""Named tensors, one at a time."""


class Exporter(ABC):
    """Writes one file format. Every method but ``write`` is asked before any work starts."""

    suffix: str | None = None  # of the single file that it writes
    default_scheme: str | None = None
    calibrates = False  # whether it observes ``plan.samples`` itself, for static activations
    transposes = False  # whether it takes matrices stored as (in, out) as (out, in)
    whole_groups = False  # whether a group's size must divide the layer's width
    renames_tensors = False  # whether its files name the tensors differently from the source
    stores_kv_cache = False  # whether it writes the scales of ``plan.kv_cache``
    shares_tied_weights = False  # whether runtimes reuse the stored embedding as the head

    @abstractmethod
    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        """Raise if this cannot be written, whatever the model."""

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        """Why this tensor must stay unquantized; ``plan`` lists no tensors yet."""
        return None

    def amend(self, plan: Plan) -> Plan:
        """The plan with the format's own choices: other schemes, fewer tensors, another order."""
        return plan

    def review(self, plan: Plan) -> list[str]:
        """Raise if the finished plan cannot be written, or return notices for the user."""
        return []

    def earlier_files(self, path: Path) -> list[Path]:
        """The files of an output that this exporter wrote at ``path``, which is being replaced.

        It is asked only where no manifest lists them: for a single file with others beside it,
        and for a folder from version 0.1.0. They are removed, so leave out any doubtful one.
        """
        return []

    @abstractmethod
    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> None:
        """Create ``path`` from the tensors, which arrive one at a time in the plan's order.

        ``as_file`` says that the output's name asks for a single file rather than a folder.
        Files that are made beside ``path`` move with it.
        """
