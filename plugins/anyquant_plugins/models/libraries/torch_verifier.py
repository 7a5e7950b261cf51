"""What the verifiers of Torch models share: decoding weights, trying inputs, taking outputs."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import place
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales


class Batches(NamedTuple):
    """The keyword arguments of a few calls of a model, and the words that describe them."""

    description: str
    calls: list[dict[str, Tensor]]


def float_state(checkpoint: Checkpoint, dtype: str | None = "float32") -> dict[str, Tensor]:
    """Return the tensors in the model's shapes. Quantized ones decode to ``dtype`` or their own."""
    state, unused = {}, runtime_scales(checkpoint)
    for name, info in checkpoint.tensors.items():
        if name not in unused:
            value = checkpoint.read(name)
            values = value.dequantize(dtype) if isinstance(value, aq.QuantizedTensor) else value
            with aq.use_backend("torch"):
                state[name] = place(values).reshape(info.original_shape)
    return state


def make_room() -> None:
    """Free the previous model, which hooks keep alive in cycles, and apply the thread limit."""
    gc.collect()
    torch.set_num_threads(min(torch.get_num_threads(), aq.get_num_threads()))


def fill_missing(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Give the parameters that the source itself lacks the same values in every model."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in sorted(parameters.keys() & set(names)):
        parameters[name].data.normal_(0, 0.02, generator=torch.Generator().manual_seed(0))


def first_that_runs(
    model: Callable[..., Any], candidates: Iterable[Batches]
) -> tuple[Batches, dict[str, Array]]:
    """Return the first inputs that the model accepts, and its outputs on them."""
    first_failure = None
    for batches in candidates:
        try:
            if outputs := outputs_of(model, batches):
                return batches, outputs
        except Exception as error:  # A model refuses an input with an error of any type.
            if is_out_of_memory(error):
                raise
            reason = str(error).strip().partition("\n")[0]
            first_failure = first_failure or f"; on {batches.description} it raised {reason!r}"
    raise aq.CheckpointError(
        f"no input could be made for {type(model).__name__}{first_failure or ''}"
    )


def outputs_of(model: Callable[..., Any], batches: Batches) -> dict[str, Array]:
    """Return each floating-point output of the calls, joined into rows if they have one width."""
    found: dict[str, list[Tensor]] = {}
    for call in batches.calls:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # Some models draw masks or noise even in evaluation mode.
            result = model(**{name: value.clone() for name, value in call.items()})
        for name, values in _float_tensors(result, ""):
            found.setdefault(name or "output", []).append(values.detach().float())
    return {name: _joined(parts).numpy() for name, parts in found.items()}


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
