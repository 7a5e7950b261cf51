"""The kinds of module that can be quantized, and their weights as (outputs, inputs) matrices."""

from typing import cast

import torch
from torch import Tensor, nn

from anyquant_backends.torch.internals import convolve

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def kind_of(module: nn.Module) -> str | None:
    """Return ``"linear"``, ``"conv"``, ``"conv1d"``, ``"embedding"`` or, for other modules, None.

    ``"conv1d"`` is GPT-2's ``Conv1D``, which is a linear layer with a transposed weight.
    """
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, _CONVOLUTIONS):
        return "conv"
    if isinstance(module, nn.Embedding):
        return "embedding"
    return "conv1d" if type(module).__name__ == "Conv1D" and hasattr(module, "nf") else None


def weight_of(module: nn.Module) -> Tensor:
    return cast(Tensor, module.weight)


def as_matrix(weight: Tensor, module: nn.Module) -> Tensor:
    return weight.T if kind_of(module) == "conv1d" else weight.flatten(1)


def matrix_of(module: nn.Module) -> Tensor:
    return as_matrix(weight_of(module).detach(), module)


def channel_axis(module: nn.Module) -> int:
    """Return the axis of the layer's input and output that holds their channels."""
    return -1 - len(module.kernel_size) if isinstance(module, _CONVOLUTIONS) else -1


def shaped_like(matrix: Tensor, module: nn.Module) -> Tensor:
    """Return ``matrix`` in the shape of the module's weight. This reverses ``matrix_of``."""
    return matrix.T if kind_of(module) == "conv1d" else matrix.reshape(weight_of(module).shape)


def rows_of(x: Tensor, module: nn.Module) -> Tensor | None:
    """Return the input ``x`` as the rows that the layer's matrix multiplies.

    A convolution has a row per patch. Embeddings and grouped convolutions have none, and give None.
    """
    if not isinstance(module, _CONVOLUTIONS):
        return None if kind_of(module) == "embedding" else x.reshape(-1, x.shape[-1])
    if module.groups != 1:
        return None
    # Convolving each channel with one-hot kernels extracts its patches, under any padding mode.
    size = module.weight[0, 0].numel()
    hot = torch.eye(size, dtype=x.dtype, device=x.device).reshape(size, 1, *module.kernel_size)
    channels = x.reshape(-1, 1, *x.shape[-len(module.kernel_size) :])
    patches: Tensor = convolve(module, channels, hot)
    return patches.reshape(-1, module.in_channels * size, patches[0, 0].numel()).mT.flatten(0, 1)
