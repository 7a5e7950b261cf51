"""Meeting a loss goal with a model in memory. Every attempt is made on a copy of the model."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

from anyquant.common.arrays import Array
from anyquant.errors import CalibrationError, SelectionError, ShapeError, naming
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.trees.recipe import DottedNames
from anyquant_plugins.models.calibration.layer_method import get_layer_method
from anyquant_plugins.models.calibration.runner import Group, Runner
from anyquant_plugins.models.evaluation.loss import Outputs, loss_of, losses_of
from anyquant_plugins.models.frameworks.adapter import ModelAdapter, Phase, adapter_for
from anyquant_plugins.models.frameworks.layer_choice import ModelSelection, fitted_layer
from anyquant_plugins.models.policy import budget
from anyquant_plugins.models.policy.budget import Cost, Schemes
from anyquant_plugins.models.policy.loss_goal import FITTED_SHARE, LossGoal
from anyquant_plugins.models.policy.scale_rules import group_size, with_scale_dtype
from anyquant_plugins.models.policy.settings import Settings

# Packed layers run these on fast kernels, and exporters can store them.
_FAMILIES = ("int4-row", "int4-g128", "int4-g32")

Quantize = Callable[[ModelAdapter, ModelSelection, list[Any]], list[str]]
"""Quantizes the selected layers of a model on some batches, and returns notices."""


def meet_loss(
    model: Any,
    selection: ModelSelection,
    settings: Settings,
    batches: list[Any],
    quantize: Quantize,
) -> list[str]:
    """Quantize the model as far as its loss on the last batches allows, and return notices."""
    if len(batches) < 2:
        raise CalibrationError(
            "max_loss needs at least two batches: one is kept to measure the loss"
        )
    count = len(batches) - max(len(batches) // 5, 1)
    fitted, aside = batches[:count], batches[count:]
    adapter = adapter_for(model, "quantize", Phase.FLOAT)
    index, rules = DottedNames(selection.layers), settings.recipe.rules
    ruled = {name for pattern in rules for name in index.matching(pattern)}
    free = {
        fitted_layer(tied, selection.layers) or tied[0]: tied
        for tied in selection.weights
        if ruled.isdisjoint(tied)
    }
    runner = adapter.runner(fitted)
    dtypes = {name: selection.layers[name].dtype for name in free}
    if not (costs := _costs(runner, dtypes, settings)):
        raise SelectionError("the model has no layer whose scheme can be chosen")
    groups = {group: _shared(group, costs) for group in budget.groups_of(runner, costs)}

    def attempt(schemes: Schemes) -> tuple[float, tuple[dict[str, Array], list[str]]]:
        weights = {tied: own for tied, own in selection.weights.items() if ruled & set(tied)}
        weights |= {free[name]: own for name, own in schemes.items() if own is not None}
        layers = {name for tied in weights for name in tied}
        inputs = {site: own for site, own in selection.inputs.items() if site[0] in layers}
        trial = adapter_for(_copy_of(model), "quantize", Phase.FLOAT)
        notices = quantize(trial, replace(selection, weights=weights, inputs=inputs), fitted)
        pairs = zip(adapter.runner(aside).outputs(), trial.runner(aside).outputs(), strict=True)
        return loss_of(starmap(Outputs, pairs)).mean, (trial.state(), notices)

    factor = 1 if get_layer_method(settings.method, settings.options) is None else FITTED_SHARE
    outputs = next(adapter.runner(aside).outputs())
    good = min(loss.measure.good for loss in losses_of([Outputs(outputs, outputs)]))
    max_loss = settings.budget.loss_goal(good)
    state, notices = LossGoal(groups, costs, max_loss, factor).meet(attempt)
    adapter.load_state(state)
    return notices


def _costs(runner: Runner, dtypes: Mapping[str, str], settings: Settings) -> budget.Costs:
    """Return the costs of each layer that some scheme makes smaller, from a few of its rows."""
    families = map(get_scheme, _FAMILIES) if settings.scheme is None else [settings.scheme.scheme]
    schemes = [own for family in families for own in budget.in_each_width(family, "the scheme")]
    costs = {}
    for name, weight, sensitivity in budget.with_sensitivities(runner, dtypes):
        (rows, width), own = weight.shape, dict[Scheme | None, Cost]()
        floats = rows * width * (2 if dtypes[name].endswith("16") else 4)
        step = budget.row_step(rows, width)
        sample, sensitivity = weight[::step, :], budget.of_sampled_rows(sensitivity, step)
        for scheme in (with_scale_dtype(scheme, dtypes[name]) for scheme in schemes):
            if settings.scheme is None and width % group_size(scheme):
                continue
            with suppress(ShapeError), naming(name):
                size, loss = budget.cost_of(sample, scheme, sensitivity)
                if (size := size * rows // sample.shape[0]) < floats:
                    own[scheme] = Cost(size, loss)
        if own:
            costs[name] = {**own, None: Cost(floats, 0)}
    return costs


def _shared(group: Group, costs: budget.Costs) -> list[Scheme | None]:
    shared = [scheme for scheme in costs[group[0]] if all(scheme in costs[n] for n in group)]
    return sorted(shared, key=lambda scheme: sum(costs[name][scheme].size for name in group))


def _copy_of(model: Any) -> Any:
    try:
        return copy.deepcopy(model)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise CalibrationError(
            f"a loss goal tries schemes on a copy of the model, and copy.deepcopy fails: {error}; "
            "name a scheme instead"
        ) from error
