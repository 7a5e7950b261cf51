"""Torch's private names, for the things that it offers no public way to do.

A function that this Torch lacks has a slower fallback, or raises an error when it is called.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils import _pytree

from anyquant import BackendError


def _private(path: str, fallback: Any = None) -> Any:
    def missing(*arguments: Any, **keywords: Any) -> None:
        raise BackendError(f"anyquant needs torch.{path}, which Torch {torch.__version__} lacks")

    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return fallback or missing


pytree = _pytree
EXTENSION_FILE = torch._C.__file__
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"

active_ddp_module = _private("nn.parallel.DistributedDataParallel._get_active_ddp_module")
is_alias_of = _private("_C._is_alias_of")
is_transformed = _private("_C._are_functorch_transforms_active", lambda: True)
tensor_without_memory = _private("Tensor._make_wrapper_subclass")
multiply_int8 = _private("_int_mm")
arrange_filters = _private("ops.onednn.qconv_prepack")
convolve_int8 = _private("ops.onednn.qconv_pointwise")
assert_later = _private("_assert_async")
# The public function builds an object at each call.
cuda_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
next_node_number = _private("_C._autograd._get_sequence_nr", lambda: 0)
saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: None)
_running_node = _private("_C._current_autograd_node", lambda: None)
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 1)


def running_node() -> tuple[str, int]:
    """Return the name and the number of the autograd node that the backward pass is running."""
    node = _running_node()
    return (node.name(), node._sequence_nr()) if hasattr(node, "_sequence_nr") else ("", -1)


def version_of(x: torch.Tensor) -> int:
    """Return a number that grows when ``x`` changes in place. An inference tensor has none."""
    return x._version


def is_watched() -> bool:
    """Return whether a dispatch mode or forward-mode differentiation must see each operation."""
    return bool(_dispatch_modes() or getattr(forward_ad, "_current_level", 0) >= 0)


@contextmanager
def untraced() -> Iterator[None]:
    """Hide the calls in a block from ``torch.jit.trace``, so that their results are constants."""
    state, set_state = _private("_C._get_tracing_state")(), _private("_C._set_tracing_state")
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of parameters, which a property cannot hide."""
    return module._parameters


def replace_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the hooks that run before the module's ``forward``, and those that run after it."""
    return module._forward_pre_hooks, module._forward_hooks


def remove_hook(module: nn.Module, function: object) -> None:
    """Remove a forward hook or pre-hook without its handle, which stored pickles lack."""
    for hooks in hooks_of(module):
        for key in [key for key, hook in hooks.items() if hook is function]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def convolve(module: Any, x: torch.Tensor, weight: torch.Tensor) -> Any:
    """Run a convolution with another weight and no bias, but with its own strides and padding."""
    return module._conv_forward(x, weight, None)


class ComputedRecurrentWeights(nn.RNNBase):
    """A recurrent module that reads its weights at each call, where Torch's keeps a list."""

    @property
    def _flat_weights(self) -> list[Any]:  # type: ignore[override]
        return [getattr(self, name, None) for name in self._flat_weights_names]

    def _init_flat_weights(self) -> None:
        vars(self).pop("_flat_weights", None)

    def _update_flat_weights(self) -> None:
        """There is no list to update."""

    def flatten_parameters(self) -> None:
        """There is no lasting memory to arrange."""


def refresh_recurrent_weights(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()
