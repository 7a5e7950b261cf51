"""What calibration needs from a backend: a model that it can run piece by piece."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from anyquant.common.arrays import Array

Group = tuple[str, ...]
"""The names of layers that share an input."""


class Capture(NamedTuple):
    """What a group of layers saw of one batch, as float32 with a row per token or patch.

    ``rows`` is None where a layer's input is not multiplied as rows, as in a grouped convolution.
    ``residual`` is what a lone layer's output is added to, if anything. Rows are ``aligned`` if
    they are the same tokens on every run, which those routed to an expert are not.
    """

    values: Array  # the input as it came
    rows: Array | None
    residual: Array | None = None
    aligned: bool = True
    energy: Array | None = None  # from ``Stage.record``, per token: the mean square of that sum


class Sensitivity(NamedTuple):
    """An error e in weight (i, j) costs the model about ``rows[i] * columns[j] * e**2``."""

    rows: Array
    columns: Array


class Stage(ABC):
    """A block of the model, with its inputs for every batch.

    Attributes:
        groups: its layers in the order they run, those with one input together.
        chained: whether its inputs come from earlier stages, and so differ between the original
            model and the quantized one.
    """

    groups: list[Group]
    chained: bool

    @abstractmethod
    def record(self) -> dict[Group, list[Capture]]:
        """Run the original model's inputs through the block, before anything in it changes."""

    @abstractmethod
    def capture(self, group: Group) -> Iterator[Capture]:
        """Run the quantized model's inputs through the block as it now is, up to ``group``."""

    @abstractmethod
    def fold(self, group: Group, factors: Array) -> tuple[Array, dict[str, Array]] | None:
        """Multiply the group's columns by ``factors``, and divide whatever produces its input.

        Returns the factors as far as stored dtypes allow, and the other parameters that changed.
        None, with nothing changed, if no producer leaves the block's outputs as they were.
        """


class Runner(ABC):
    """A model and its calibration batches. Weights are matrices of shape (outputs, inputs)."""

    @abstractmethod
    def stages(self, names: Collection[str]) -> Iterator[Stage]:
        """Each stage feeds the next when that is asked for. Layers that never ran are in none."""

    @abstractmethod
    def weight(self, name: str) -> Array:
        """A float32 copy."""

    @abstractmethod
    def dtype(self, name: str) -> str:
        """The dtype that the layer's weight is stored in."""

    @abstractmethod
    def set_weight(self, name: str, matrix: Array) -> None: ...

    @abstractmethod
    def groups(self, names: Collection[str]) -> list[Group]:
        """The layers that run, those with one input together."""

    @abstractmethod
    def sensitivities(self, names: Collection[str]) -> Mapping[str, Sensitivity]:
        """From gradients, on a few of the batches."""

    @abstractmethod
    def token_importances(self, names: Collection[str]) -> Mapping[str, list[Array]]:
        """Per layer and batch: for each row, the squared gradient at the layer's output."""
