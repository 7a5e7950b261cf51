"""Follows values through a Torch model to see how its modules are joined, and edits them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from anyquant_backends.torch.internals import parameters_of, pytree
from anyquant_plugins.models.calibration.wiring import Edits, Node, Weights, Wiring
from anyquant_plugins.models.frameworks.torch.folding import exchange
from anyquant_plugins.models.frameworks.torch.kinds import kind_of, weight_of
from anyquant_plugins.models.frameworks.torch.structure import (
    Call,
    Forward,
    copied,
    replacing,
    tensors_in,
    watching,
)
from anyquant_plugins.models.frameworks.torch.survey import address_of, untie

_PROBED_VALUES = 4096
_HALVES = (torch.float16, torch.bfloat16)


class _InFloat32(TorchFunctionMode):
    """Computes in float32, as the noise of 16 bits can be as large as a wrong edit's effect."""

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        def widened(x: Any) -> Any:
            if isinstance(x, torch.dtype):
                return torch.float32 if x in _HALVES else x
            return x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x

        if getattr(function, "__name__", "") not in ("__get__", "__set__"):
            arguments, keywords = pytree.tree_map(widened, (arguments, keywords))
        return function(*arguments, **keywords or {})


@contextmanager
def _swapped(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give the parameters other values for a while, which may have another dtype."""
    with ExitStack() as stack:
        for parameter, new in values.items():
            stack.callback(setattr, parameter, "data", parameter.data)
            if parameter.dtype == torch.float16:  # A value that float16 cannot store must show.
                new = new.where(new.abs() <= torch.finfo(torch.float16).max, torch.nan)
            parameter.data = new
        yield


class _Flow(TorchFunctionMode):
    """Marks each tensor with the nearest modules from whose outputs it was computed."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: Any = WeakIdKeyDictionary()
        self._shapes: dict[str, torch.Size] = {}
        self.head_sizes: dict[str, int] = {}

    def sources(self, value: Any) -> frozenset[str]:
        return frozenset[str]().union(*(self._marks.get(x, ()) for x in tensors_in(value)))

    def start(self, name: str, output: Any) -> None:
        for x in tensors_in(output):
            self._marks[x], self._shapes[name] = frozenset([name]), x.shape

    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result, name = function(*arguments, **keywords or {}), getattr(function, "__name__", "")
        if name.endswith("_like") or name.startswith("new_"):  # These take no values.
            return result
        sources = self.sources(arguments[:1] if name.endswith("_as") else (arguments, keywords))
        for x in tensors_in(arguments[0] if name == "__setitem__" else result) if sources else ():
            self._marks[x], first = sources, min(sources)
            shape = self._shapes[first]
            is_split = x.ndim == len(shape) + 1 and x.shape[:-2] == shape[:-1]
            if len(sources) == 1 and is_split and x.numel() == shape.numel():
                self.head_sizes.setdefault(first, x.shape[-1])
        return result


class TorchWiring(Wiring):
    """``evaluating()`` sets up a run, and ``holding(module)`` keeps a module's weights in memory.

    The parameters that ``fixed`` names cannot be changed.
    """

    def __init__(
        self,
        model: nn.Module,
        call: Call,
        evaluating: Callable[[], AbstractContextManager[None]],
        holding: Callable[[nn.Module], AbstractContextManager[None]],
        fixed: Collection[str],
    ) -> None:
        self._model, self._call, self._evaluating, self._holding = model, call, evaluating, holding
        owners = {n: m for n, m in model.named_modules() if list(m.parameters(recurse=False))}
        blocked = {name.rpartition(".")[0] for name in fixed}
        self._modules = {n: m for n, m in owners.items() if _is_node(m) and n not in blocked}
        users = defaultdict(list)
        for name, module in owners.items():
            for parameter in module.parameters(recurse=False):
                users[address_of(parameter)].append(name)
        flow, sources, ran = _Flow(), dict[str, frozenset[str]](), set[str]()
        self._shifts: dict[str, float] = {}

        def before(name: str, given: Call) -> None:
            ran.add(name)
            if name in self._modules:
                sources[name] = sources.get(name, frozenset()) | flow.sources(tuple(given))
                if not kind_of(owners[name]) and name not in self._shifts:
                    self._shifts[name] = self._shift_of(owners[name], given)

        with watching(owners, before), watching(self._modules, after=flow.start), flow:
            self._run()
        self.nodes = {}
        for name, own in sources.items():
            module = owners[name]
            groups, outputs, inputs, _ = _canonical(parameters_of(module)["weight"], module).shape
            kind: Any = {None: "norm", "embedding": "embedding"}.get(kind_of(module), "layer")
            shared = (users[address_of(x)] for x in module.parameters(recurse=False))
            tied = tuple(user for names in shared for user in names if user != name)
            head_size = flow.head_sizes.get(name) if kind_of(module) != "conv" else None
            self.nodes[name] = Node(kind, groups * inputs, groups * outputs, own, head_size, tied)
        self.unreached = (owners.keys() - ran) | blocked

    def _shift_of(self, norm: nn.Module, given: Call) -> float:
        """Return 1 if the norm's gain is 1 + weight, as Gemma's is, and otherwise 0."""
        with self._holding(norm), _swapped({x: x * 0 for x in norm.parameters(recurse=False)}):
            output = norm.forward(*copied(given.arguments), **given.keywords)
        return float(any(x.any() for x in tensors_in(output)[:1]))

    def _run(self) -> Any:
        is_half = any(parameter.dtype in _HALVES for parameter in self._model.parameters())
        arguments, keywords = copied(self._call)
        with self._evaluating(), torch.no_grad(), _InFloat32() if is_half else nullcontext():
            return self._model(*arguments, **keywords)

    def read(self, name: str) -> Weights:
        module = self._modules[name]
        weight, bias = weight_of(module).detach().float(), getattr(module, "bias", None)
        weight = weight + shift if (shift := self._shifts.get(name)) else weight
        return Weights(_canonical(weight, module), None if bias is None else bias.detach().float())

    def parameters(self, name: str, values: Weights) -> dict[str, Tensor]:
        module, weight = self._modules[name], values.weight
        weight = weight - shift if (shift := self._shifts.get(name)) else weight
        weight = weight[0, :, :, 0].T if _has_inputs_first(module) else weight
        shape = dict(module.named_parameters(recurse=False))["weight"].shape
        own = {"weight": weight.reshape(shape), "bias": values.bias}
        return {f"{name}.{key}": x for key, x in own.items() if x is not None}

    def _new_values(self, name: str, edits: Edits) -> dict[Tensor, Tensor]:
        values = self.parameters(name, self.edited(name, edits))
        return {self._model.get_parameter(key): x for key, x in values.items()}

    def probe(self, edits: Edits) -> dict[str | int, Tensor]:
        seen: dict[str | int, Tensor] = {}

        def note(key: str | int, output: Any) -> None:
            for x in tensors_in(output)[:1]:
                step = max(x.numel() // _PROBED_VALUES, 1) | 1
                seen[key] = x.flatten()[::step].to(torch.float32, copy=True)

        def editing(name: str, forward: Forward) -> Forward:
            def run(*arguments: Any, **keywords: Any) -> Any:
                with self._holding(self._modules[name]), _swapped(self._new_values(name, edits)):
                    return forward(*arguments, **keywords)

            return run

        edited = {name: self._modules[name] for name in edits}
        with replacing(edited, editing), watching(self._modules, after=note):
            for number, output in enumerate(tensors_in(self._run())):
                note(number, output)
        return seen

    def apply(self, edits: Edits) -> None:
        for name in edits:
            if self.nodes[name].tied and self.nodes[name].kind == "layer":
                untie(self._model, name)
        for name in edits:
            exchange(self._new_values(name, edits))


def _is_node(module: nn.Module) -> bool:
    own: Mapping[str, Tensor] = dict(module.named_parameters(recurse=False))
    are_plain = all(type(x) is nn.Parameter for x in own.values())
    if own.keys() - {"bias"} != {"weight"} or not are_plain:
        return False
    weight, bias = own["weight"], getattr(module, "bias", None)
    if not weight.is_floating_point() or (bias is not None and "bias" not in own):
        return False
    is_norm = weight.ndim == 1 and own.get("bias", weight).shape == weight.shape
    return bool(kind_of(module)) or is_norm


def _has_inputs_first(module: nn.Module) -> bool:
    return kind_of(module) in ("conv1d", "embedding")


def _canonical(weight: Any, module: nn.Module) -> Tensor:
    """Return a weight in the shape that ``Weights`` describes."""
    x: Tensor = weight.T if _has_inputs_first(module) else weight
    groups = getattr(module, "groups", 1) if kind_of(module) == "conv" else 1
    return x.reshape(groups, len(x) // groups, x.shape[1] if x.ndim > 1 else 1, -1)
