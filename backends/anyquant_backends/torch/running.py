"""Runs a Torch model on calibration batches, block by block."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec

from anyquant import CalibrationError
from anyquant.extend import Group, Runner, Sensitivity, Stage, dtype_name
from anyquant_backends.torch import sensitivity
from anyquant_backends.torch.kinds import kind_of, matrix_of, shaped_like, weight_of
from anyquant_backends.torch.stages import FoldSite, TorchStage
from anyquant_backends.torch.tracing import Call, Modules, by_parent, find_chain, replacing, trace

Resident = Callable[[nn.Module], AbstractContextManager[Any]]


class _LastBlock(BaseException):
    """Ends a forward pass once the last block's arguments are known."""


class TorchRunner(Runner):
    """The ``Runner`` that calibrates a ``torch.nn.Module``.

    Args:
        model: The model. Calibration modifies its weights.
        batches: The calibration data. A mapping is passed to the model as keyword arguments, a
            tuple or list as positional arguments, and anything else as the only argument.
        resident: For a model whose weights load on demand, ``resident(module)`` returns a
            context manager that keeps the module's weights in memory.
        dtypes: The stored dtype, by parameter name, where the model computes in another one.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        resident: Resident | None = None,
        dtypes: Mapping[str, str] | None = None,
    ) -> None:
        self._model, self._named = model, dict(model.named_modules())
        self._calls = [Call.of(batch) for batch in batches]
        if not self._calls:
            raise CalibrationError("the calibration data has no batches")
        self._resident = resident or (lambda _: nullcontext())
        self._held: list[nn.Module] = []
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._stored = {name: dtype_name(each.dtype) for name, each in parameters.items()}
        self._stored.update(dtypes or {})
        uses = Counter(map(id, parameters.values()))
        self._unshared = {
            name: getattr(torch, self._stored[name])
            for name, each in parameters.items()
            if uses[id(each)] == 1
        }

    def weight(self, name: str) -> Tensor:
        with self._holding(self._named[name]):
            matrix = matrix_of(self._named[name])
            return matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def dtype(self, name: str) -> str:
        return self._stored[f"{name}.weight".lstrip(".")]

    def set_weight(self, name: str, matrix: Tensor) -> None:
        module = self._named[name]
        # A tied weight is not changed, because that would change the other layer too.
        if f"{name}.weight".lstrip(".") in self._unshared:
            with self._holding(module):
                weight = weight_of(module)
                weight.data = shaped_like(matrix, module).to(weight.dtype).contiguous()

    def stages(self, names: Collection[str]) -> Iterator[Stage]:
        layers = self._without_embeddings(names)
        with self._evaluating():
            chain = self._chain(layers)
            inside = by_parent(layers)
            chained = {name for block in chain for name in inside.get(block, ())}
            if outside := [name for name in layers if name not in chained]:
                with ExitStack() as stack:
                    for name in outside:
                        stack.enter_context(self._holding(self._named[name]))
                    # Folding needs the producer in memory, which is certain only without blocks.
                    foldable = {} if chain else self._unshared
                    yield TorchStage(self._model, self._named, outside, None, self._calls, foldable)
            if chain:
                yield from self._blocks(chain, inside)

    def _blocks(
        self, layouts: dict[str, TreeSpec], layers: dict[str, list[str]]
    ) -> Iterator[Stage]:
        chain, given, refused = list(layouts), self._calls_of(layouts), set[FoldSite]()
        originals = hidden = [call.first for call in given[chain[0]]]
        modules = by_parent(self._named)
        for block in chain:
            module, own = self._named[block], layers.get(block, [])
            named = {name: self._named[name] for name in modules[block]}
            first, now = (
                list(map(Call.with_first, given[block], xs)) for xs in (originals, hidden)
            )
            with self._holding(module):
                stage = TorchStage(module, named, own, first, now, self._unshared, refused)
                yield stage
                if block != chain[-1]:
                    hidden = stage.outputs()
                    originals = stage.original_outputs or hidden

    @torch.no_grad()
    def _calls_of(self, layouts: dict[str, TreeSpec]) -> dict[str, list[Call]]:
        """Return each block's arguments for each batch. The blocks themselves are not run."""
        chain, blocks = list(layouts), {name: self._named[name] for name in layouts}
        given = {name: list[Call]() for name in chain}

        def stand_in(name: str, *arguments: Any, **keywords: Any) -> Any:
            given[name].append(call := Call(arguments, keywords))
            if name == chain[-1]:
                raise _LastBlock
            return layouts[name].unflatten([call.first, *[None] * (layouts[name].num_leaves - 1)])

        with replacing(blocks, lambda name, _: partial(stand_in, name)):
            for call in self._calls:
                with suppress(_LastBlock):
                    call.on(self._model)
        if any(len(calls) != len(self._calls) for calls in given.values()):
            raise CalibrationError("the model runs different blocks for different batches")
        return given

    def run_all(self) -> None:
        """Run every batch through the whole model, in evaluation mode and without gradients."""
        with self._evaluating(), torch.no_grad():
            for call in self._calls:
                call.on(self._model)

    def groups(self, names: Collection[str]) -> list[Group]:
        with self._evaluating(), torch.no_grad():
            return trace(
                self._model, self._calls[0], self._named, self._without_embeddings(names)
            ).groups

    def sensitivities(self, names: Collection[str]) -> Mapping[str, Sensitivity]:
        with self._evaluating():
            return sensitivity.of_weights(*self._for_gradients(names))

    def token_importances(self, names: Collection[str]) -> Mapping[str, list[Tensor]]:
        with self._evaluating():
            return sensitivity.of_tokens(*self._for_gradients(names))

    def _for_gradients(
        self, names: Collection[str]
    ) -> tuple[nn.Module, list[Call], Modules, Modules]:
        layers = self._without_embeddings(names)
        blocks = {name: self._named[name] for name in self._chain(layers)}
        return self._model, self._calls, {name: self._named[name] for name in layers}, blocks

    def _without_embeddings(self, names: Collection[str]) -> list[str]:
        return [name for name in names if kind_of(self._named[name]) != "embedding"]

    @torch.no_grad()
    def _chain(self, layers: list[str]) -> dict[str, TreeSpec]:
        return find_chain(self._model, self._calls[0], layers)

    @contextmanager
    def _holding(self, module: nn.Module) -> Iterator[None]:
        if any(module in held.modules() for held in self._held):
            yield
            return
        with self._resident(module):
            self._held.append(module)
            try:
                yield
            finally:
                self._held.remove(module)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Turn off dropout, and also the KV cache, which would grow each time a block is rerun."""
        with ExitStack() as stack:
            for module in self._named.values():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                config: Any = getattr(module, "config", None)
                if getattr(config, "use_cache", False):
                    stack.callback(setattr, config, "use_cache", True)
                    config.use_cache = False
            yield
