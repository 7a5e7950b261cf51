"""Quantizing a checkpoint's layers by running its model, with the results kept on disk."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from anyquant.common.arrays import Array, Shape, namespace
from anyquant.dispatch.lookup import host, resolve_dtype
from anyquant.errors import (
    CheckpointError,
    NonFiniteError,
    OptionError,
    PluginError,
    naming,
    some_of,
)
from anyquant.methods.lookup import method_name
from anyquant.ops.transposition import transpose, transposed
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.calibration.driver import Calibrated, Rescaled, Turn
from anyquant_plugins.models.calibration.memory import Memory
from anyquant_plugins.models.calibration.ranks import RANKS
from anyquant_plugins.models.calibration.runner import Group, Runner
from anyquant_plugins.models.calibration.sites import observe_sites
from anyquant_plugins.models.calibration.turns import calibrate_in_turns
from anyquant_plugins.models.checkpoint.compute.data_free import DataFree
from anyquant_plugins.models.checkpoint.compute.distances import distance_entry
from anyquant_plugins.models.checkpoint.compute.followers import Task
from anyquant_plugins.models.checkpoint.compute.kept_values import check_kept
from anyquant_plugins.models.checkpoint.compute.pipeline import (
    Outcome,
    PieceTask,
    Producer,
    Progress,
)
from anyquant_plugins.models.checkpoint.compute.result_store import ResultStore, Values
from anyquant_plugins.models.checkpoint.compute.rewritten import computed_once
from anyquant_plugins.models.checkpoint.compute.samples import Split, split_samples
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import reviewed
from anyquant_plugins.models.checkpoint.plan.runtime_choice import check_loads, runs_fast
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, load_model
from anyquant_plugins.models.checkpoint.sources.pieces import read_pieces
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.checkpoint.sources.static_scales import scale_infos, scale_tensors
from anyquant_plugins.models.checkpoint.sources.untying import tied_tensors
from anyquant_plugins.models.evaluation.loss import MeasuredLoss, measure_losses
from anyquant_plugins.models.policy.budget import within_bits
from anyquant_plugins.models.policy.layers import Role, module_name
from anyquant_plugins.models.policy.scale_rules import cache_sites, is_calibrated, site_scheme


class CalibratedRun(NamedTuple):
    """A job's final plan, the producer of its tensors, and its loss or else why it has none."""

    job: Job
    plan: Plan
    producer: Producer
    loss: MeasuredLoss | str


def calibrated(
    drafts: Sequence[tuple[Plan, Job, Path]],
    progress: Progress | None,
    samples: Split | None = None,
) -> list[CalibratedRun]:
    """Calibrate the model for each plan, and measure the losses on the samples kept aside.

    The jobs differ only in their schemes. Each one's results are stored in its folder, and those
    that an interrupted run left there are reused.
    """
    # The jobs share some files, which go in the last one's folder because it is emptied last.
    draft, job, shared = drafts[-1]
    assert job.request is not None
    if (ranks := RANKS.get()).count > 1 and (tuners := job.settings.chain.after):
        name = method_name(tuners[0].method)
        raise OptionError(f"{name} needs every sample in one process; run it without torchrun")
    checkpoint = computed_once(draft.checkpoint, shared)
    _check_source(replace(draft, checkpoint=checkpoint))
    model = load_model(checkpoint, job.device)
    for own, *_ in drafts:
        _check_layers(own, model)
    cache = job.settings.kv_cache
    sites = [] if cache is None else cache_sites(model.attention())
    scales = [info for site in sites for info in scale_infos(site, cache)] if cache else []
    samples = samples or split_samples(job.request, model, has_goal=False)
    windows = samples.fitted
    runner, runs = model.runner(windows), list[_StoredCalibration]()
    for own, own_job, folder in drafts:
        plan = replace(own, checkpoint=checkpoint, tensors=[*own.tensors, *scales], kv_cache=cache)
        runs.append(_StoredCalibration(plan, model, own_job, folder))
    turns = [run.start(runner) for run in runs]
    Task(checkpoint.source, job, shared, windows, turns).announce(ranks)
    for number, result in calibrate_in_turns(runner, turns, progress, ranks):
        runs[number].add(result)
    for run in runs:
        run.finish()
    if cache is not None:
        (run,) = runs  # The formats that take a list of schemes have no place for these scales.
        quantized = load_model(replace(checkpoint, read=run.read), job.device)
        scheme = site_scheme(cache, run.plan.quantized[0].dtype)
        schemes = dict.fromkeys(sites, scheme)
        params = observe_sites(
            schemes, job.settings.observer, lambda w: quantized.watch_cache(w, windows)
        )
        by_site = (scale_tensors(site, scheme, params[site]) for site in sites)
        run.keep("the KV cache", {name: own[name] for own in by_site for name in own})
    losses: Sequence[MeasuredLoss | str] = [samples.why_none] * len(runs)
    if samples.aside:
        try:
            every = checkpoint.original or checkpoint, *(run.result() for run in runs)
            source, *results = (load_model(own, job.device) for own in every)
            losses = measure_losses(source, results, samples.aside, progress)
        except (CheckpointError, NonFiniteError) as error:
            if job.settings.budget.max_loss is not None:
                raise
            losses = [str(error)] * len(runs)
    return [
        CalibratedRun(run.job, run.plan, run.pieces, loss)
        for run, loss in zip(runs, losses, strict=True)
    ]


