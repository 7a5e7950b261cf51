"""The description of a layer that is used for both checkpoints and models in memory."""

import math
from dataclasses import dataclass
from enum import StrEnum

from anyquant.trees.quantization import SHORTEST_ROW

Site = tuple[str, str]
"""Where activations are quantized: a module's name, and ``"input"``, ``"k"`` or ``"v"``."""


class Role(StrEnum):
    """What a tensor is for. Reports show the value as the reason that a tensor is not quantized."""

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
    TRANSPOSED_EXPERTS = "fused 3-D expert weights, stored as (expert, in, out)"
    OTHER = "not a linear layer's weight"
    NOT_FLOAT = "not a 16-, 32- or 64-bit float"
    EMPTY = "empty"


INPUTS_FIRST = (Role.CONV1D, Role.TRANSPOSED_EXPERTS)
ORDINARY_LAYERS = (Role.LINEAR, Role.CONVOLUTION, Role.FUSED_EXPERTS, *INPUTS_FIRST)


@dataclass(frozen=True)
class Weight:
    """A tensor that the policy may choose to quantize.

    Attributes:
        name: the name that patterns are matched against. It is the tensor's name in a checkpoint,
            and the module's name in a model in memory.
        role: what the tensor is for.
        width: the number of input features, along which groups are formed. A scalar has 0.
        tied: the names of the layers that share this weight, and so must get the same scheme.
        size: the number of values.
        predicts: whether it is an embedding that also serves as the output head.
        is_quantized: whether it is quantized already, and is to stay so.
    """

    name: str
    role: Role
    width: int
    tied: tuple[str, ...] = ()
    size: int = 0
    predicts: bool = False
    is_quantized: bool = False


def module_name(tensor: str) -> str:
    """Return the name of the module that a weight tensor belongs to."""
    return tensor.removesuffix(".weight")


def convolution_role(shape: tuple[int, ...]) -> Role:
    """Return the role of a checkpoint's convolution weight of this shape.

    A depthwise filter has so few values that its scale would take most of what rounding saves.
    """
    return Role.CONVOLUTION if math.prod(shape[1:]) >= SHORTEST_ROW else Role.OTHER
