"""Finds a model's blocks, shared inputs and residual additions by running it."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from anyquant.common.arrays import is_on_device
from anyquant.dispatch.lookup import beside
from anyquant_backends.torch.internals import parameters_of, pytree
from anyquant_plugins.models.calibration.runner import Group
from anyquant_plugins.models.frameworks import calls

Modules = Mapping[str, nn.Module]
Forward = Callable[..., Any]

_ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__)
_autocast = ContextVar[tuple[str, torch.dtype] | None]("autocast", default=None)


@contextmanager
def without_autocast(model: nn.Module) -> Iterator[None]:
    """Turn autocast off, because it would compute Hessians in half precision.

    A model with 16-bit weights may be unable to run without it, so its own calls keep it.
    """
    is_half = any(parameter.itemsize == 2 for parameter in model.parameters())
    with ExitStack() as stack:
        for device in ("cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")):
            if torch.is_autocast_enabled(device):
                if is_half:
                    stack.callback(_autocast.set, _autocast.get())
                    _autocast.set((device, torch.get_autocast_dtype(device)))
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


class Call(calls.Call):
    """A call of a Torch module, which keeps any autocast that the model needs."""

    def beside(self, model: nn.Module) -> "Call":
        """Move a batch that is all on the CPU to the device of the model's first weight.

        Any other batch was placed on purpose, and may have parts that must stay, such as lengths.
        """
        like = next(chain(model.parameters(), model.buffers()), None)
        if like is None or not is_on_device(like) or not all(x.is_cpu for x in tensors_in(self)):
            return self
        return Call(*_moved(tuple(self), like))

    def on(self, function: Forward) -> Any:
        autocast = _autocast.get()
        with nullcontext() if autocast is None else torch.autocast(*autocast):
            return super().on(function)

    def has_rows_of(self, x: Tensor) -> bool:
        """Return whether ``x`` has as many rows (tokens) as this call's input."""
        first = self.first
        return isinstance(first, Tensor) and first.shape[:-1].numel() == x.shape[:-1].numel()


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _moved(value: Any, like: Tensor) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.dtype == torch.float64:
            return beside(leaf, like)
        if isinstance(leaf, Tensor | PackedSequence):
            return leaf.to(like.device)  # type: ignore[arg-type]
        if isinstance(leaf, MutableMapping):  # Such as a tokenizer's, which pytree does not open.
            leaf = copy.copy(leaf)
            leaf.update(_moved(dict(leaf), like))
        return leaf

    return pytree.tree_map(move, value, is_leaf=lambda node: isinstance(node, PackedSequence))


def copied(value: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.clone, value)


@contextmanager
def watching(
    modules: Modules,
    before: Callable[[str, Call], None] | None = None,
    after: Callable[[str, Any], None] | None = None,
) -> Iterator[None]:
    """Call ``before(name, call)`` and ``after(name, output)`` around each module's forward."""
    with ExitStack() as stack:
        for name, module in modules.items():
            if before is not None:
                hook = lambda _, *call, name=name: before(name, Call(*call))  # noqa: E731
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            if after is not None:
                done = module.register_forward_hook(lambda _, __, out, name=name: after(name, out))
                stack.enter_context(done)
        yield


@contextmanager
def replacing(modules: Modules, make: Callable[[str, Forward], Forward]) -> Iterator[None]:
    """Temporarily replace each module's forward with ``make(name, original forward)``."""
    with ExitStack() as stack:
        for name, module in modules.items():
            if "forward" in vars(module):
                stack.callback(setattr, module, "forward", module.forward)
            else:
                stack.callback(delattr, module, "forward")
            module.forward = make(name, module.forward)
        yield


class Residuals(TorchFunctionMode):
    """Calls ``report(name, output, other)`` when an expected output is added to another tensor."""

    def __init__(self, report: Callable[[str, Tensor, Tensor], None]) -> None:
        super().__init__()
        self._report, self._outputs = report, dict[str, Tensor]()

    def expect(self, name: str, output: Any) -> None:
        if isinstance(output, Tensor):
            self._outputs[name] = output

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function in _ADDITIONS and not keywords and len(tensors_in(arguments)) == 2:
            for name, output in list(self._outputs.items()):
                for ours, other in (arguments, arguments[::-1]):
                    if _same_memory(ours, output) and other.shape == ours.shape:
                        del self._outputs[name]
                        self._report(name, output, other.reshape(output.shape))
                        break
        result = function(*arguments, **keywords or {})
        # Once an output has been used, a later addend may derive from it, as in GELU's x + x**3.
        for name, output in list(self._outputs.items()):
            used = any(_shares_memory(x, output) for x in tensors_in(arguments))
            if used and any(not _shares_memory(x, output) for x in tensors_in(result)):
                del self._outputs[name]
        return result


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    plain = a.layout == b.layout == torch.strided
    return bool(plain and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())