def _stored_transposed(plan: Plan, model: LanguageModel) -> set[str]:
    """Return the layers that are planned as (in, out), whereas calibration uses (out, in)."""
    return {name for name, layer in model.layers.items() if layer.transposed} - plan.transposed


def _check_source(plan: Plan) -> None:
    """Raise for a broken tensor now, before its NaNs spread to the inputs of later layers."""
    for info in plan.tensors:
        if info.scheme is None and info.name in plan.checkpoint.tensors:
            for piece in read_pieces(plan.checkpoint, info.name):
                _check_floats(info.name, piece)


def _check_floats(name: str, value: Array | QuantizedTensor) -> None:
    if not isinstance(value, QuantizedTensor):
        with naming(name):
            check_kept(name, value)


def _check_layers(plan: Plan, model: LanguageModel) -> None:
    flipped = _stored_transposed(plan, model)
    for info in plan.quantized:
        assert info.scheme is not None
        if info.name not in model.layers:
            if plan.activations is not None and is_calibrated(plan.activations):
                raise CheckpointError(
                    f"{info.name} is not a layer of the loaded model, so its input cannot be "
                    "calibrated; pass it to --ignore"
                )
            continue
        nested = any(part and not part.per_tensor for part in info.scheme.parts.values())
        if nested and info.name in flipped:
            raise CheckpointError(
                f"{info.name} is stored transposed, which calibration cannot do with the nested "
                f"blocks of {info.scheme}; choose a scheme with plain scales"
            )


