"""The interface through which calibration runs a framework's model block by block."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from anyquant.common.arrays import Array, namespace
from anyquant.errors import CalibrationError
from anyquant_plugins.models.calibration.block_method import Backward
from anyquant_plugins.models.calibration.wiring import Wiring

Group = tuple[str, ...]
"""The names of layers that share an input."""


class Capture(NamedTuple):
    """The input that a group of layers received for one batch.

    Attributes:
        values: the input, in its original shape.
        rows: the input as a float32 matrix, with a row for each token or patch. It is None if the
            layer is not one matrix product, as in a grouped convolution.
        residual: the residual that the output is added to, if the group is a single such layer.
        aligned: whether the rows are the same tokens on every run. The tokens that are routed to an
            expert are not.
        energy: the mean square of the residual plus the output, for each token. Only
            ``Stage.record`` sets it.
    """

    values: Array
    rows: Array | None
    residual: Array | None = None
    aligned: bool = True
    energy: Array | None = None


class Sensitivity(NamedTuple):
    """An error e in weight (i, j) raises the loss by about ``rows[i] * columns[j] * e**2``."""

    rows: Array
    columns: Array


class Stage(ABC):
    """A block of the model, with its inputs for every batch.

    Attributes:
        groups: the block's layers in the order they run, grouped by shared input.
        chained: whether its inputs come from earlier stages, and so differ between the original
            model and the quantized one.
        foldable: whether ``fold`` can succeed, so that factors are worth choosing.
        has_inputs: whether the captures are the layers' inputs. Those of an embedding are the
            gradients at its output.
        turn: which of the quantized models it belongs to, after ``Runner.take_turns``.
    """

    groups: list[Group]
    chained: bool
    foldable = True
    has_inputs = True
    turn = 0

    @abstractmethod
    def record(self) -> dict[Group, list[Capture]]:
        """Run the unchanged block on the original model's inputs, and capture every group.

        The captures' ``values`` are not used.
        """

    @abstractmethod
    def capture(self, group: Group) -> Iterator[Capture]:
        """Run the block as it now is on the quantized model's inputs, and capture ``group``."""

    @abstractmethod
    def fold(self, group: Group, factors: Array) -> tuple[Array, dict[str, Array]] | None:
        """Multiply the group's columns by ``factors``, and divide its input's producer by them.

        Return the factors that were applied, after rounding to the stored dtypes, and the other
        parameters that changed, by name. Return None and change nothing if no producer can absorb
        the factors without changing the block's outputs.
        """

    def shelved(self, x: Array) -> Array:
        """Return one batch's activations in a form that is cheap to keep for every batch."""
        return x

    def input_mean(self, group: Group, capture: Capture) -> Array | None:
        """Return ``BlockLayer.input_mean`` for one batch, or None if it is not known."""
        return None if capture.rows is None else namespace(capture.rows).mean(capture.rows, axis=0)

    def bias(self, name: str) -> Array | None:
        """Return a float32 copy of ``BlockLayer.bias``."""
        return None

    def set_bias(self, name: str, bias: Array) -> dict[str, Array]:
        """Change a layer's ``bias``. Return the stored value that holds it, by its name."""
        raise NotImplementedError

    def examples(self) -> tuple[list[Array], list[Array]]:
        """Return ``Block.inputs`` and ``Block.outputs``. It is called before any weight changes."""
        return [], []

    def differentiate(
        self, batch: int, weights: Mapping[str, Array], biases: Mapping[str, Array], rough: bool
    ) -> tuple[Array, Backward]:
        """Compute ``Block.run``, in a stage that has ``examples``."""
        raise NotImplementedError

    def forget(self) -> None:  # noqa: B027
        """Drop any cached outputs, because layers that were finished have changed again."""


class Runner(ABC):
    """A model and its calibration batches. Weights are matrices of shape (outputs, inputs)."""

    @abstractmethod
    def stages(self, names: Collection[str]) -> Iterator[Stage]:
        """Yield the stages in order. A layer of ``names`` that never runs is in no stage.

        A stage's outputs are computed when the next stage is requested, and become its inputs.
        """

    def foldable_stages(self, names: Collection[str]) -> Iterator[Stage]:
        """Yield stages that keep a layer with its producer, even if they are then not chained."""
        return self.stages(names)

    def take_turns(self, count: int) -> None:
        """Yield each stage ``count`` times from its float weights, for as many quantized models.

        Each has inputs of its own, and they share those of the original model.
        """
        raise CalibrationError("this model can be calibrated for only one scheme at a time")

    def keep_share(self, rank: int, count: int) -> None:
        """Keep the first batch, and this rank's share of the others."""
        raise CalibrationError("this model can be calibrated by only one process")

    def wiring(self) -> Wiring:
        """Return what a rewrite needs, from the first batch."""
        raise CalibrationError("this model's framework cannot be rewritten")

    @abstractmethod
    def weight(self, name: str) -> Array:
        """Return a float32 copy of a layer's weight."""

    @abstractmethod
    def dtype(self, name: str) -> str:
        """Return the name of the dtype that a layer's weight is stored in."""

    @abstractmethod
    def set_weight(self, name: str, matrix: Array) -> None:
        """Replace a layer's weight with ``matrix``."""

    @abstractmethod
    def groups(self, names: Collection[str]) -> list[Group]:
        """Return the named layers that the batches reach, grouped by shared input."""

    @abstractmethod
    def sensitivities(self, names: Collection[str]) -> Mapping[str, Sensitivity]:
        """Return each layer's sensitivity, estimated from gradients on a few of the batches."""

    def outputs(self) -> Iterator[Mapping[str, Array]]:
        """Yield the model's floating-point outputs for each batch, by name."""
        raise CalibrationError("this model's framework cannot measure a loss; name a scheme")

    def output_hessians(self, names: Collection[str]) -> Mapping[str, list[Array]]:
        """Return ``Problem.output_hessians`` for each layer that gets a gradient."""
        return {}

    @abstractmethod
    def token_importances(self, names: Collection[str]) -> Mapping[str, list[Array]]:
        """Return the squared gradient at each layer's output: an array per batch, by row."""