def _same_memory(a: Tensor, b: Tensor) -> bool:
    alike = a.ndim > 1 and a.shape[-1:] == b.shape[-1:] and a.numel() == b.numel() > 0
    return bool(alike and a.is_contiguous() and a.data_ptr() == b.data_ptr())


@dataclass
class Structure:
    """What one forward pass showed about the layers within a module."""

    groups: list[Group] = field(default_factory=list)
    # The layers whose output is added to a residual stream, each with the stream's width.
    residual: dict[str, int] = field(default_factory=dict)
    # The layers that ran more than once or on only some of the tokens, as experts do.
    routed: set[str] = field(default_factory=set)
    # Every module with a weight, in the order in which they finished.
    order: list[str] = field(default_factory=list)
    # The batch norm that takes each layer's output, where one does.
    batch_norms: dict[str, str] = field(default_factory=dict)


def trace(module: nn.Module, call: Call, named: Modules, layers: Collection[str]) -> Structure:
    structure, inputs, runs = Structure(), dict[str, Tensor](), Counter[str]()
    residuals = Residuals(
        lambda name, output, _: structure.residual.update({name: output.shape[-1]})
    )
    owners = {name: child for name, child in named.items() if "weight" in parameters_of(child)}
    layers, latest = set(layers), dict[str, Any]()

    def before(name: str, given: Call) -> None:
        if getattr(named[name], "running_mean", None) is not None:
            structure.batch_norms |= {n: name for n, x in latest.items() if x is given.first}
        if name in layers:
            inputs.setdefault(name, given.first)
            runs[name] += 1

    def after(name: str, output: Any) -> None:
        structure.order.append(name)
        latest.clear()
        latest[name] = output
        if name in layers and not hasattr(named[name], "kernel_size"):
            residuals.expect(name, output)

    with watching(owners, before, after), residuals:
        call.on(module)
    shared: dict[str | int, list[str]] = {}
    for name, x in inputs.items():
        # Convolutions are never grouped, because each cuts a shared input into its own patches.
        alone = runs[name] > 1 or hasattr(named[name], "kernel_size")
        shared.setdefault(name if alone else id(x), []).append(name)
        if runs[name] > 1 or not call.has_rows_of(x):
            structure.routed.add(name)
    structure.groups = [tuple(names) for names in shared.values()]
    lone = {group[0] for group in structure.groups if len(group) == 1} - structure.routed
    structure.residual = {name: width for name, width in structure.residual.items() if name in lone}
    return structure


def find_reusable(
    module: nn.Module, call: Call, named: Modules, layers: Collection[str]
) -> dict[str, set[str]]:
    """Return the layers' parents, such as attention, whose outputs can be cached.

    Such a parent runs once and does not modify its arguments. Its name maps to the layers that its
    output may depend on, which are those inside it and those that ran before it.
    """
    inside = by_parent(layers)
    holding = {layer.rpartition(".")[0] for layer in layers}
    parents = {
        name: child for name, child in named.items() if name in holding and child is not module
    }
    ran, reusable, entered = set[str](), dict[str, set[str]](), dict[str, list[Any]]()

    def before(name: str, given: Call) -> None:
        arguments = tensors_in(tuple(given))
        entered.setdefault(name, []).append((arguments, copied(arguments)))

    def after(name: str, _: Any) -> None:
        if all(map(torch.equal, *entered[name][0])):
            reusable[name] = ran | set(inside[name])

    with (
        watching({name: named[name] for name in layers}, lambda name, _: ran.add(name)),
        watching(parents, before, after),
    ):
        call.on(module)
    return {name: needs for name, needs in reusable.items() if len(entered[name]) == 1}


def by_parent(names: Iterable[str]) -> dict[str, list[str]]:
    """Map each module's name to those of ``names`` that are ``within`` it, in their order."""
    inside: dict[str, list[str]] = {}
    for name in names:
        parts = name.split(".") if name else []
        for depth in range(len(parts) + 1):
            inside.setdefault(".".join(parts[:depth]), []).append(name)
    return inside


def within(name: str, parent: str) -> bool:
    return not parent or name == parent or name.startswith(f"{parent}.")
