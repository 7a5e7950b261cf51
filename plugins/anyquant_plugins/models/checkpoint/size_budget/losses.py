"""Estimates what each candidate scheme of a tensor adds to the model's loss, from a few rows."""

import statistics
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from anyquant.common.arrays import Array, last, namespace, widen
from anyquant.dispatch.lookup import host, use_backend
from anyquant.errors import naming
from anyquant.scheme import Scheme
from anyquant_plugins.models.calibration.runner import Sensitivity
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.size_budget.candidates import Candidates
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, load_model
from anyquant_plugins.models.checkpoint.sources.pieces import read_pieces
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.data.corpus import samples_of
from anyquant_plugins.models.policy.budget import (
    Cost,
    Costs,
    cost_of,
    importances_by_role,
    of_sampled_rows,
    row_step,
)
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, Role
from anyquant_plugins.models.policy.scale_rules import with_scale_dtype

GRADIENT_SAMPLES = 8
# No norm follows a head, so its loss grows with the variance of its logits. The weight of its role
# suits this variance, as in SmolLM2 and GPT-2. Pythia's logits have over ten times as much.
_USUAL_LOGIT_VARIANCE = 70


def measure_sensitivities(
    checkpoint: Checkpoint, names: list[str], job: Job
) -> dict[str, Sensitivity]:
    """Return the sensitivity of each of these tensors that gets a gradient, as host arrays."""
    if (request := job.request) is None:
        return {}
    model = load_model(checkpoint, job.device)
    count = min(request.samples, GRADIENT_SAMPLES)
    return sensitivities_on(model, names, samples_of(request.corpus, model, count, request.seq_len))


def sensitivities_on(
    model: LanguageModel, names: list[str], samples: list[Any]
) -> dict[str, Sensitivity]:
    tensors = {model.layers[name].module: name for name in names if name in model.layers}
    measured = model.runner(samples).sensitivities(tensors)
    return {
        tensors[module]: Sensitivity(*map(host().adopt, own)) for module, own in measured.items()
    }


def costs_of(
    checkpoint: Checkpoint,
    candidates: Mapping[str, Candidates],
    sensitivities: Mapping[str, Sensitivity],
    progress: Progress | None,
    estimated: Mapping[str, Array] = MappingProxyType({}),
) -> Costs:
    """Return each tensor's size and estimated loss under each of its schemes.

    A tensor without a sensitivity is judged by its role, on the scale of those that have one. Its
    columns count as ``estimated`` says, if the format has an estimate.
    """
    importances = importances_by_role({name: own.role for name, own in candidates.items()})
    losses, units = {}, []
    for done, (name, own) in enumerate(candidates.items()):
        if progress:
            progress(f"Trying schemes on {name}", done, len(candidates))
        with naming(name), use_backend("numpy"):
            sample, step = _sampled_rows(checkpoint, own)
            xp = namespace(sample)
            energy = max(float(xp.mean(xp.astype(sample, xp.float64) ** 2)), 2.0**-100)
            if name in sensitivities:
                rows, columns = sensitivities[name]
                total = float(xp.sum(rows))
                units.append(total * float(xp.sum(columns)) * energy / importances[name])
                sensitivity = of_sampled_rows(sensitivities[name], step)
            else:
                share = importances[name] / (energy * sample.size)
                if own.role is Role.HEAD:
                    variance = energy * _input_energy(checkpoint, sample.shape[1])
                    share *= max(variance / _USUAL_LOGIT_VARIANCE, 1)
                columns = estimated[name] if name in estimated else xp.ones_like(sample[0])
                sensitivity = Sensitivity(xp.full(len(sample), share), columns / xp.median(columns))
            losses[name] = {scheme: _loss(sample, scheme, own, sensitivity) for scheme in own.sizes}
    unit = statistics.median(units or [1])
    return {
        name: {
            scheme: Cost(size, losses[name][scheme] * (1 if name in sensitivities else unit))
            for scheme, size in own.sizes.items()
        }
        for name, own in candidates.items()
    }


def _input_energy(checkpoint: Checkpoint, width: int) -> float:
    """Estimate the squared length of the head's input from the norms outside the blocks."""
    gains = (
        floats_of(checkpoint.read(name))
        for name, role in roles_of(checkpoint).items()
        if role is Role.NORM and checkpoint.tensors[name].shape == (width,)
        if not any(part.isdigit() for part in name.split("."))
    )
    return width * max((float(namespace(x).median(x * x)) for x in gains), default=1)


def _loss(sample: Array, scheme: Scheme | None, own: Candidates, sensitivity: Sensitivity) -> float:
    if scheme is None:
        return 0
    stored = own.stored_scheme(with_scale_dtype(scheme, own.info.dtype))
    return cost_of(sample, stored, sensitivity).loss


def _sampled_rows(checkpoint: Checkpoint, own: Candidates) -> tuple[Array, int]:
    """Return evenly spaced rows of the tensor as an (outputs, inputs) matrix, and their spacing."""
    info, samples, first, step = own.info, [], 0, 1
    is_plain = own.role not in (*INPUTS_FIRST, Role.CONVOLUTION) and len(info.shape) > 1
    for piece in read_pieces(checkpoint, info.name, 1 if is_plain else None):
        values = host().adopt(piece)
        values = last(values, -2) if own.role in INPUTS_FIRST else values
        is_filter = own.role is Role.CONVOLUTION
        matrix = (
            values.reshape(len(values), -1) if is_filter else values.reshape(-1, values.shape[-1])
        )
        width = matrix.shape[1]
        step = row_step(info.size // width, width)
        samples.append(widen(matrix[-first % step :: step]) * 1)
        first += len(matrix)
    return namespace(samples[0]).concat(samples), step
