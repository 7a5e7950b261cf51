"""The operations that only read a tensor: ranges, histograms and errors."""

import math

from anyquant import Params, Scheme
from anyquant.definition.tiling import tiling_of
from anyquant.extend import Array, Binning, Kernels, Range, Tiling, namespace
from anyquant_backends.kernels.cuda.call import Call
from anyquant_backends.kernels.cuda.formats import element_of, family_of, is_served, table_of
from anyquant_backends.kernels.cuda.geometry import divisor, shares_of, team_threads, walk_of
from anyquant_backends.kernels.cuda.launcher import Launcher
from anyquant_backends.kernels.cuda.records import Bins
from anyquant_backends.kernels.cuda.variants import Variant

# Each team takes many values, so a bin in shared memory is hit often before it joins the total.
_HISTOGRAM_TURNS = 64


def find_range(call: Call, source: int, dtype: str, tiling: Tiling, finite: Array) -> Range:
    walk = walk_of(tiling)
    fill = 0 if shares_of(walk) > 1 else None
    ends = [call.new(tiling.scale_shape, "float32", fill) for _ in Range._fields]
    outputs = map(call.output, (*ends, finite))
    call.launch(Variant("block_range", dtype), team_threads(walk), source, walk, *outputs)
    return Range(*ends)


class StatisticsKernels(Kernels):
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher

    def accepts(self, x: Array, scheme: Scheme) -> bool:
        return is_served(scheme) and self.launcher.serves(x)

    def block_range(self, x: Array, scheme: Scheme) -> tuple[Range, Array]:
        call, tiling = Call(self.launcher, x), tiling_of(scheme, tuple(x.shape))
        finite = call.flag()
        return find_range(call, *call.values(x), tiling, finite), finite

    def count_bins(self, x: Array, scheme: Scheme, binning: Binning) -> Array:
        call, tiling = Call(self.launcher, x), tiling_of(scheme, tuple(x.shape))
        (source, dtype), walk = call.values(x), walk_of(tiling, _HISTOGRAM_TURNS)
        bits, slots, depth = binning
        stride = slots.shape[-1] if slots is not None and math.prod(slots.shape[:-1]) > 1 else 0
        bins = Bins(call.address(slots, "int32"), stride, depth, bits)
        counts = call.new((tiling.count, 2, depth, 2**bits), "int64", 0)
        variant = Variant("count_bins", dtype)
        call.launch(variant, team_threads(walk), source, walk, bins, call.output(counts))
        return counts

    def squared_errors(
        self,
        x: Array,
        scheme: Scheme,
        candidates: Params,
        weights: Array,
        importance: Array | None = None,
    ) -> Array:
        element, xp, shape = scheme.element, namespace(x), tuple(x.shape)
        call, tiling = Call(self.launcher, x), tiling_of(scheme, shape)
        (source, dtype), walk = call.values(x), walk_of(tiling)
        last_axes = () if importance is None else shape[len(shape) - importance.ndim :]
        if importance is not None:
            importance = xp.broadcast_to(importance, last_axes)
        count = int(candidates.scale.shape[0])
        sums = call.new((shares_of(walk), count, tiling.count), "float32")
        call.launch(
            Variant("squared_errors", dtype, family_of(element)),
            team_threads(walk),
            *(source, walk, call.params(candidates), count),
            *(element_of(element, True), table_of(element), call.address(weights, "float32")),
            *(call.address(importance, "float32"), divisor(math.prod(last_axes))),
            call.output(sums),
        )
        return xp.sum(sums, axis=0) if shares_of(walk) > 1 else sums[0]
