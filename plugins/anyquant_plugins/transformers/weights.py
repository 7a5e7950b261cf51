"""Weights that are read when a module uses them, and dropped when it is done."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.extend import Checkpoint, place


class _ReadOnUse(dict[str, Any]):
    """A module's parameters. Unlike a forward hook, it also serves a parent that reaches in."""

    def __init__(self, parameters: Mapping[str, Any], read: Callable[[str], Tensor]) -> None:
        super().__init__(parameters)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        held = super().__getitem__(name)
        if held is None or not held.is_meta:
            return held
        return nn.Parameter(self._read(name), requires_grad=False)


def read_tensor(checkpoint: Checkpoint, name: str, device: Any) -> Tensor:
    value = checkpoint.read(name)
    with aq.use_backend("torch"):
        if isinstance(value, aq.QuantizedTensor):
            return value.to("torch", device).dequantize("float32")
        tensor = place(value, device)
    return tensor.float() if tensor.is_floating_point() else tensor


def attach(model: nn.Module, checkpoint: Checkpoint, names: Mapping[str, str], device: Any) -> None:
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""

        def read(name: str, prefix: str = prefix) -> Tensor:
            return read_tensor(checkpoint, names[prefix + name], device)

        module._parameters = _ReadOnUse(module._parameters, read)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, read(name) if prefix + name in names else buffer.to(device))


@contextmanager
def resident(module: nn.Module) -> Iterator[None]:
    """Hold the module's weights, and whatever is done to them, until the block ends."""
    absent = [
        (part._parameters, name, empty)
        for part in module.modules()
        for name, empty in part._parameters.items()
        if empty is not None and empty.is_meta
    ]
    try:
        with torch.no_grad():
            for parameters, name, _ in absent:
                parameters[name] = parameters[name]  # reads it
        yield
    finally:
        for parameters, name, empty in absent:
            parameters[name] = empty
