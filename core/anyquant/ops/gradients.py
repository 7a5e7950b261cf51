"""The straight-through estimator, for backends that have gradients."""

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import FLOAT32_MAX, Array, flatten, namespace, replace, size_of, widen
from anyquant.common.waits import without_waits
from anyquant.definition.codes import spread
from anyquant.definition.given_params import finite_params, settle_params
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.transforms import transform_values, transformed
from anyquant.ops.levels import levels_of
from anyquant.scheme import Params, Scheme
from anyquant.tensor import params_beside

_OFFSET_ROUNDING = 2.0**-7


def unclipped(x: SupportsArrayAPI, scheme: Scheme, params: Params | None) -> Array:
    """Return a mask of the values of ``x`` within half a step of the representable range.

    The straight-through estimator passes the gradient only for these values. With a transform, the
    mask is that of the transformed values; see ``straight_through``. A codec clips nothing.
    """
    xp = namespace(x)
    if scheme.transform is not None:
        with without_waits(x):
            x, scheme = transform_values(x, scheme)[0], scheme.plain
    if scheme.codec is not None:
        return xp.isfinite(x)
    levels = levels_of(scheme.element)
    low, high = 1.5 * levels[0] - 0.5 * levels[1], 1.5 * levels[-1] - 0.5 * levels[-2]
    if params is None or size_of(x) == 0:
        return (widen(x) >= max(low, -FLOAT32_MAX)) & (widen(x) <= min(high, FLOAT32_MAX))
    tiling = tiling_of(scheme, tuple(x.shape))
    zero, offset = (0 if part is None else part for part in (params.zero_point, params.offset))
    ends = [(level - zero) * params.scale + offset for level in (low, high)]
    # Rounding the offset can leave a nearly constant block just outside its own range.
    slack, view = abs(offset) * _OFFSET_ROUNDING, xp.reshape(x, tiling.view)
    low, high = (
        tiling.spread(end) for end in (xp.minimum(*ends) - slack, xp.maximum(*ends) + slack)
    )
    inside = (view >= low) & (view <= high)
    return xp.reshape(inside, x.shape)


def straight_through(
    change: SupportsArrayAPI, inside: SupportsArrayAPI, scheme: Scheme, backward: bool
) -> Array:
    """Pass a gradient ``backward`` through ``fake_quantize``, or else a tangent forward.

    ``inside`` is the mask from ``unclipped``.
    """
    if scheme.transform is None:
        return replace(change, ~inside, 0)  # type: ignore[operator]
    kept = replace(transformed(change, scheme, dual=backward), ~inside, 0)  # type: ignore[operator]
    passed = transformed(kept, scheme, inverse=True, dual=backward)
    return namespace(change).astype(passed, change.dtype)


def param_gradients(
    upstream: SupportsArrayAPI,
    x: SupportsArrayAPI,
    values: SupportsArrayAPI,
    inside: SupportsArrayAPI,
    scheme: Scheme,
    params: Params,
) -> Params:
    """Return the gradients of the scale, zero point and offset, as flat per-block arrays.

    They follow learned step size quantization (LSQ). ``values`` is the fake-quantized ``x``,
    ``upstream`` is the gradient of ``values``, and ``inside`` is the mask from ``unclipped``.
    """
    xp, tiling = namespace(x), tiling_of(scheme, tuple(x.shape))
    # Where the params are not finite, neither are the values, and so neither are the gradients.
    with without_waits(x):
        params = finite_params(params_beside(params, x), scheme, tuple(x.shape), x)[0]
        params = settle_params(params, scheme, tuple(x.shape), x)
        if scheme.transform is not None:
            upstream = transformed(upstream, scheme, dual=True)
            x, values = (transform_values(array, scheme)[0] for array in (x, values))
    upstream, x, values = (xp.reshape(widen(array), tiling.view) for array in (upstream, x, values))
    inside, offsets = xp.reshape(inside, tiling.view), spread(params, tiling)
    assert offsets is not None

    def per_block(terms: SupportsArrayAPI) -> Array:
        padding = xp.isnan(tiling.rows(xp.zeros_like(terms)))
        return xp.sum(replace(tiling.rows(terms), padding, 0), axis=1)

    origin = xp.zeros_like(x) if offsets.offset is None else offsets.offset
    scale, clipped = flatten(params.scale), per_block(replace(upstream, inside, 0))
    moved = per_block(upstream * (values - xp.where(inside, x, origin)))
    return Params(moved / scale, -clipped * scale, clipped)
