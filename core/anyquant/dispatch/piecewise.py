"""Runs the reference arithmetic on one piece of a large array at a time."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

from anyquant.common.arrays import (
    LARGEST_VALUE,
    Array,
    DType,
    Shape,
    device_of,
    dtype_name,
    filled,
    flatten,
    namespace,
    size_of,
    widen,
)
from anyquant.definition import codes, ranges, search
from anyquant.definition.pieces import Piece, pieces_of
from anyquant.definition.ranges import Range
from anyquant.definition.search import SearchPlan
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.kernels import Kernels
from anyquant.formats import packing
from anyquant.formats.rounding import Rounding
from anyquant.scheme import Params, Scheme

# On a CPU, small pieces keep the temporaries in cache. A GPU needs fewer, longer kernel launches.
PIECE, DEVICE_PIECE = 2**16, 2**24


def piece_size(x: Array) -> int:
    return PIECE if "cpu" in str(device_of(x)).lower() else DEVICE_PIECE


class Piecewise(Kernels):
    """The reference kernels with bounded temporaries, for libraries that allow item assignment."""

    def block_range(self, x: Array, scheme: Scheme) -> tuple[Range, Array]:
        xp, tiling, finite = namespace(x), tiling_of(scheme, tuple(x.shape)), True
        low, high = filled(tiling.grid, math.inf, x), filled(tiling.grid, -math.inf, x)
        for piece, values in _pieces(x, scheme):
            ends = ranges.finite_ends(values, piece.tiling)
            low[piece.blocks] = xp.minimum(low[piece.blocks], ends.low)
            high[piece.blocks] = xp.maximum(high[piece.blocks], ends.high)
            finite = xp.all(xp.isfinite(values)) & finite
        return ranges.settled(Range(low, high), scheme, tiling), finite

    def encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        xp, element, count, finite = namespace(x), scheme.element, size_of(x), True
        size = packing.packed_size(count, element.bits)
        data = xp.empty(size, dtype=xp.uint8, device=device_of(x))
        waiting, done = xp.empty(0, dtype=xp.int32, device=device_of(x)), 0
        for piece, values in _pieces(x, scheme):
            own = dataclasses.replace(rounding, position=piece.start)
            encoded = codes.encode(values, element, _spread(params, piece), own)
            # A multiple of eight codes always ends on a byte boundary.
            waiting = xp.concat([waiting, flatten(encoded)])
            ready = size_of(waiting) - (piece.stop % 8 if piece.stop < count else 0)
            packed, waiting = packing.pack(waiting[:ready], element), waiting[ready:]
            data[done : done + size_of(packed)] = packed
            done, finite = done + size_of(packed), xp.all(xp.isfinite(values)) & finite
        return data, finite

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        xp, tiling, element = namespace(data), tiling_of(scheme, shape), scheme.element
        out = xp.empty(tiling.view, dtype=dtype, device=device_of(data))
        largest = LARGEST_VALUE[dtype_name(dtype)]
        for piece in pieces_of(tiling, piece_size(data)):
            skipped = piece.start % 8
            first = packing.packed_size(piece.start - skipped, element.bits)
            own = data[first : packing.packed_size(piece.stop, element.bits)]
            unpacked = packing.unpack(own, element, piece.stop - piece.start + skipped)
            view = xp.reshape(unpacked[skipped:], piece.tiling.view)
            values = codes.decode(view, element, _spread(params, piece), largest)
            out[piece.box] = xp.astype(values, dtype)
        return xp.reshape(out, shape)

    def squared_errors(
        self,
        x: Array,
        scheme: Scheme,
        candidates: Params,
        weights: Array,
        importance: Array | None = None,
    ) -> Array:
        xp, tiling = namespace(x), tiling_of(scheme, tuple(x.shape))
        count = candidates.scale.shape[0]
        totals = filled((count, *tiling.grid), 0, x)
        grids = candidates.map(lambda part: xp.reshape(part, totals.shape))
        for piece, values in _pieces(x, scheme):
            where = (slice(None), *piece.blocks)
            own = grids.map(itemgetter(where)).map(lambda part: xp.reshape(part, (count, -1)))
            rows, emphasis = piece.tiling.rows(values), _importance(importance, piece)
            errors = search.squared_errors(
                rows, scheme.element, own, flatten(piece.share(weights)), emphasis
            )
            totals[where] = totals[where] + xp.reshape(errors, (count, *piece.tiling.grid))
        return xp.reshape(totals, (count, -1))

    def search(
        self,
        x: Array,
        scheme: Scheme,
        extent: Range,
        plan: SearchPlan,
        importance: Array | None = None,
        outer: Params | None = None,
    ) -> Params:
        """Search each piece separately if the blocks are short and independent of each other."""
        xp, tiling = namespace(x), tiling_of(scheme, tuple(x.shape))
        nested = any(part is not None and part.scaled for part in scheme.parts.values())
        if tiling.block_size > min(tiling.tile[2], PIECE) or (
            nested and not (outer and scheme.tensor_scale)
        ):
            return super().search(x, scheme, extent, plan, importance, outer)
        fitted: Params | None = None
        for piece, values in _pieces(x, scheme):
            own = Range(*map(piece.share, extent))
            score = partial(
                search.squared_errors,
                piece.tiling.rows(values),
                scheme.element,
                weights=search.error_weights(own, plan),
                importance=_importance(importance, piece),
            )
            best = search.search(own, scheme, plan, score, outer)
            fitted = fitted or best.map(lambda _: filled(tiling.grid, 0, x))
            for part in ("scale", "zero_point", "offset"):
                if getattr(best, part) is not None:
                    getattr(fitted, part)[piece.blocks] = getattr(best, part)
        assert fitted is not None
        return fitted.map(lambda part: xp.reshape(part, tiling.scale_shape))


def _pieces(x: Array, scheme: Scheme) -> Iterator[tuple[Piece, Array]]:
    tiling = tiling_of(scheme, tuple(x.shape))
    view = namespace(x).reshape(x, tiling.view)
    return ((piece, widen(view[piece.box])) for piece in pieces_of(tiling, piece_size(x)))


def _spread(params: Params | None, piece: Piece) -> Params | None:
    return codes.spread(params and params.map(piece.share), piece.tiling)


def _importance(importance: Array | None, piece: Piece) -> Array | None:
    if importance is None:
        return None
    xp, period = namespace(importance), size_of(importance)
    positions = xp.arange(piece.stop - piece.start, device=device_of(importance))
    return piece.tiling.rows(
        xp.take(flatten(importance), (positions + piece.start % period) % period)
    )


PIECEWISE = Piecewise()
