"""The interface through which a rewrite learns how a model's modules are joined, and edits them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from anyquant.common.arrays import Array


class Node(NamedTuple):
    """A module with a weight, as one run of the model showed it.

    Attributes:
        kind: ``"layer"`` for a linear layer or a convolution, ``"embedding"``, or ``"norm"`` for a
            module that multiplies each channel by a gain.
        inputs: the number of channels that it reads, or an embedding's number of rows.
        outputs: the number of channels that it writes.
        sources: the nearest nodes from whose outputs its input was computed.
        head_size: the size of the heads that its output is split into, if it is.
        tied: the other modules that share one of its parameters.
    """

    kind: Literal["layer", "embedding", "norm"]
    inputs: int
    outputs: int
    sources: frozenset[str]
    head_size: int | None = None
    tied: tuple[str, ...] = ()


class Weights(NamedTuple):
    """A node's float32 values.

    ``weight`` has the shape (groups, outputs / groups, inputs / groups, kernel positions). That of
    a norm is its gain, of shape (1, outputs, 1, 1).
    """

    weight: Array
    bias: Array | None


Edit = Callable[[Weights], Weights]
Edits = Mapping[str, Sequence[Edit]]
"""The changes to each node, in order. They are computed whenever that node's values are needed."""


class Wiring(ABC):
    """A model and one batch of its inputs.

    Attributes:
        nodes: the nodes that the batch reaches, in the order they run.
        unreached: the other modules that have parameters, and those that cannot be changed.
    """

    nodes: Mapping[str, Node]
    unreached: Collection[str] = ()

    @abstractmethod
    def read(self, name: str) -> Weights:
        """Return a node's values. The caller does not change them."""

    @abstractmethod
    def probe(self, edits: Edits) -> Mapping[str | int, Array]:
        """Run the model in float32 as if it were edited and untied, and leave it as it is.

        Return some float32 values of each node's output by its name, and of each of the model's
        outputs by its number. They come from the same places on every call.
        """

    @abstractmethod
    def parameters(self, name: str, values: Weights) -> Mapping[str, Array]:
        """Return these values as a node's parameters, in their own shapes and by their names."""

    @abstractmethod
    def apply(self, edits: Edits) -> None:
        """Edit the model. A node that is tied gets a weight of its own."""

    def edited(self, name: str, edits: Edits) -> Weights:
        values = self.read(name)
        for edit in edits.get(name, ()):
            values = edit(values)
        return values
