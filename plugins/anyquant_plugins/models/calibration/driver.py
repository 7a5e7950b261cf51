"""Quantizes the layers of one stage, each on its inputs in the quantized model."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, starmap
from typing import NamedTuple

from anyquant.common.arrays import Array, clamp, namespace, size_of
from anyquant.dispatch.lookup import beside
from anyquant.errors import CalibrationError, naming, some_of
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.calibration.block_method import (
    Block,
    BlockLayer,
    BlockMethod,
    checked_tuning,
)
from anyquant_plugins.models.calibration.layer_method import (
    Inputs,
    LayerMethod,
    Problem,
    checked_factors,
    get_layer_method,
    solve_as_one,
    takes_importance,
)
from anyquant_plugins.models.calibration.memory import Memory, SharedMemory
from anyquant_plugins.models.calibration.methods.grid import slices
from anyquant_plugins.models.calibration.ranks import Ranks
from anyquant_plugins.models.calibration.runner import Capture, Group, Runner, Stage
from anyquant_plugins.models.calibration.sites import SiteObserver
from anyquant_plugins.models.calibration.statistics import Mean, Regression, summarize
from anyquant_plugins.models.policy.scale_rules import is_calibrated, site_scheme
from anyquant_plugins.models.policy.settings import Settings
from anyquant_plugins.models.policy.shared_scales import DataFreeLayers

_EQUALIZING_ROWS = 4096
Problems = dict[str, Callable[[], Problem]]


@dataclass(frozen=True)
class Calibrated:
    """A layer's quantized weight, and the params that calibration fixes for its input, if any."""

    name: str
    weight: QuantizedTensor
    inputs: Params | None


@dataclass(frozen=True)
class Rescaled:
    """The new values of a float parameter: a norm that absorbed channel scales, or a bias."""

    name: str
    values: Array


class Turn(NamedTuple):
    """One of the quantized models that are made from the same float model and batches."""

    schemes: Mapping[str, Scheme]
    settings: Settings
    notices: list[str]
    memory: Memory


