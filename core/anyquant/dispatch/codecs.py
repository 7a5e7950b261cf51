"""The kernels of every scheme that has a codec. They scale its blocks, and call the codec."""

from collections.abc import Callable
from dataclasses import replace as changed
from functools import partial

from anyquant.common.arrays import (
    FLOAT32_MAX,
    FLOAT32_SMALLEST_NORMAL,
    LARGEST_VALUE,
    Array,
    DType,
    Shape,
    clamp,
    divide,
    dtype_name,
    filled,
    flatten,
    is_chunked,
    is_lazy,
    last,
    namespace,
    replace,
    widen,
)
from anyquant.common.progress import steps_of
from anyquant.common.waits import is_unreadable
from anyquant.definition.ranges import Range
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.kernels import Kernels
from anyquant.dispatch.lookup import accelerated, kernels_for, searched
from anyquant.dispatch.results import checked_array
from anyquant.errors import OptionError, PluginError
from anyquant.formats.codec import LARGEST_LEVEL, Codec
from anyquant.formats.integer import Int
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import Rounding
from anyquant.scheme import Params, Scheme

# A search takes memory for each block, so a codec's own ``encode`` gets few values at a time.
_PIECE, _REFERENCE_PIECE = 2**20, 2**14
_LARGEST_SCALE = FLOAT32_MAX / LARGEST_LEVEL


class CodecKernels(Kernels):
    """A codec's codes are bytes, so packing them only flattens them."""

    def pack(self, values: Array, element: Format) -> Array:
        return flatten(values)

    def block_range(self, x: Array, scheme: Scheme) -> tuple[Range, Array]:
        same_blocks = changed(scheme, element=Int(8), run_axis=-1)
        return kernels_for(x, same_blocks).block_range(x, same_blocks)

    def encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        xp, codec, shape = namespace(x), scheme.codec, tuple(x.shape)
        assert codec is not None
        if rounding.mode != "nearest_even":
            raise OptionError(
                f"{codec.name} chooses its own codes; drop rounding={rounding.mode!r}"
            )
        blocks, scales = _blocks(x, scheme, codec.size), _scales(scheme, params, shape, x)
        step = blocks.shape[0] if is_lazy(x) else max(_PIECE // codec.size, 1)
        pieces = [
            encode_blocks(blocks[rows, :], codec, scales[rows])
            for rows in steps_of(blocks.shape[0], step, f"Encoding {codec.name}")
        ]
        codes = _from_blocks(xp.concat(pieces), scheme, scheme.code_shape(shape))
        return flatten(codes), xp.all(xp.isfinite(widen(x)))

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        xp, codec, largest = namespace(data), scheme.codec, LARGEST_VALUE[dtype_name(dtype)]
        assert codec is not None
        codes = _blocks(xp.reshape(data, scheme.code_shape(shape)), scheme, codec.nbytes)
        scales = _scales(scheme, params, shape, data)
        # A codec may have no code for zeros, so the smallest scale stands for them.
        scales = replace(scales, xp.abs(scales) <= FLOAT32_SMALLEST_NORMAL, 0)
        values = decode_blocks(codes, codec, scales)
        if largest < FLOAT32_MAX:
            values = clamp(values, -largest, largest)
        return xp.astype(_from_blocks(values, scheme, shape), dtype, copy=False)


def encode_blocks(blocks: Array, codec: Codec, scales: Array) -> Array:
    """Return the codes of a matrix that has a block in each row, given each block's scale."""
    xp, blocks, scales = namespace(blocks), widen(blocks), scales[:, None]
    limit = xp.abs(scales) * LARGEST_LEVEL
    return _encoded(
        divide(clamp(replace(blocks, xp.isnan(blocks), 0), -limit, limit), scales), codec
    )


def _encoded(levels: Array, codec: Codec) -> Array:
    xp = namespace(levels)
    if is_chunked(levels):
        return by_chunks(partial(_encoded, codec=codec), levels, codec.nbytes, xp.uint8)
    if (codes := searched("encode_blocks", levels, codec)) is not None:
        return codes
    count = levels.shape[0]
    step = count if is_lazy(levels) else max(_REFERENCE_PIECE // codec.size, 1)
    pieces = (levels[start : min(start + step, count), :] for start in range(0, count, step))
    subject = f"the codec {codec.name}"
    return xp.concat(
        [
            checked_array(codec.encode(x), "uint8", (x.shape[0], codec.nbytes), subject)
            for x in pieces
        ]
    )


def decode_blocks(codes: Array, codec: Codec, scales: Array | None = None) -> Array:
    """Return the values of blocks, multiplied by the scale of each."""
    xp, shape = namespace(codes), (codes.shape[0], codec.size)
    scales = filled(shape[:1], 1, codes) if scales is None else scales
    if is_chunked(codes):
        levels = by_chunks(partial(decode_blocks, codec=codec), codes, codec.size, xp.float32)
    elif (values := accelerated("decode_blocks", codes, codec, scales)) is not None:
        return values
    else:
        levels = checked_array(codec.decode(codes), "float32", shape, f"the codec {codec.name}")
        if not is_unreadable(levels) and not bool(xp.all(xp.abs(levels) <= LARGEST_LEVEL)):
            raise PluginError(
                f"the codec {codec.name} decoded NaN or a magnitude above {LARGEST_LEVEL:g}"
            )
    return levels * scales[:, None]


def by_chunks(function: Callable[[Array], Array], x: Array, width: int, dtype: DType) -> Array:
    x = x.rechunk({1: -1})
    return x.map_blocks(function, chunks=(x.chunks[0], (width,)), meta=x._meta.astype(dtype))


def _blocks(x: Array, scheme: Scheme, length: int) -> Array:
    return namespace(x).reshape(flatten(last(x, scheme.run_axis)), (-1, length))


def _from_blocks(blocks: Array, scheme: Scheme, shape: Shape) -> Array:
    by_runs = shape if scheme.run_axis == -1 else (*shape[:-2], shape[-1], shape[-2])
    return last(namespace(blocks).reshape(flatten(blocks), by_runs), scheme.run_axis)


def _scales(scheme: Scheme, params: Params | None, shape: Shape, like: Array) -> Array:
    """Return a scale for each of the codec's blocks, in the order of ``_blocks``."""
    xp, codec, grid = namespace(like), scheme.codec, list(shape)
    assert codec is not None
    grid[scheme.run_axis] //= codec.size
    if params is None:
        return flatten(filled(tuple(grid), 1, like))
    # Each block counts as one value here, so the scales' own blocks shrink to match.
    extents = list(scheme.block or ())
    if extents and (group := extents[scheme.run_axis]):
        extents[scheme.run_axis] = group // codec.size
    tiling = tiling_of(Scheme(Int(8), tuple(extents) or None, axis=scheme.axis), tuple(grid))
    scales = xp.broadcast_to(tiling.spread(params.scale), tiling.view)
    scales = flatten(last(xp.reshape(scales, tuple(grid)), scheme.run_axis))
    return clamp(scales, -_LARGEST_SCALE, _LARGEST_SCALE)


CODEC_KERNELS = CodecKernels()
