"""Makes any Torch model read each weight from a checkpoint on use, and keep it only on request."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.common.arrays import is_on_device
from anyquant.dispatch.lookup import place
from anyquant_backends.torch.internals import parameters_of, replace_parameters
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

Derived = Mapping[str, Callable[[], Tensor]]


class _ReadOnUse(dict[str, nn.Parameter | None]):
    """A module's parameter dictionary, which reads a meta parameter whenever it is accessed.

    Unlike a forward hook, this also works when a parent module uses the parameter directly.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter | None], read: Callable[[str], Tensor]
    ) -> None:
        super().__init__(parameters)
        self._read, self.keeps = read, False

    def __getitem__(self, name: str) -> nn.Parameter | None:
        held = super().__getitem__(name)
        if held is None or not held.is_meta:
            return held
        parameter = nn.Parameter(self._read(name), requires_grad=False)
        if self.keeps and _has_room(parameter):
            self[name] = parameter
        return parameter


def _has_room(weight: Tensor) -> bool:
    """Return whether half of the weight's GPU is free. Activations and a KV cache may need that."""
    if not is_on_device(weight):
        return False
    library = torch.get_device_module(weight.device)
    if weight.is_mps:
        return bool(2 * library.current_allocated_memory() < library.recommended_max_memory())
    if not hasattr(library, "mem_get_info"):
        return False
    free, total = library.mem_get_info(weight.device)
    if hasattr(library, "memory_reserved"):  # The driver counts Torch's spare blocks as used.
        free += library.memory_reserved(weight.device) - library.memory_allocated(weight.device)
    return bool(2 * free > total)


def read_decoded(checkpoint: Checkpoint, name: str, device: torch.device | str) -> Tensor:
    """Read a tensor onto ``device``, in the model's shape. A quantized one becomes float32."""
    value = checkpoint.read(name)
    with aq.use_backend("torch"):
        tensor: Tensor = (
            value.to("torch", device).dequantize("float32")
            if isinstance(value, aq.QuantizedTensor)
            else place(value, device)
        )
    return tensor.reshape(checkpoint.tensors[name].original_shape)


def read_tensor(checkpoint: Checkpoint, name: str, device: torch.device | str) -> Tensor:
    """Read a tensor as ``read_decoded`` does, but with any floats as float32."""
    is_wide = checkpoint.tensors[name].dtype == "float64"  # Not every device has that dtype.
    tensor = read_decoded(checkpoint, name, "cpu" if is_wide else device)
    return (tensor.float() if tensor.is_floating_point() else tensor).to(device)


def torch_device(device: Any) -> torch.device:
    with aq.use_backend("torch"):
        return torch.device(place(torch.zeros(1), device).device)


def limit_threads() -> None:
    torch.set_num_threads(min(torch.get_num_threads(), aq.get_num_threads()))


def attach(
    model: nn.Module,
    checkpoint: Checkpoint,
    names: Mapping[str, str],
    derived: Derived,
    device: torch.device,
) -> None:
    """Make the model read its parameters on use, and put its buffers on ``device``.

    ``names`` maps the model's parameters and buffers to the checkpoint's tensors, and ``derived``
    computes those that no one tensor holds.
    """
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""

        def read(name: str, prefix: str = prefix) -> Tensor:
            if prefix + name in derived:
                return derived[prefix + name]().to(device)
            return read_tensor(checkpoint, names[prefix + name], device)

        replace_parameters(module, _ReadOnUse(parameters_of(module), read))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, read(name) if prefix + name in names else buffer.to(device))


@contextmanager
def kept_while_room(model: nn.Module) -> Iterator[None]:
    """Keep each weight that is read onto a GPU with room to spare, until the context exits."""
    with ExitStack() as stack:
        for parameters in map(parameters_of, model.modules()):
            if isinstance(parameters, _ReadOnUse):
                stack.callback(parameters.update, list(parameters.items()))
                stack.callback(setattr, parameters, "keeps", parameters.keeps)
                parameters.keeps = True
        yield


@contextmanager
def resident(module: nn.Module) -> Iterator[None]:
    """Keep the module's weights in memory, with any changes to them, until the context exits."""
    absent = [
        (parameters_of(part), name, empty)
        for part in module.modules()
        for name, empty in parameters_of(part).items()
        if empty is not None and empty.is_meta
    ]
    try:
        with torch.no_grad():
            for parameters, name, _ in absent:
                parameters[name] = parameters[name]  # The lookup reads it from the checkpoint.
        yield
    finally:
        for parameters, name, empty in absent:
            parameters[name] = empty