class _StoredCalibration(Memory):
    """Translates between checkpoint tensor names and module names, and stores the results."""

    def __init__(self, plan: Plan, model: LanguageModel, job: Job, folder: Path) -> None:
        has_goal = job.settings.budget.max_loss is not None
        self._store = ResultStore(folder, job.settings.recipe.to_toml() if has_goal else "")
        self._keys: dict[str, str] = {}  # This gives the store's key for each computed tensor.
        self.plan, self.job, self._model, self._notices = plan, job, model, list[str]()
        self._tensors = {
            model.layers[info.name].module: info.name
            for info in plan.quantized
            if info.name in model.layers
        }
        self._flipped = _stored_transposed(plan, model)
        self._infos = {info.name: info for info in plan.tensors}
        self._untouched = DataFree.of(plan, job)
        self._resumed = sum(map(self._store.has, self._tensors.values()))

    def _meet_budget(self, runner: Runner, bits: float, allows: Callable[[Scheme], bool]) -> None:
        chosen = within_bits(runner, self._schemes(), bits, allows)
        stored = {
            name: self._oriented(name, chosen[module]) for module, name in self._tensors.items()
        }
        tensors = [replace(i, scheme=stored.get(i.name, i.scheme)) for i in self.plan.tensors]
        self.plan = replace(self.plan, tensors=tensors)

    def start(self, runner: Runner) -> Turn:
        """Settle the plan, and return what the driver needs of it."""
        settings = self.job.settings
        if settings.budget.bits is not None:
            self._meet_budget(runner, settings.budget.bits, partial(runs_fast, settings))
        plan = self.plan = reviewed(self.plan, self.job.exporter)
        check_loads(plan, self.job)
        if unreached := [i.name for i in plan.quantized if i.name not in self._model.layers]:
            plan.notices.append(
                f"{some_of(unreached)}: calibration does not reach these, so "
                f"{settings.data_free_method} was used."
            )
        if not settings.uses_data:
            plan.notices.append(
                f"The method {settings.method} uses no data, so calibration had no effect."
            )
        return Turn(self._schemes(), settings, self._notices, self)

    def add(self, result: Calibrated | Rescaled) -> None:
        self._store.keep_notices(self._notices)
        if isinstance(result, Rescaled):
            name = self._model.tensors[result.name]
            self.keep(name, {name: result.values})
        elif self._store.has(name := self._tensors[result.name]):
            self._keys |= dict.fromkeys(self._store.read(name), name)
        else:
            self.keep(name, self._layer_values(result, self.job.settings.activations))

    def finish(self) -> None:
        self.plan.notices.extend(self._store.keep_notices(self._notices))
        if self._resumed:
            self.plan.notices.append(
                f"An interrupted run had calibrated {self._resumed} layers, which are kept."
            )

    def keep(self, key: str, values: Values) -> None:
        """Store tensors in their planned shapes and dtypes."""
        planned = {n: _as_planned(v, self._infos[n]) for n, v in values.items() if n in self._infos}
        for name, value in planned.items():
            _check_floats(name, value)
        self._store.write(key, planned)
        self._keys |= dict.fromkeys(planned, key)

    def read(self, name: str) -> Array | QuantizedTensor:
        """Return one of the source's tensors, with any change that calibration made to it."""
        if name not in self._keys:
            return self.plan.checkpoint.read(name)
        value = self._stored(name)
        return transpose(value) if name in self.plan.transposed else value

    def result(self) -> Checkpoint:
        """Return the source as the output will run: with its weights, scales and roundings."""
        plan, source, rounded = self.plan, self.plan.checkpoint, set[str]()
        for info in plan.quantized:
            if info.name not in self._keys and info.name not in self._model.layers:
                rounded.add(info.name)
                if not self._store.has(info.name):
                    (task,) = self._untouched(info, None)
                    with naming(task.label):
                        self._store.write(info.name, {info.name: task.compute(task.read())[0]})
        embedding, head = tied_tensors(source, plan.roles) or ("", "")

        def read(name: str) -> Array | QuantizedTensor:
            name = embedding if name == head and name not in self._infos else name
            if name not in rounded:
                return self.read(name)
            value = self._store.read(name)[name]
            return transpose(value) if name in plan.transposed else value

        fed = [info.name for info in plan.quantized if plan.roles[info.name] is not Role.EMBEDDING]
        return replace(
            source,
            tensors=self._infos | source.tensors,
            read=read,
            read_rows=None,
            activations={module_name(name): plan.activations for name in fed if plan.activations},
            kv_cache=dict.fromkeys(self._model.attention() if plan.kv_cache else (), plan.kv_cache),
        )

    def pieces(self, info: TensorInfo, multiple: int | None) -> Iterable[PieceTask]:
        if info.name in self._keys:
            read = partial(self._stored, info.name)
            return [PieceTask(info, info.size, info.name, read, partial(self._measured, info))]
        is_layer = info.scheme is not None and info.name in self._model.layers
        if is_layer or info.name not in self.plan.checkpoint.tensors:
            raise PluginError(f"calibration gave no result for {info.name}")
        return self._untouched(info, multiple)

    def _measured(self, info: TensorInfo, value: Any) -> tuple[Any, Outcome]:
        return value, Outcome(entry=distance_entry(self.plan, info, value))

    def _stored(self, name: str) -> Array | QuantizedTensor:
        return self._store.read(self._keys[name])[name]

    def factors(self, group: Group, choose: Callable[[], Array | None]) -> Array | None:
        key = f"factors of {group}"
        if not self._store.has(key):
            factors = choose()
            self._store.write(key, {} if factors is None else {"factors": factors})
            return factors
        return self._store.read(key).get("factors")

    def bias(self, name: str, tuned: Array | None) -> Array | None:
        key = f"bias of {name}"
        if tuned is not None:
            self._store.write(key, {"bias": tuned})
        return self._store.read(key)["bias"] if self._store.has(key) else None

    def weight(self, name: str) -> QuantizedTensor | None:
        tensor = self._tensors[name]
        if not self._store.has(tensor):
            return None
        q = self._store.read(tensor)[tensor]
        q = _in_shape(q, (q.shape[0], q.size // q.shape[0]))
        return transpose(q) if tensor in self._flipped else q

    def _schemes(self) -> dict[str, Scheme]:
        return {
            self._model.layers[info.name].module: self._oriented(info.name, info.scheme)
            for info in self.plan.tensors
            if info.scheme is not None and info.name in self._model.layers
        }

    def _oriented(self, tensor: str, scheme: Scheme) -> Scheme:
        return transposed(scheme) if tensor in self._flipped else scheme

    def _layer_values(self, result: Calibrated, inputs: Scheme | None) -> Values:
        name = self._tensors[result.name]
        weight = transpose(result.weight) if name in self._flipped else result.weight
        if inputs is None or result.inputs is None:
            return {name: weight}
        return {name: weight, **scale_tensors((module_name(name), "input"), inputs, result.inputs)}


def _in_shape(q: QuantizedTensor, shape: Shape) -> QuantizedTensor:
    """Convert between a convolution's weight, with at most a scale per filter, and its matrix."""
    if q.shape == shape:
        return q
    grid = q.scheme.scale_shape(shape)
    parts = {
        name: _in_shape(part, grid)
        if isinstance(part, QuantizedTensor)
        else namespace(part).reshape(part, grid)
        for name, part in q.parts.items()
    }
    return replace(q, shape=shape, parts=parts)


def _as_planned(values: Array | QuantizedTensor, info: TensorInfo) -> Array | QuantizedTensor:
    if isinstance(values, QuantizedTensor):
        return replace(_in_shape(values, info.shape), dtype=info.dtype)
    values = host().adopt(values)
    xp = namespace(values)
    return xp.reshape(xp.astype(values, resolve_dtype(info.dtype, values)), info.shape)
