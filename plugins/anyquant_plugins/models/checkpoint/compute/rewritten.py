"""A checkpoint whose tensors a rewrite changes as they are read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from anyquant.common.arrays import Array, namespace
from anyquant.dispatch.lookup import host, resolve_dtype
from anyquant.errors import CheckpointError, MissingDataError
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.calibration.rewrite import checked_rewriting
from anyquant_plugins.models.checkpoint.compute.result_store import ResultStore
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.sources.language_model import (
    LanguageModel,
    data_advice,
    load_model,
)
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, is_quantized, roles_of
from anyquant_plugins.models.checkpoint.sources.untying import tied_tensors, untied
from anyquant_plugins.models.data.corpus import samples_of

_PROBED_TOKENS = 58


def rewritten(checkpoint: Checkpoint, job: Job) -> Checkpoint:
    """Return the checkpoint after the job's rewrites, which a run of the model has checked."""
    if is_quantized(checkpoint):
        raise CheckpointError(f"{checkpoint.source.name} is quantized, so it cannot be rewritten")
    model, notices = load_model(checkpoint, job.device), list(checkpoint.notices)
    wiring = model.runner([_sample(model, job)]).wiring()
    rewriting = checked_rewriting(job.settings.chain, wiring, notices)
    tensors = dict(model.tensors)
    if rewriting.untied:
        embedding, head = (f"{name}.weight" for name in rewriting.untied)
        tied = tied_tensors(checkpoint, roles_of(checkpoint))
        if tied is None or tied[0] != tensors[embedding]:
            raise CheckpointError(f"cannot store {head} apart from {embedding}; use another method")
        checkpoint, tensors[head] = untied(checkpoint, *tied), tied[1]
    owners = {
        tensors[key]: (name, key)
        for name in rewriting.edits
        for key in (f"{name}.weight", f"{name}.bias")
        if key in tensors
    }

    def read(tensor: str) -> Array | QuantizedTensor:
        if tensor not in owners:
            return checkpoint.read(tensor)
        name, key = owners[tensor]
        values = host().adopt(wiring.parameters(name, wiring.edited(name, rewriting.edits))[key])
        dtype = resolve_dtype(checkpoint.tensors[tensor].dtype, values)
        return namespace(values).asarray(values, dtype=dtype, order="C")

    return replace(
        checkpoint,
        read=read,
        read_rows=None if owners else checkpoint.read_rows,
        notices=tuple(notices),
        rewritten=frozenset(owners),
        original=checkpoint,
    )


def _sample(model: LanguageModel, job: Job) -> Any:
    """Return the first calibration sample or, where there is no file of data, made-up tokens."""
    if job.request is not None and job.request.corpus is not None:
        return samples_of(job.request.corpus, model, 1, min(job.request.seq_len, _PROBED_TOKENS))[0]
    if "text" not in model.takes or model.takes_prompts:
        raise MissingDataError(
            f"a rewrite runs the model, so it needs --calibration; {data_advice(model.takes)}"
        )
    return [3 + at % 29 for at in range(min(_PROBED_TOKENS, model.context or _PROBED_TOKENS))]


def computed_once(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Keep the rewritten tensors in ``folder``, as calibration reads each of them many times."""
    store = ResultStore(folder, "rewritten")
    for name in sorted(checkpoint.rewritten):
        if not store.has(name):
            store.write(name, {name: checkpoint.read(name)})

    def read(name: str) -> Array | QuantizedTensor:
        return store.read(name)[name] if name in checkpoint.rewritten else checkpoint.read(name)

    return replace(checkpoint, read=read) if checkpoint.rewritten else checkpoint
