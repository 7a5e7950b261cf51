"""The one description of a layer, for checkpoints and for models in memory alike."""

from dataclasses import dataclass
from enum import StrEnum

Site = tuple[str, str]
"""A module's name with ``"input"``, or with the ``"k"`` or ``"v"`` that it caches."""


class Role(StrEnum):
    """What a tensor is for. Each value also serves as the reason that a tensor is kept."""

    LINEAR = "linear layer"
    CONV1D = "Conv1D layer, stored as (in, out)"
    CONVOLUTION = "convolution, stored as (out, in, ...)"
    EMBEDDING = "embedding"
    HEAD = "output head"
    ROUTER = "router"
    TOWER = "vision or audio tower"
    NORM = "norm"
    VECTOR = "bias or other vector"
    FUSED_EXPERTS = "fused 3-D expert weights"
    OTHER = "not a linear layer's weight"
    NOT_FLOAT = "not a 16-, 32- or 64-bit float"
    EMPTY = "empty"


ORDINARY_LAYERS = (Role.LINEAR, Role.CONV1D, Role.CONVOLUTION)


@dataclass(frozen=True)
class Weight:
    """A tensor that the policy may choose to quantize.

    Attributes:
        name: what patterns are matched against: a tensor's name, or in memory its module's.
        width: the number of the layer's inputs, which groups run along. A scalar has 0.
        tied: the names of the layers that use this same weight and must get the same scheme.
    """

    name: str
    role: Role
    width: int
    tied: tuple[str, ...] = ()


def module_name(tensor: str) -> str:
    """The name of the layer that a weight belongs to."""
    return tensor.removesuffix(".weight")
