"""Advances running scales as if the batches of several data-parallel processes were one."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from anyquant.common.arrays import Array, filled, namespace, size_of
from anyquant.definition.counting import Tally
from anyquant.dispatch.lookup import beside, host, place, working_on
from anyquant.observers.chunks import statistics_of
from anyquant.observers.delayed import DelayedState
from anyquant.observers.observer import Observer
from anyquant.observers.observing import beside_each
from anyquant.quantizers.fp8 import FP8Quantizer
from anyquant.tensor import QuantizedTensor

Gather = Callable[[Any], list[Any]]


def update_jointly(observer: Observer, batch: Array, gather: Gather) -> None:
    """Update an observer with a batch of which each process holds a part, which may be empty.

    Every process must make this call. ``gather`` takes a picklable value, and returns the values
    of all processes, in the same order in each.
    """
    batch, own, calibrator = place(batch), None, observer._calibrator
    with working_on(batch):
        if size_of(batch):
            statistics = statistics_of(batch, calibrator, observer.scheme, observer._nonfinite)
            own = size_of(batch), {name: host().adopt(array) for name, array in statistics.items()}
        if not (parts := [part for part in gather(own) if part is not None]):
            return
        moved = ({name: beside(array, batch) for name, array in part.items()} for _, part in parts)
        statistics = reduce(calibrator.join, moved)
        if observer.samples:
            statistics = calibrator.update(
                beside_each(observer._statistics, statistics), statistics
            )
    shape = observer.scheme.scale_shape(tuple(batch.shape))
    observer._commit(statistics, shape, sum(size for size, _ in parts))


def cast_jointly(
    quantizer: FP8Quantizer, x: Array, state: DelayedState | None, calls: Any, gather: Gather
) -> tuple[QuantizedTensor, DelayedState | None]:
    """Cast this process's part of a tensor, with delayed scaling. Return it and the next state.

    That state has the amax and the counts of all the parts. ``gather`` is as in ``update_jointly``.
    """
    xp = namespace(x)

    def join(own: Tally) -> Tally:
        parts = gather([host().adopt(array) for array in own])
        amax, *counts = (
            xp.stack([beside(a, x) for a in array]) for array in zip(*parts, strict=True)
        )
        return Tally(xp.max(amax, axis=0), *(xp.sum(array, axis=0) for array in counts))

    # An empty part must still be gathered. Zeros stand in for it, because they add to no tally.
    part = x if size_of(x) else filled(tuple(max(size, 1) for size in x.shape), 0, x)
    q, state = quantizer._cast(part, state, calls, join=join)
    return q if size_of(x) else quantizer._cast(x, state, calls)[0], state
