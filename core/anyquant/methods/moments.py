"""The methods that fit a scale to each block's mean magnitude or root mean square."""

from anyquant.common.arrays import (
    Array,
    clamp,
    divide,
    filled,
    flatten,
    namespace,
    replace,
    size_of,
)
from anyquant.definition.scales import params_from_range
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.lookup import accelerated
from anyquant.errors import OptionError
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Params


def mean_magnitude(blocks: Blocks, squared: bool = False, weights: Array | None = None) -> Array:
    """Return the mean magnitude of each block or, if ``squared``, its root mean square.

    ``weights`` has one number per column. The sums have a fixed order, so that every library gives
    the same bits.
    """
    xp, (low, high) = namespace(blocks.values), blocks.range
    peak = clamp(flatten(xp.maximum(-low, high)), low=2.0**-126)
    is_whole = blocks._finite is True and blocks.count * blocks.size == size_of(blocks.values)
    total = None
    if is_whole and weights is None and blocks.size <= 2**24:  # Each count is then exact.
        total = accelerated("share_sums", blocks.rows, peak, squared)
    mean = (
        _mean_share(blocks, peak, squared, weights) if total is None else divide(total, blocks.size)
    )
    return xp.reshape((_root(mean) if squared else mean) * peak, blocks.scale_shape)


def _mean_share(blocks: Blocks, peak: Array, squared: bool, weights: Array | None) -> Array:
    xp = namespace(blocks.rows)
    absent = xp.isnan(blocks.rows)
    shares = divide(xp.abs(blocks.rows), peak[:, None])  # Plain sums could overflow.
    shares = shares * shares if squared else shares
    counted = xp.astype(~absent, xp.float32)
    if weights is not None:
        shape = tuple(blocks.values.shape)
        counted = tiling_of(blocks.scheme, shape).rows(xp.broadcast_to(weights, shape))
        shares, counted = shares * counted, replace(counted, absent, 0)
    total, count = folded_sums(replace(shares, absent, 0)), folded_sums(counted)
    return divide(total, clamp(count, low=2.0**-60))


def _root(x: Array) -> Array:
    """Return the square root of values up to 1. A library's own may be off in its last bit."""
    xp, steps = namespace(x), 2.0**12
    guess = xp.floor(xp.sqrt(x) * steps)
    # These squares are exact, so every library starts Newton's method from the same point.
    guess = xp.where(guess * guess > x * steps**2, guess - 1, guess) + 1
    root = xp.where(guess * guess <= x * steps**2, guess + 1, guess) * (1 / steps)
    for _ in range(4):
        root = (root + divide(x, root)) * 0.5
    return replace(root, x == 0, 0)


def folded_sums(rows: Array) -> Array:
    """Sum each row by adding its second half to its first, until one value is left."""
    xp = namespace(rows)
    while (length := rows.shape[1]) > 1:
        if length % 2:
            rows = xp.concat([rows, filled((rows.shape[0], 1), 0, rows)], axis=1)
        half = rows.shape[1] // 2
        rows = rows[:, :half] + rows[:, half:]
    return rows[:, 0]


def rms(blocks: Blocks) -> Params:
    """Give each block of a codec's scheme a root mean square of 1, which codecs are built for."""
    if blocks.scheme.codec is None:
        raise OptionError(f"the method rms is for codecs, and {blocks.scheme} has none")
    return fit_codec(blocks)


def fit_codec(blocks: Blocks, weights: Array | None = None) -> Params:
    """Return the params that give the blocks of a codec's scheme a root mean square of 1."""
    top = blocks.scheme.element.max
    reach = clamp(mean_magnitude(blocks, True, weights), high=2.0**127 / top) * top
    return params_from_range(-reach, reach, blocks.scheme, scale_params=blocks.scale_params)
