"""Processes blocks in runs of consecutive blocks, so that temporary arrays stay small.

One block's histogram takes 15 kB, however few values the block has.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

import array_api_compat

from anyquant.common.arrays import Array, device_of, is_lazy, namespace
from anyquant.methods.blocks import Blocks
from anyquant.observers.calibrator import Statistics

BLOCKS_PER_RUN = 256


def runs_of(count: int, like: Array) -> list[slice]:
    """Split ``count`` blocks into runs. A lazy array gets one run, to keep its graph small."""
    step = count if is_lazy(like) else BLOCKS_PER_RUN
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def select(statistics: Statistics, run: slice) -> Statistics:
    return {name: array[run, ...] for name, array in statistics.items()}


def split(blocks: Blocks) -> Iterator[tuple[slice, Blocks]]:
    """Yield each run with its blocks. NaN and infinity are checked once, on the whole tensor."""
    values, scheme = blocks.values, blocks.scheme
    runs = runs_of(blocks.count, values)
    if len(runs) == 1:
        yield runs[0], blocks
        return
    blocks.check()
    if scheme.axis is None:
        values, scheme = blocks.rows, dataclasses.replace(scheme, block=(None,))
    leading = (slice(None),) * ((scheme.axis or 0) % values.ndim)
    for run in runs:
        yield run, Blocks(values[(*leading, run, ...)], scheme, "saturate")


def joined(count: int, parts: Iterable[tuple[slice, Statistics]]) -> Statistics:
    """Concatenate the runs' statistics. If arrays are writable, each run is freed once copied."""
    whole: Statistics = {}
    immutable: list[Statistics] = []
    for run, part in parts:
        if run == slice(0, count):
            return part
        for name, array in part.items():
            if not array_api_compat.is_writeable_array(array):
                immutable.append(part)
                break
            if name not in whole:
                shape = (count, *array.shape[1:])
                xp = namespace(array)
                whole[name] = xp.empty(shape, dtype=array.dtype, device=device_of(array))
            whole[name][run, ...] = array
    for name, array in immutable[0].items() if immutable else ():
        whole[name] = namespace(array).concat([part[name] for part in immutable])
    return whole


def by_runs(count: int, like: Array, compute: Callable[[slice], Statistics]) -> Statistics:
    return joined(count, ((run, compute(run)) for run in runs_of(count, like)))
