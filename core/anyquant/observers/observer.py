"""``Observer``, which holds a calibrator's statistics, checks its input and saves its state."""

import itertools
import math
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

from anyquant.common.arrays import (
    Array,
    Shape,
    count_dtype,
    flatten,
    float_dtype_name,
    namespace,
    size_of,
)
from anyquant.common.options import check_choice, check_flag, check_keywords, keywords
from anyquant.dispatch.lookup import host, place, run_on_host, working_on
from anyquant.errors import CalibrationError, FileFormatError, SchemeError, naming
from anyquant.methods.blocks import Blocks
from anyquant.methods.lookup import are_bundled
from anyquant.observers import block_batches
from anyquant.observers.calibrator import Calibrator, Statistics
from anyquant.observers.histogram import HistogramCalibrator
from anyquant.observers.observing import SEEN, Observing, beside_each, check_countable
from anyquant.observers.state_checks import check_statistics
from anyquant.observers.traced_state import check_state, refuse_tracing
from anyquant.registry.entries import registry
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage import state as stored
from anyquant.storage.descriptions import describe, scheme_from
from anyquant.storage.safetensors import ArraySpec, is_shape
from anyquant.storage.saving import save


class Observer:
    """Gathers statistics over batches in fixed memory, and chooses params from them.

    Create one with ``aq.observer``. A call that raises leaves the statistics unchanged. To hold
    the statistics yourself, as ``jax.jit`` requires, use ``init`` and ``step``.

    Attributes:
        name: the name that its calibrator is registered under.
        scheme: the scheme whose blocks it keeps statistics for.
        options: the calibrator's options.
        samples: how many values it has seen.
    """

    def __init__(
        self, name: str, scheme: str | Scheme, *, nonfinite: str = "raise", **options: Any
    ) -> None:
        kind = registry().get("observers", name)
        check_keywords(f"observer {name!r}", kind, options)
        check_choice("nonfinite", nonfinite, ("raise", "saturate"))
        self._calibrator: Calibrator = kind(**options)
        self._nonfinite = nonfinite
        self.name = registry().canonical("observers", name)
        self._plugin = registry().plugin_of("observers", name)
        self.scheme = _scaled(scheme)
        known = [key for key in sorted(keywords(kind) or ()) if hasattr(self._calibrator, key)]
        self.options = {**options, **{key: getattr(self._calibrator, key) for key in known}}
        self.reset()

    def reset(self) -> None:
        """Forget all data."""
        self.samples = 0
        self._shape: Shape = ()
        self._statistics: Statistics = {}

    def update(self, batch: Array) -> Self:
        """Add a batch to the statistics, which move to its device. Return this observer.

        Batches may differ in shape, as long as the scheme gives them the same grid of blocks.
        """
        batch = place(batch)
        float_dtype_name(batch.dtype)
        refuse_tracing(batch, "Observer.update", "params, state = observer.step(x, state)")
        if size_of(batch) == 0:
            return self
        shape = self.scheme.scale_shape(tuple(batch.shape))
        self._check_room(shape, size_of(batch), batch)
        with working_on(batch):
            if self.samples and self._is_large_histogram(batch):
                self._update_by_runs(Blocks(batch, self.scheme, self._nonfinite), shape)
                return self
            statistics = self._run(self._rule.added, batch, self._statistics, self.samples == 0)
        self._commit(statistics, shape, size_of(batch))
        return self

    def init(self, like: Array) -> dict[str, Array]:
        """Return the first state for ``step``: a dict of arrays whose shapes never change.

        Only the shape, library and device of ``like`` are used.
        """
        return self._rule.init(like)

    def step(
        self, batch: Array, state: Mapping[str, Array], *, choose: bool = True
    ) -> tuple[Any, dict[str, Array]]:
        """Return the ``Params`` for the data so far, ``batch`` included, and the next state.

        Neither the observer nor ``state`` changes, so this works under ``jax.jit``. With
        ``choose=False`` the params are None; call ``params(state=state)`` after the last batch.

        Examples:
            >>> import numpy as np
            >>> import anyquant as aq
            >>> observer, x = aq.observer("minmax", "int8"), np.float32([1, -254])
            >>> params, state = observer.step(x, observer.init(x))
            >>> params.scale.item()
            2.0
        """
        check_flag("choose", choose)
        after = self._rule.step(place(batch), state)
        return self.params(state=after) if choose else None, after

    def merge(self, other: "Observer") -> Self:
        """Add the statistics of ``other``, which is not modified. Return this observer.

        Both observers must have the same name, scheme and options.
        """
        if not isinstance(other, Observer) or self._kind != other._kind:
            raise CalibrationError(
                f"cannot merge {other!r} into {self!r}; both must be observers with the same "
                "name, scheme and options"
            )
        statistics = other._statistics
        if self.samples and other.samples:
            with working_on(next(iter(self._statistics.values()))) as like:
                self._check_room(other._shape, other.samples, like)
                statistics = self._calibrator.merge(
                    self._statistics, beside_each(statistics, self._statistics)
                )
        if other.samples:
            self._commit(statistics, other._shape, other.samples)
        return self

    def params(
        self, scheme: str | Scheme | None = None, *, state: Mapping[str, Array] | None = None
    ) -> Params:
        """Return params for the data so far, optionally for another scheme with the same blocks.

        Given a ``state`` from ``step``, use its statistics instead of the observer's own.
        """
        scheme = self.scheme if scheme is None else _scaled(scheme)
        if _blocks_of(scheme) != _blocks_of(self.scheme):
            raise CalibrationError(f"statistics for {self.scheme} do not fit {scheme}")
        if state is not None:
            return self._rule.params_of(state, scheme)
        if not self.samples:
            raise CalibrationError(
                f"the {self.name} observer has seen no data; call update() with a batch first"
            )
        like, choose = next(iter(self._statistics.values())), self._rule.choose
        params: Params = self._run(
            lambda _, own: choose(own, scheme, self._shape), like, self._statistics
        )
        return params

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return run_on_host(function, *arguments) if self._is_bundled else function(*arguments)

    def __call__(self, blocks: Blocks) -> Params:
        """Act as a ``method=``: use the statistics or, if there are none, the tensor itself."""
        if not self.samples:
            return self._calibrator.choose_once(blocks)
        scheme, transform = blocks.scheme, blocks.transform
        return self.params(scheme if transform is None else scheme.with_transform(transform))

    @property
    def nbytes(self) -> int:
        """The size of the statistics in bytes."""
        return sum(ArraySpec.of(array).nbytes for array in self._statistics.values())

    def state_dict(self) -> dict[str, Array]:
        """Return a header and copies of the statistics, as arrays that ``aq.save`` can write."""
        return self._packed(self._statistics, self.samples, self._shape)

    def _packed(self, statistics: Statistics, samples: int, shape: Shape) -> dict[str, Array]:
        fields = {
            "name": self.name,
            "plugin": self._plugin,
            "scheme": describe(self.scheme),
            "options": self.options,
            "nonfinite": self._nonfinite,
            "samples": samples,
            "shape": shape,
        }
        return stored.pack_state("observer", fields, statistics)

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Load the ``state_dict`` of an observer with the same name, scheme and options.

        A state from ``step`` is accepted too.
        """
        if isinstance(state, Mapping) and SEEN in state:
            seen = state[SEEN]
            samples = sum(map(int, flatten(host().adopt(seen)).tolist()))
            statistics = {name: state[name] for name in state if name != SEEN and samples}
            if samples:
                blank = self.init(next(iter(statistics.values()), seen))
                check_state(state, blank)
                statistics = beside_each(statistics, {name: blank[name] for name in statistics})
            state = self._packed(statistics, samples, tuple(seen.shape))
        other = restore_observer(state)
        if self._kind != other._kind:
            raise CalibrationError(f"cannot load the state of {other!r} into {self!r}")
        self.reset()
        self.merge(other)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that ``aq.load_observer`` reads."""
        save(path, self.state_dict())

    @property
    def _kind(self) -> tuple[Any, ...]:
        return self.name, self.scheme, self.options

    @cached_property
    def _rule(self) -> Observing:
        return Observing(self._calibrator, self.scheme, self._nonfinite)

    @cached_property
    def _is_bundled(self) -> bool:
        return are_bundled(self._calibrator, self.scheme)

    def _check_room(self, shape: Shape, samples: int, like: Array) -> None:
        if self.samples:
            self._rule.check_blocks(shape, self._shape)
        check_countable((self.samples + samples) // math.prod(shape), like)

    def _is_large_histogram(self, batch: Array) -> bool:
        is_histogram = isinstance(self._calibrator, HistogramCalibrator)
        return is_histogram and len(block_batches.runs_of(math.prod(self._shape), batch)) > 1

    def _update_by_runs(self, blocks: Blocks, shape: Shape) -> None:
        """Update a large histogram one run of blocks at a time, to limit peak memory.

        The old counts are kept until the new ones are complete. The new ones therefore start as
        int32 where they fit, and are widened once the old ones are freed.
        """
        xp, samples = namespace(blocks.values), size_of(blocks.values)
        wide = count_dtype(blocks.values)
        narrow = xp.int32 if self.samples + samples < blocks.count * 2**30 else wide

        def updated(run: slice, part: Blocks) -> tuple[slice, Statistics]:
            added = self._calibrator.measure(part)
            earlier = beside_each(block_batches.select(self._statistics, run), added)
            added = self._calibrator.update(earlier, added)
            return run, {**added, "counts": xp.astype(added["counts"], narrow)}

        statistics = block_batches.joined(
            blocks.count, itertools.starmap(updated, block_batches.split(blocks))
        )
        self._commit(statistics, shape, samples)
        statistics["counts"] = xp.astype(statistics["counts"], wide, copy=False)

    def _commit(self, statistics: Statistics, shape: Shape, samples: int) -> None:
        self._statistics, self._shape, self.samples = statistics, shape, self.samples + samples

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"<Observer {self.name} for {self.scheme}{options}, {self.samples:,} values seen>"


def observer(
    name: str, scheme: str | Scheme, *, nonfinite: str = "raise", **options: Any
) -> Observer:
    """Create an observer, which gathers statistics over batches and chooses params from them.

    Args:
        name: ``"minmax"``, ``"moving_average"``, ``"percentile"``, ``"mse"``, ``"entropy"``,
            ``"cosine"``, or the name of a plugin's observer.
        scheme: the scheme to calibrate, or its name. Statistics are kept for each of its blocks.
        nonfinite: ``"raise"`` makes ``update`` reject NaN and infinity; ``"saturate"`` leaves them
            out of the statistics.
        **options: the observer's own options, such as ``percentile=99.9``.

    Returns:
        An observer that has seen no data. Call ``update`` with each batch, then ``params``.

    Raises:
        OptionError: the name or an option is unknown, or an option or ``nonfinite`` is invalid.
        SchemeError: the scheme is unknown, or is a cast without scales.
        PluginError: the plugin that provides the observer or the scheme fails to load.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> observer = aq.observer("minmax", "int8")
        >>> for batch in np.float32([[1, -254], [30, 8]]):
        ...     _ = observer.update(batch)
        >>> params = observer.params()
        >>> params.scale.item()
        2.0
        >>> aq.quantize(np.float32([10, 1000]), "int8", params=params).codes.tolist()
        [5, 127]
    """
    return Observer(name, scheme, nonfinite=nonfinite, **options)


def load_observer(path: str | os.PathLike[str]) -> Observer:
    """Read an observer that ``Observer.save`` wrote. It can go on to take more batches."""
    state = stored.read_state(path)
    with naming(os.fspath(path)):
        return restore_observer(state)


def restore_observer(state: Mapping[str, Array]) -> Observer:
    """Rebuild an observer from its ``state_dict``. Raise if the state is malformed."""
    fields, statistics = stored.unpack_state("observer", state)
    match fields:
        case {
            "name": str(name),
            "options": dict(options),
            "nonfinite": str(nonfinite),
            "samples": int(samples),
            "shape": shape,
        } if (
            is_shape(shape)
            and all(shape)
            and 0 <= samples < 2**63
            and not {"self", "name", "scheme", "nonfinite"} & {*options}
        ):
            if "plugin" in fields:
                registry().needed("observers", name, fields["plugin"])
            restored = Observer(
                name, scheme_from(fields.get("scheme")), nonfinite=nonfinite, **options
            )
        case _:
            raise FileFormatError("the observer's header is incomplete")
    expected = {}
    if samples:
        expected = {
            key: (stored.dtype_kind(array), (math.prod(shape), *array.shape[1:]))
            for key, array in restored._rule.of_one_block(len(shape)).items()
        }
    stored.check_arrays(statistics, expected)
    check_statistics(restored._calibrator, statistics, samples)
    restored._commit(statistics, tuple(shape), samples)
    return restored


def _scaled(scheme: str | Scheme) -> Scheme:
    scheme = get_scheme(scheme)
    if not scheme.scaled:
        raise SchemeError(f"{scheme} is a cast without scales, so there is nothing to observe")
    return scheme


def _blocks_of(scheme: Scheme) -> tuple[Any, ...]:
    return scheme.block, scheme.axis, scheme.has_offset, scheme.transform
