"""The pure part of an observer: from a batch and statistics to new statistics, and to params."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from anyquant.common.arrays import (
    Array,
    Shape,
    count_dtype,
    device_of,
    dtype_name,
    flatten,
    float_dtype_name,
    is_traced,
    namespace,
    replace,
    same_blocks,
    size_of,
    widen,
)
from anyquant.dispatch.lookup import beside, host, resolve_dtype, use_backend, working_on
from anyquant.errors import BackendError, CalibrationError, NonFiniteError, ShapeError
from anyquant.methods.blocks import Blocks
from anyquant.observers.calibrator import Calibrator, Statistics, unflatten
from anyquant.observers.chunks import statistics_of
from anyquant.observers.traced_state import (
    check_state,
    either,
    no_counts,
    saturating_count,
    state_template,
)
from anyquant.scheme import Params, Scheme

# A state that is passed by hand holds the statistics and, under this name, the number of values
# seen per block. That array has the shape of the scales. The count is -1 from the time that a
# traced step meets a NaN or an infinity.
SEEN = "values_seen"


@dataclass(frozen=True)
class Observing:
    calibrator: Calibrator
    scheme: Scheme
    nonfinite: str

    def added(self, batch: Array, earlier: Statistics, first: bool | Array) -> Statistics:
        """Return the statistics with those of ``batch`` added. The ``first`` batch starts them."""
        measured = statistics_of(batch, self.calibrator, self.scheme, self.nonfinite)
        if first is True:
            return measured
        updated = self.calibrator.update(beside_each(earlier, measured), measured)
        return {name: either(first, measured[name], updated[name]) for name in measured}

    def choose(self, statistics: Statistics, scheme: Scheme, shape: Shape) -> Params:
        with working_on(next(iter(statistics.values()))):
            try:
                return unflatten(self.calibrator.choose(statistics, scheme.plain), scheme, shape)
            except TypeError as error:
                if type(error).__module__.partition(".")[0] != "jax":
                    raise
                raise BackendError(
                    "this observer reads its statistics to choose params, which it cannot do while "
                    "they are traced; call step(x, state, choose=False) there, and "
                    "params(state=state) outside"
                ) from error

    def of_one_block(self, rank: int) -> Statistics:
        """Return the statistics of a single zero, which show their names, dtypes and shapes."""
        one = host().from_buffer(bytearray(4), "float32", (1,) * rank)
        with use_backend("reference"):  # One value is not worth compiling a kernel.
            return self.calibrator.measure(Blocks(one, self.scheme.plain))

    @cached_property
    def _names(self) -> list[str]:
        return list(self.of_one_block(abs(self.scheme.axis or 0) + 1))

    def init(self, like: Array) -> dict[str, Array]:
        with working_on(state_template(like)) as template:
            xp, shape = namespace(template), self.scheme.scale_shape(tuple(like.shape))
            state = {SEEN: no_counts(shape, template)}
            for name, row in self.of_one_block(len(shape)).items():
                counts = dtype_name(row.dtype) == "int64"
                dtype = count_dtype(template) if counts else resolve_dtype(row.dtype, template)
                whole = (math.prod(shape), *row.shape[1:])
                state[name] = xp.zeros(whole, dtype=dtype, device=device_of(template))
        return state

    def step(self, batch: Array, state: Mapping[str, Array]) -> dict[str, Array]:
        float_dtype_name(batch.dtype)
        earlier, seen = self._parts(state)
        if size_of(batch) == 0:
            return dict(state)
        shape = self.scheme.scale_shape(tuple(batch.shape))
        self.check_blocks(shape, tuple(seen.shape))
        more, before = -(-size_of(batch) // math.prod(shape)), _count(seen)
        counting = _has_counts(earlier)
        if counting and isinstance(before, int):
            check_countable(before + more, batch)
        with working_on(batch):
            statistics = self.added(batch, earlier, before == 0)
            like = next(iter(statistics.values()))
            if counting and not isinstance(before, int):
                # A traced call cannot raise. It saturates the count, which params_of then sees.
                fits = before <= namespace(like).iinfo(count_dtype(like)).max - more
                statistics = {
                    name: either(fits, statistics[name], earlier[name]) for name in statistics
                }
            seen = beside(seen, like)
            count, spoiled = saturating_count(seen, more), seen < 0
            if self.nonfinite == "raise" and is_traced(batch):
                xp = namespace(batch)
                spoiled = spoiled | ~xp.all(xp.isfinite(widen(batch)))
            return {SEEN: replace(count, spoiled, -1), **statistics}

    def params_of(self, state: Mapping[str, Array], scheme: Scheme) -> Params:
        statistics, seen = self._parts(state)
        if (_count(seen) == 0) is True:
            raise CalibrationError("the state has seen no data; call step() with a batch first")
        if (_count(seen) < 0) is True:
            raise NonFiniteError(
                "a batch of a traced step() held NaN or infinity; fix the data, or pass "
                "nonfinite='saturate' to the observer"
            )
        counting = _has_counts(statistics)
        if counting and not is_traced(seen):
            check_countable(_count(seen) + 1, seen)
        params = self.choose(statistics, scheme, tuple(seen.shape))
        if not is_traced(seen):
            return params
        spoiled = seen < 0
        if counting:
            spoiled = spoiled | (seen == namespace(seen).iinfo(seen.dtype).max)
        return dataclasses.replace(params, scale=replace(params.scale, spoiled, math.nan))

    def check_blocks(self, shape: Shape, earlier: Shape) -> None:
        if not same_blocks(shape, earlier):
            raise ShapeError(
                f"the data has {math.prod(shape)} channels (blocks of shape {shape}), but earlier "
                f"data had {math.prod(earlier)} ({earlier}); check the axis of "
                f"{self.scheme}, or reset() the observer"
            )

    def _parts(self, state: Mapping[str, Array]) -> tuple[Statistics, Array]:
        check_state(state, [SEEN, *self._names])
        return {name: state[name] for name in self._names}, state[SEEN]


def check_countable(count: int, like: Array) -> None:
    if count >= 2**31 and count > (limit := namespace(like).iinfo(count_dtype(like)).max):
        raise CalibrationError(
            f"this library's integers cannot count past {limit:,} values; observe on NumPy"
        )


def beside_each(statistics: Statistics, others: Statistics) -> Statistics:
    """Move each statistic to the library, device and dtype of its namesake in ``others``."""
    return {
        name: namespace(like).astype(beside(statistics[name], like), like.dtype, copy=False)
        for name, like in others.items()
    }


def _has_counts(statistics: Statistics) -> bool:
    return any("int" in dtype_name(array.dtype) for array in statistics.values())


def _count(seen: Array) -> int | Array:
    first = flatten(seen)[0]
    return first if is_traced(first) else int(first)