class Driver:
    def __init__(self, runner: Runner, turn: Turn, previous: "Driver | None", ranks: Ranks) -> None:
        schemes, settings, notices, memory = turn
        self._following: Driver | None = None
        self._recorded: dict[Group, list[Capture]] = {}
        self.memory, self.ranks = SharedMemory(memory, ranks), ranks
        self.runner, self.schemes, self.notices = runner, schemes, notices
        self.method = get_layer_method(settings.method, settings.options)
        self.tuners: list[BlockMethod] = [step.made() for step in settings.chain.tuners]
        self.unfolded: list[str] = []
        self._means: dict[str, Array] = {}
        self.settings, self.data_free = settings, DataFreeLayers(runner.weight, schemes, settings)
        inputs = settings.activations
        self.inputs = inputs if inputs is not None and is_calibrated(inputs) else None
        for scheme in dict.fromkeys(schemes.values()) if self.method else ():
            if scheme.scaled and not takes_importance(scheme):
                notices.append(
                    f"The mse of {scheme} takes no importance, so its scales ignore the data."
                )
        self.importances: Mapping[str, list[Array]] = {}
        self.output_hessians: dict[str, list[Array]] = {}
        if previous is not None:  # These are the float model's.
            previous._following, self.importances = self, previous.importances
            self.output_hessians |= previous.output_hessians
        elif self.method is not None:
            if self.method.weighs_tokens:
                self.importances = runner.token_importances(schemes)
            if self.method.weighs_outputs:
                self.output_hessians |= runner.output_hessians(schemes)

    def _record(self, stage: Stage) -> dict[Group, list[Capture]]:
        """Return what the float block's layers receive, which each turn hands to the next."""
        recorded, self._recorded = self._recorded, {}
        if recorded.keys() != set(stage.groups):  # Tokens may reach other experts in this turn.
            recorded = stage.record()
        if self._following is not None:
            self._following._recorded = {group: list(own) for group, own in recorded.items()}
        return recorded

    def through(self, stage: Stage) -> Iterator[Calibrated | Rescaled]:
        method = self.method or LayerMethod()
        compensates = method.compensates and stage.chained
        equalizes = method.equalizes and stage.foldable
        originals = self._record(stage) if equalizes or compensates else {}
        examples = stage.examples() if self.tuners else ([], [])
        if equalizes:
            yield from self._equalize(stage, method, originals)
        names, tunes = list(chain(*stage.groups)), bool(self.tuners) and stage.has_inputs
        # Tuning changes all of a block's layers, so a block that is partly stored starts again.
        resumes = not tunes or all(self.memory.weight(name) is not None for name in names)
        results = chain.from_iterable(
            self._quantize(stage, group, originals.pop(group) if compensates else None, resumes)
            for group in stage.groups
        )
        if not tunes:
            yield from results
            return
        floats = {name: self.runner.weight(name) for name in names}
        layers, biases = {result.name: result for result in results}, dict[str, Array]()
        if layers and not resumes:
            tune = partial(self._tune, stage, floats, layers, biases, examples)
            for name, q in self.ranks.first(tune).items():
                if self.ranks.rank:
                    self._install(name, q._map(partial(beside, like=floats[name])), None)
        for name in names:
            if (bias := self.memory.bias(name, biases.get(name))) is not None:
                yield from starmap(
                    Rescaled, stage.set_bias(name, beside(bias, floats[name])).items()
                )
        stage.forget()
        yield from layers.values()

    def _tune(
        self,
        stage: Stage,
        floats: Mapping[str, Array],
        results: dict[str, Calibrated],
        biases: dict[str, Array],
        examples: tuple[list[Array], list[Array]],
    ) -> dict[str, QuantizedTensor]:
        """Run the block methods, which update ``results`` and ``biases``. Return the weights."""
        layers = {
            name: BlockLayer(
                floats[name], own.weight, stage.bias(name), self._means.pop(name, None)
            )
            for name, own in results.items()
        }
        for tuner in self.tuners:
            block = Block(dict(layers), *examples, self.notices, stage.differentiate)
            for name, new in checked_tuning(tuner, block).items():
                if new.q is not layers[name].q:
                    results[name] = self._install(name, new.q, results[name].inputs)
                if new.bias is not layers[name].bias:
                    biases[name] = new.bias
                    stage.set_bias(name, new.bias)
                layers[name] = replace(new, q=results[name].weight, bias=stage.bias(name))
        return {name: own.weight for name, own in results.items()}

    def _equalize(
        self, stage: Stage, method: LayerMethod, originals: dict[Group, list[Capture]]
    ) -> Iterator[Rescaled]:
        changed: dict[str, Array] = {}
        # Folding rescales the rows of the layer that produces the input. Going backwards lets
        # that layer's own factors take the change into account.
        for group in reversed(stage.groups):
            inputs = cache(partial(self._inputs, group, originals[group]))
            if self.ranks.count > 1:  # All must take part, though only the first chooses.
                inputs()
            factors = self.memory.factors(group, partial(self._factors, method, group, inputs))
            del inputs
            if factors is not None:
                factors = beside(factors, self.runner.weight(group[0]))
            if factors is not None and (folded := self._fold(stage, group, factors)):
                for number, seen in enumerate(originals[group]):
                    if seen.rows is not None:
                        rows = stage.shelved(seen.rows / folded[0])
                        originals[group][number] = seen._replace(values=rows, rows=rows)
                changed.update(folded[1])
            elif factors is not None:
                self.unfolded.append(group[0] or "the model")
        return starmap(Rescaled, changed.items())

    def _fold(
        self, stage: Stage, group: Group, factors: Array
    ) -> tuple[Array, dict[str, Array]] | None:
        """Fold the factors. If that scales a layer's rows, its gradients are scaled inversely."""
        others = [
            name
            for name in chain(*stage.groups)
            if name not in group and name in self.output_hessians
        ]
        before = [_row_norms(self.runner.weight(name)) for name in others]
        folded = stage.fold(group, factors)
        for name, norms in zip(others, before, strict=True) if folded else ():
            ratios, start, scaled = norms / _row_norms(self.runner.weight(name)), 0, []
            for block in self.output_hessians[name]:
                own, start = ratios[start : start + block.shape[0]], start + block.shape[0]
                scaled.append(block * own * own[:, None])
            self.output_hessians[name] = scaled
        return folded

    def _inputs(self, group: Group, seen: list[Capture]) -> Inputs | None:
        weight = self.runner.weight(group[0])
        return summarize(seen[self.ranks.skipped :], weight, _EQUALIZING_ROWS, self.ranks)

    def _factors(
        self, method: LayerMethod, group: Group, measure: Callable[[], Inputs | None]
    ) -> Array | None:
        if (inputs := measure()) is None or not _finite(inputs.hessian):
            return None
        weights = [self.runner.weight(name) for name in group]
        with naming(group[0]):
            return checked_factors(method, weights, [self.schemes[name] for name in group], inputs)

    def _quantize(
        self, stage: Stage, group: Group, originals: list[Capture] | None, resumes: bool
    ) -> Iterator[Calibrated]:
        weights = [self.runner.weight(name) for name in group]
        for name in group:
            # A scale that is shared with another group is found while the weights are floats.
            if not set(self.data_free.fused(name)) <= set(group):
                with naming(name):
                    self.data_free.tensor_scale(name)
        finished = {name: q for name in group if (q := self.memory.weight(name)) is not None}
        if resumes and len(finished) == len(group):
            # A stage may capture its later groups' inputs now, before any of them is quantized.
            if self.memory.weight(stage.groups[-1][-1]) is None:
                deque(stage.capture(group), maxlen=0)
            for name, q in finished.items():
                yield self._install(name, q._map(partial(beside, like=weights[0])), None)
            return
        sums, mean, observer = Regression(weights), Mean(), None
        if self.inputs is not None and stage.has_inputs:
            scheme = site_scheme(self.inputs, self.runner.dtype(group[0]))
            observer = SiteObserver(self.settings.observer, scheme)
        captures = stage.capture(group) if self.method or self.tuners or observer else ()
        for number, capture in enumerate(captures):
            original = originals.pop(0) if originals else None  # This frees it once it is used.
            if number < self.ranks.skipped:
                continue
            if size := size_of(capture.values):
                mean.add(stage.input_mean(group, capture), size)
            if observer is not None:
                with naming(f"the input of {group[0] or 'the model'}"):
                    observer.update(capture.values)
            if self.method is not None and capture.rows is not None:
                if original is not None and not original.aligned:
                    capture = capture._replace(aligned=False)
                original = original if capture.aligned else None
                sums.add(capture, original, self._importance(group, number, capture))
        for own in (sums, mean, observer):
            if own is not None and self.ranks.count > 1:
                own.join(self.ranks)
        if observer is not None and not observer.has_data:
            yield from self.without_data(list(group))
            return
        inputs = None if observer is None else observer.params()
        usable = sums.count > 0 and _finite(sums.hessian)
        if self.method is not None and not usable:
            cause = "are not finite" if sums.count else "give no Hessian"
            subject = group[0] or "The model"
            data = "inputs" if stage.has_inputs else "gradients"
            self.notices.append(f"{subject}: its {data} {cause}, so it is rounded without them.")
        if self.tuners and mean.value is not None:
            self._means |= dict.fromkeys(group, mean.value)
        problems: Problems = {
            name: partial(self._problem, stage, name, weight, sums, drift, mean.value)
            for name, weight, drift in zip(group, weights, sums.drifts(), strict=True)
            if usable and self.schemes[name].scaled
        }
        units = list(dict.fromkeys(self._unit(name, problems) for name in group))
        for turn in slices(len(units), self.ranks.count):  # Each rank solves one unit of a turn.
            mine, notices = units[turn][self.ranks.rank :], list[str]()
            solved = self._solve(mine[0], problems, notices) if mine else {}
            for results, remarks in self.ranks.gather((solved, notices)):
                self.notices += remarks
                for name, q in results.items():
                    yield self._install(name, q._map(partial(beside, like=weights[0])), inputs)

    def _problem(
        self,
        stage: Stage,
        name: str,
        weight: Array,
        sums: Regression,
        drift: Array | None,
        mean: Array | None,
    ) -> Problem:
        scheme = self.schemes[name]
        options = self.settings.quantize_arguments(scheme)
        del options["method"]
        if scheme.tensor_scale is not None:
            options["scale_params"] = self.data_free.tensor_scale(name)
        outputs, bias = self.output_hessians.pop(name, ()), stage.bias(name)
        # A head's rows for rare tokens get almost no gradient, and would be given huge errors.
        outputs = outputs if stage.chained or stage.foldable else ()
        return Problem(weight, scheme, sums.hessian, drift, options, [], outputs, name, bias, mean)

    def _unit(self, name: str, problems: Problems) -> tuple[str, ...]:
        """Return the layers that are solved with this one, because they share their only scale."""
        names = (name,) if self.schemes[name].tensor_scale else tuple(self.data_free.fused(name))
        if name in problems and not problems.keys() >= set(names):
            del problems[name]
            self.notices.append(
                f"{name}: it shares its scale with a layer that has another input, "
                "so it is rounded without the data."
            )
        return names if name in problems else (name,)

    def _solve(
        self, names: tuple[str, ...], problems: Problems, notices: list[str]
    ) -> dict[str, QuantizedTensor]:
        if self.method is None or (name := names[0]) not in problems:
            return {names[0]: self.data_free.quantize(names[0])}
        with naming(name):
            parts = [problems[part]() for part in names]
            solved = solve_as_one(self.method, parts)
        notices += [f"{name or 'The model'}: {notice}" for notice in parts[0].notices]
        return dict(zip(names, solved, strict=True))

    def without_data(self, names: list[str]) -> Iterator[Calibrated]:
        if names and self.inputs is not None:
            raise CalibrationError(
                f"{names[0]} saw none of the calibration data, so its input has no range; give "
                "more varied data, leave the layer out, or use dynamic activations"
            )
        if names and self.method is not None:
            self.notices.append(f"{some_of(names)}: no calibration data arrived, so mse was used.")
        for name in names:
            yield self._install(name, self.data_free.quantize(name), None)

    def _install(self, name: str, q: QuantizedTensor, inputs: Params | None) -> Calibrated:
        self.runner.set_weight(name, q.dequantize("float32"))
        return Calibrated(name, replace(q, dtype=self.runner.dtype(name)), inputs)

    def _importance(self, group: Group, number: int, capture: Capture) -> Array | None:
        by_layer = [self.importances[name][number] for name in group if name in self.importances]
        return sum(by_layer[1:], by_layer[0]) if by_layer and capture.aligned else None


def _row_norms(weight: Array) -> Array:
    return clamp(namespace(weight).linalg.vector_norm(weight, axis=1), low=2.0**-60)


def _finite(hessian: Array) -> bool:
    """Look at the diagonal, since no other entry is larger than the largest there."""
    xp = namespace(hessian)
    return bool(xp.all(xp.isfinite(xp.linalg.diagonal(hessian))))
