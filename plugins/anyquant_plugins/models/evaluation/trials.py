"""Tries schemes on a checkpoint: quantizes as ``anyquant quantize`` does, but writes nothing."""

import math
from collections.abc import Sequence

from anyquant.errors import OptionError, ScaleError, naming, some_of
from anyquant.ops.metrics import ErrorTotals
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.checkpoint.compute.data_free import DataFree
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress, one_of, results
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import make_plan
from anyquant_plugins.models.checkpoint.plan.tensor_choice import weight_of
from anyquant_plugins.models.checkpoint.sources.decoding import decoded_checkpoint
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.evaluation.results import Comparison, Pairs, Result
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.scale_rules import group_size
from anyquant_plugins.models.policy.settings import Settings


def compare_schemes(
    source: str,
    names: Sequence[str],
    method: str | None,
    progress: Progress,
    revision: str | None = None,
    adapter: str | None = None,
) -> Comparison:
    """Quantize the source in each named scheme without data, and measure each layer's error."""
    schemes = list(dict.fromkeys(map(get_scheme, names)))
    if not schemes:
        raise OptionError("--schemes takes names between commas, such as int4-g64,nf4")
    every = Recipe(schemes[0], {str(number): scheme for number, scheme in enumerate(schemes)})
    settings = Settings.parse(every, method)
    if settings.fits_weights or settings.chain.steps:
        raise OptionError(
            f"{method} needs calibration or a run of the model; quantize with it, and then use "
            "`anyquant evaluate`"
        )
    method = settings.with_method(runs_model=False).data_free_method
    checkpoint = decoded_checkpoint(open_checkpoint(source, revision=revision, adapter=adapter))
    plans = [_plan(checkpoint, scheme, method) for scheme in schemes]
    tried, notices = [], []
    for number, plan in enumerate(plans):
        notices += _width_notices(plan)
        with naming(str(plan.scheme)):
            tried.append(_try_plan(plan, method, one_of(progress, number, len(plans)), notices))
    return Comparison(source, checkpoint.nbytes, False, tried, notices)


def _plan(checkpoint: Checkpoint, scheme: Scheme, method: str | None) -> Plan:
    """Plan for anyquant's own format, which can store every scheme."""
    job = Job("anyquant", as_file=False, settings=Settings(Recipe(scheme), method), requantize=True)
    return make_plan(checkpoint, job, Problems())


def _try_plan(plan: Plan, method: str | None, progress: Progress, notices: list[str]) -> Result:
    produce, tensors = DataFree(plan, method, {}, None), {i.name: i for i in plan.tensors}
    errors: dict[str, ErrorTotals] = {}
    refused: dict[str, ScaleError] = {}
    done, total = 0, sum(info.size for info in plan.quantized)
    for info in plan.quantized:
        progress(info.name, done, total)
        done += info.size
        try:
            totals = ErrorTotals()
            for *_, outcome in results(produce(info, 1), lambda *_: None):
                totals.merge(outcome.errors)
            errors[info.name] = totals
        except ScaleError as error:
            refused[info.name], tensors[info.name] = error, plan.checkpoint.tensors[info.name]
    if refused:
        first = next(iter(refused.values()))
        if not errors:
            raise first
        notices.append(
            f"{plan.scheme} cannot hold {some_of(list(refused))}, counted here as unquantized "
            f"({first})."
        )

    def pairs(name: str) -> Pairs:
        for piece in produce(tensors[name], 1):
            original = piece.read()
            yield original, piece.compute(original)[0]

    skipped = plan.kept | dict.fromkeys(refused, f"{plan.scheme} cannot hold its scales")
    nbytes = sum(info.nbytes for info in tensors.values())
    return Result.of(str(plan.scheme), nbytes, tensors.values(), errors, skipped, pairs)


def _width_notices(plan: Plan) -> list[str]:
    block_width = _block_width(plan.scheme)
    widths = {i.name: weight_of(i, plan.roles[i.name]).width for i in plan.quantized}
    misfits = [f"{name} ({width})" for name, width in widths.items() if width % block_width]
    if not misfits:
        return []
    return [
        f"{plan.scheme} does not fit every layer: {block_width} does not divide the width of "
        f"{some_of(misfits)}. The figures assume a short last block, as --format anyquant "
        "stores it; other formats may refuse those layers, or give them another scheme."
    ]


def _block_width(scheme: Scheme) -> int:
    """Return how many values of a row make a whole block, or a super-block in GGUF's K types."""
    nested = (_block_width(part) for part in scheme.parts.values() if part)
    return group_size(scheme) * math.lcm(*nested)
