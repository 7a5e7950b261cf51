"""The modules that can be quantized, each seen as a matrix of shape (outputs, inputs)."""

import torch
from torch import Tensor, nn


def kind_of(module: nn.Module) -> str | None:
    """``"linear"``, ``"conv"``, ``"conv1d"`` (GPT-2's transposed Linear) or ``"embedding"``."""
    if isinstance(module, nn.Linear):
        return "linear"
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "conv"
    if isinstance(module, nn.Embedding):
        return "embedding"
    return "conv1d" if type(module).__name__ == "Conv1D" and hasattr(module, "nf") else None


def matrix_of(module: nn.Module) -> Tensor:
    weight = module.weight.detach()
    return weight.T if kind_of(module) == "conv1d" else weight.flatten(1)


def shaped_like(matrix: Tensor, module: nn.Module) -> Tensor:
    """The reverse of ``matrix_of``."""
    return matrix.T if kind_of(module) == "conv1d" else matrix.reshape(module.weight.shape)


def rows_of(x: Tensor, module: nn.Module) -> Tensor | None:
    """An input as the rows that the matrix multiplies; None where there are no such rows."""
    kind = kind_of(module)
    if kind != "conv":
        return None if kind == "embedding" else x.reshape(-1, x.shape[-1])
    if module.groups != 1:
        return None
    # Each channel convolved with one-hot kernels gives its patches, whatever the padding.
    size = module.weight[0, 0].numel()
    hot = torch.eye(size, dtype=x.dtype, device=x.device).reshape(size, 1, *module.kernel_size)
    channels = x.reshape(-1, 1, *x.shape[-len(module.kernel_size) :])
    patches = module._conv_forward(channels, hot, None)
    return patches.reshape(-1, module.in_channels * size, patches[0, 0].numel()).mT.flatten(0, 1)
