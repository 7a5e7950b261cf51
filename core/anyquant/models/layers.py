"""What a tensor can be for."""

from enum import StrEnum


class Role(StrEnum):
    """The values read as the reason that a tensor is kept as it is."""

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
