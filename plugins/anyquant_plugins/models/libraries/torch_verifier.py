"""The base of the verifiers of Torch models, which tries inputs and collects outputs."""

import gc
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data import sample_inputs
from anyquant_plugins.models.libraries.streamed_weights import limit_threads


class Batches(NamedTuple):
    """The keyword arguments of a few calls of a model, and the words that describe them."""

    description: str
    calls: list[dict[str, Tensor]]


class TorchVerifier(Verifier):
    """Runs the source on the first of ``candidates`` that it accepts, and the others likewise."""

    batches: Batches | None = None
    _lacking: Sequence[str] = ()

    @abstractmethod
    def candidates(self, model: Any) -> Iterable[Batches]:
        """Yield inputs that may fit the model, starting with those that reach the most of it."""

    def run_source(self) -> ModelRun:
        return self.run_decoded(self.source)

    @abstractmethod
    def run_decoded(self, output: Checkpoint) -> ModelRun:
        """Run the source's model on the decoded tensors of the source or of the output."""

    def run(self, model: nn.Module, missing: Sequence[str] = (), **info: Any) -> ModelRun:
        """Run a loaded model. ``missing`` and ``info`` are the fields of ``ModelRun``."""
        if self.batches is None:
            self._lacking = missing
        # The parameters that the source itself lacks get the same values in every model.
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for name in sorted(parameters.keys() & set(self._lacking)):
            parameters[name].data.normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
        if self.batches is None:
            self.batches, outputs = _first_that_runs(model, self.candidates(model))
        else:
            outputs = outputs_of(model, self.batches.calls)
        return ModelRun(outputs, self.batches.description, missing, **info)


def noise(*shape: int) -> Tensor:
    return torch.from_numpy(sample_inputs.noise(*shape))


def make_room() -> None:
    """Free the previous model, which hooks keep alive in cycles, and apply the thread limit."""
    gc.collect()
    limit_threads()


def _first_that_runs(
    model: nn.Module, candidates: Iterable[Batches]
) -> tuple[Batches, dict[str, Array]]:
    """Return the first inputs that the model accepts, and its outputs on them."""
    first_failure = None
    for batches in candidates:
        try:
            if outputs := outputs_of(model, batches.calls):
                return batches, outputs
        except Exception as error:  # A model refuses an input with an error of any type.
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            first_failure = first_failure or f"; on {batches.description} it raised {reason!r}"
    raise aq.CheckpointError(
        f"no input could be made for {type(model).__name__}{first_failure or ''}"
    )


def outputs_of(model: nn.Module, calls: list[dict[str, Tensor]]) -> dict[str, Array]:
    """Return each floating-point output of the calls, joined into rows if they have one width."""
    outputs: dict[str, list[Tensor]] = {}
    for call in calls:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # Some models draw masks or noise even in evaluation mode.
            result = model(**{name: value.clone() for name, value in call.items()})
        for name, values in _float_tensors(result, ""):
            outputs.setdefault(name or "output", []).append(values.detach().float())
    return {name: _joined(parts).numpy() for name, parts in outputs.items()}


def _joined(parts: list[Tensor]) -> Tensor:
    widths = {part.shape[-1:] for part in parts}
    width = tuple(widths.pop()) if len(widths) == 1 else ()
    return torch.cat([part.reshape(-1, *width) for part in parts])


def _float_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.numel():
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _float_tensors(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _float_tensors(item, name)
