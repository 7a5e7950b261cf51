"""Runs a Torch model on calibration batches, block by block."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from anyquant import CalibrationError
from anyquant.common.arrays import dtype_name
from anyquant_plugins.models.calibration.gradient_statistics import EmbeddingStage
from anyquant_plugins.models.calibration.runner import Group, Runner, Sensitivity, Stage
from anyquant_plugins.models.frameworks.torch.chains import Chain, Replay, find_chains
from anyquant_plugins.models.frameworks.torch.float_products import fastest_float_products
from anyquant_plugins.models.frameworks.torch.kinds import (
    kind_of,
    matrix_of,
    shaped_like,
    weight_of,
)
from anyquant_plugins.models.frameworks.torch.padding import without_padding
from anyquant_plugins.models.frameworks.torch.projections import calling
from anyquant_plugins.models.frameworks.torch.sensitivity import Gradients, summed
from anyquant_plugins.models.frameworks.torch.stages import FoldSite, TorchStage
from anyquant_plugins.models.frameworks.torch.structure import (
    Call,
    Forward,
    by_parent,
    copied,
    tensors_in,
    trace,
    without_autocast,
)
from anyquant_plugins.models.frameworks.torch.wiring import TorchWiring

Resident = Callable[[nn.Module], AbstractContextManager[Any]]


class _Batch(Call):
    """Each run gets a copy, because a model may scale or shift its input in place."""

    def on(self, function: Forward) -> Any:
        return Call(*copied(tuple(self))).on(function)


class TorchRunner(Runner):
    """The ``Runner`` that calibrates a ``torch.nn.Module``.

    Args:
        model: The model. Calibration modifies its weights.
        batches: The calibration data. A mapping is passed to the model as keyword arguments, a
            tuple or list as positional arguments, and anything else as the only argument. A batch
            with an ``attention_mask`` is split into sequences without padding. A batch on the CPU
            is moved to the model's device.
        resident: For a model whose weights load on demand, ``resident(module)`` returns a
            context manager that keeps the module's weights in memory.
        dtypes: The stored dtype, by parameter name, where the model computes in another one.
        fixed: The parameters that equalization must not change, by name.
        projections: The layers for bare matrices, which join the model only while it runs.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        resident: Resident | None = None,
        dtypes: Mapping[str, str] | None = None,
        fixed: Collection[str] = (),
        projections: Mapping[str, nn.Module] | None = None,
    ) -> None:
        self._model, self._projections = model, projections or {}
        with calling(model, self._projections):
            self._named = dict(model.named_modules())
            parameters: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        self._calls = [Call.of(batch).beside(model) for batch in batches]
        if not self._calls:
            raise CalibrationError("the calibration data has no batches")
        with self._evaluating():
            self._calls = [_Batch(*call) for call in without_padding(model, self._calls)]
        self._resident = resident or (lambda _: nullcontext())
        self._fixed, self._turns, self._reloads = fixed, 1, resident is not None
        self._held: list[nn.Module] = []
        parameters |= {n: x for n, x in model.named_buffers() if n.endswith("running_mean")}
        self._stored = {name: dtype_name(tensor.dtype) for name, tensor in parameters.items()}
        self._stored.update(dtypes or {})
        uses = Counter(map(id, parameters.values()))
        self._unshared = {
            name: getattr(torch, self._stored[name])
            for name, parameter in parameters.items()
            if uses[id(parameter)] == 1 and name not in fixed
        }
        owners = defaultdict(list)
        for name, module in self._named.items():
            if kind_of(module):  # A packed or parametrized layer has no such parameter.
                owners[id(parameters.get(f"{name}.weight".lstrip("."), module))].append(name)
        self._tied = {name: names for names in owners.values() for name in names}

    def weight(self, name: str) -> Tensor:
        with self._holding(self._named[name]):
            matrix = matrix_of(self._named[name])
            return matrix.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def dtype(self, name: str) -> str:
        return self._stored[f"{name}.weight".lstrip(".")]

    def set_weight(self, name: str, matrix: Tensor) -> None:
        shaped = shaped_like(matrix, self._named[name])
        for module in map(self._named.__getitem__, self._tied[name]):
            with self._holding(module):
                weight = weight_of(module)
                weight.data = shaped.to(weight.dtype).contiguous()

    def take_turns(self, count: int) -> None:
        if not self._reloads:
            super().take_turns(count)
        self._turns = count

    def keep_share(self, rank: int, count: int) -> None:
        self._calls = [self._calls[0], *self._calls[rank or count :: count]]

    def wiring(self) -> TorchWiring:
        call = self._calls[0]
        return TorchWiring(self._model, call, self._evaluating, self._holding, self._fixed)

    def foldable_stages(self, names: Collection[str]) -> Iterator[Stage]:
        return self.stages(names, splits_layers=False)

    def stages(self, names: Collection[str], splits_layers: bool = True) -> Iterator[Stage]:
        layers = self._without_embeddings(names)
        with self._evaluating():
            chains, inside = find_chains(self._model, self._calls[0], layers), by_parent(layers)
            # Where the blocks are single layers, no factor could be folded inside a block.
            if not splits_layers and all(chain.layouts.keys() & layers for chain in chains):
                chains = []
            blocks = [block for chain in chains for block in chain.layouts]
            chained = {name for block in blocks for name in inside.get(block, ())}
            outside = [name for name in names if name not in chained]
            replays = [Replay(self._model, self._calls) for _ in range(1 + self._turns)]
            starts = [replays[0].arguments(first, first.segments[0]) for first in chains[:1]]
            tables = self._embedding_stages(outside, blocks)
            for turn, replay in enumerate(replays[1:]):
                with ExitStack() as stack:
                    for name in (user for own in outside for user in self._tied[own]):
                        stack.enter_context(self._holding(self._named[name]))
                    yield from self._outside(outside, blocks, tables, turn)
                    if chains and outside:  # The blocks then correct the embedding's error too.
                        starts.append(replay.arguments(chains[0], chains[0].segments[0]))
                    else:
                        starts += starts[:1]
            del tables
            yield from self._blocks(chains, inside, replays, starts)

    def _embedding_stages(self, names: list[str], blocks: list[str]) -> list[Stage]:
        layers = self._without_embeddings(names)
        if not (embeddings := {name: self._tied[name] for name in names if name not in layers}):
            return []
        users = [user for tied in embeddings.values() for user in tied]
        tapped = [user for user in users if kind_of(self._named[user]) == "embedding"]
        return [EmbeddingStage(embeddings, self._gradients(tapped, blocks).at_outputs)]

    def _outside(
        self, names: list[str], blocks: list[str], tables: list[Stage], turn: int
    ) -> Iterator[Stage]:
        for table in tables:  # The turns share its gradients, which are the float model's.
            table.turn = turn
            yield table
        if layers := self._without_embeddings(names):
            # Folding needs the producer in memory, which is certain only without blocks.
            stage = TorchStage(self._model, self._named, layers, None, self._calls, self._unshared)
            stage.foldable = stage.is_whole = not blocks
            stage.turn = turn
            yield stage

    def _blocks(
        self,
        chains: list[Chain],
        layers: dict[str, list[str]],
        replays: list[Replay],
        given: list[dict[str, dict[int, Call]]],
    ) -> Iterator[Stage]:
        """Yield each block's stages. Both lists start with the float model, then each turn."""
        modules, refused = by_parent(self._named), [set[FoldSite]() for _ in range(self._turns)]
        segments = [(chain, segment) for chain in chains for segment in chain.segments]
        for position, (chain, segment) in enumerate(segments):
            if position:
                given = [replay.arguments(chain, segment) for replay in replays]
            batches, is_last = list(given[0][segment[0]]), position == len(segments) - 1
            hidden = [[call.first for call in run[segment[0]].values()] for run in given]
            for block in segment:
                first, *inputs = (
                    list(map(Call.with_first, run[block].values(), xs))
                    for run, xs in zip(given, hidden, strict=True)
                )
                for run in given:
                    run.pop(block, None)  # Its inputs are freed with the stage.
                module, named = self._named[block], {n: self._named[n] for n in modules[block]}
                own, originals, outputs = layers.get(block, []), None, []
                is_end = is_last and block == segment[-1]
                for turn, (now, sites) in enumerate(zip(inputs, refused, strict=True)):
                    with self._holding(module):
                        stage = TorchStage(module, named, own, first, now, self._unshared, sites)
                        stage.turn, stage.original_outputs = turn, originals
                        yield stage
                        outputs.append([] if is_end else stage.outputs())
                    originals = stage.original_outputs
                if is_end:
                    return
                results = (originals or outputs[0], *outputs)
                hidden = [[tensors_in(output)[0] for output in run] for run in results]
                if not is_last and (chain.is_tapped or block == segment[-1]):
                    for replay, kept in zip(replays, results, strict=True):
                        replay.keep(chain, block, dict(zip(batches, kept, strict=True)))

    def run_all(self) -> None:
        """Run every batch through the whole model, in evaluation mode and without gradients."""
        with self._evaluating(), torch.no_grad():
            for call in self._calls:
                call.on(self._model)

    def outputs(self) -> Iterator[dict[str, Tensor]]:
        for call in self._calls:
            with self._evaluating(), torch.no_grad():
                result = call.on(self._model)
            if not isinstance(result, Mapping):  # The first tensor is the prediction.
                result = dict(zip(["output"], tensors_in(result), strict=False))
            yield {
                str(name): x
                for name, x in result.items()
                if isinstance(x, Tensor) and x.is_floating_point() and name != "loss"
            }

    def groups(self, names: Collection[str]) -> list[Group]:
        layers = self._without_embeddings(names)
        with self._evaluating(), torch.no_grad():
            return trace(self._model, self._calls[0], self._named, layers).groups

    def sensitivities(self, names: Collection[str]) -> Mapping[str, Sensitivity]:
        """A tied weight's sensitivity is the sum of those of the layers that share it."""
        with self._evaluating():
            users = [user for name in names for user in self._tied[name]]
            measured = self._gradients(users).of_weights()
        shared = {name: [measured[n] for n in self._tied[name] if n in measured] for name in names}
        return {name: summed(own) for name, own in shared.items() if own}

    def output_hessians(self, names: Collection[str]) -> Mapping[str, list[Tensor]]:
        with self._evaluating():
            return self._gradients(self._without_embeddings(names)).of_outputs()

    def token_importances(self, names: Collection[str]) -> Mapping[str, list[Tensor]]:
        with self._evaluating():
            return self._gradients(self._without_embeddings(names)).of_tokens()

    def _gradients(self, names: list[str], blocks: list[str] | None = None) -> Gradients:
        if blocks is None:
            chains = find_chains(self._model, self._calls[0], self._without_embeddings(names))
            blocks = [block for chain in chains for block in chain.layouts]
        layers, modules = ({name: self._named[name] for name in own} for own in (names, blocks))
        return Gradients(self._model, self._calls, layers, modules)

    def _without_embeddings(self, names: Collection[str]) -> list[str]:
        return [name for name in names if kind_of(self._named[name]) != "embedding"]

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
        """Turn off autocast, dropout and the KV cache, which would grow as a block is rerun."""
        with ExitStack() as stack:
            stack.enter_context(without_autocast(self._model))
            stack.enter_context(fastest_float_products())
            stack.enter_context(calling(self._model, self._projections))
            for module in self._named.values():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
                config: Any = getattr(module, "config", None)
                if getattr(config, "use_cache", False):
                    stack.callback(setattr, config, "use_cache", True)
                    config.use_cache = False
            yield
