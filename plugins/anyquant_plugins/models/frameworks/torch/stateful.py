"""The base of quantizers whose state advances in training, and their way into compiled graphs.

That state is a Python object, such as a plugin's observer. A graph therefore holds an operator
that finds the module by its handle, and runs the same code as an eager call.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from anyquant.common.arrays import is_on_device
from anyquant_backends.torch.recording import refuse_capture
from anyquant_plugins.models.frameworks.torch.recomputation import Decisions
from anyquant_plugins.models.frameworks.torch.replicas import Replicas

_modules = WeakValueDictionary[int, Any]()
_sites = itertools.count(1)


class Stateful(nn.Module):
    """A subclass calls ``_register`` when it is built."""

    replicas: Replicas
    decisions: Decisions

    def _register(self, name: str) -> None:
        _modules[id(self)], self.replicas, self.decisions = self, Replicas(name), Decisions()
        # The handle is a tensor, so that a model's identical blocks can share one compiled graph.
        self._handle = torch.tensor(id(self), device="cpu")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: state[name] for name in state if name not in ("_handle", "decisions")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register(state["replicas"].name if "replicas" in state else "a layer")


def kept(held: Any, new: Tensor) -> Tensor:
    """Return new state. On a GPU it overwrites ``held``, which a captured graph goes on reading."""
    if not is_on_device(new):
        return new
    is_alike = isinstance(held, Tensor) and not held.is_inference()
    if is_alike and (held.shape, held.dtype, held.device) == (new.shape, new.dtype, new.device):
        return held.copy_(new)  # type: ignore[no-any-return]
    refuse_capture(new, "a running scale has not settled yet; run more steps before the capture")
    return new.clone()


def module_of(handle: Tensor) -> Any:
    return _modules[int(handle)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def new_site() -> int:
    """Return a number for one call in a graph, which keeps the compiler from merging calls."""
    return next(_sites)
