"""The method that searches each block for the scale of least squared error."""

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, clamp, floats, is_lazy, namespace, widen
from anyquant.common.options import check_flag
from anyquant.definition.scales import tensor_params
from anyquant.definition.search import plan_search
from anyquant.dispatch.lookup import beside
from anyquant.errors import OptionError, ShapeError
from anyquant.methods.blocks import Blocks
from anyquant.methods.moments import fit_codec
from anyquant.scheme import Params


def mse(
    blocks: Blocks, *, negative_scales: bool = True, importance: SupportsArrayAPI | None = None
) -> Params:
    """Search each block for the scale of least squared error. It is never worse than minmax.

    With ``negative_scales``, symmetric integers under 8 bits may take a negative scale, which
    gives a block's largest value the format's extra negative level. ``importance`` weights each
    column's squared error, for example by the mean square of the input that it multiplies.
    With a codec there is no search, and the scale is the block's weighted root mean square.
    """
    check_flag("negative_scales", negative_scales)
    scheme, outer = blocks.scheme, blocks.scale_params
    weights = None if importance is None else column_weights(importance, blocks.values)
    if scheme.codec is not None:
        return fit_codec(blocks, weights)
    plan = plan_search(scheme, blocks.size, bool(negative_scales))
    if outer is None and scheme.tensor_scale is not None:
        outer = tensor_params(blocks.range, scheme, headroom=True)
    return blocks.kernels.search(blocks.values, scheme, blocks.range, plan, weights, outer)


def column_weights(importance: SupportsArrayAPI, x: SupportsArrayAPI) -> Array:
    """Check one importance per column of ``x``, and return them as float32 on its device.

    They are divided by the largest, and raised to at least 2**-30 so that every column counts.
    """
    xp = namespace(x)
    if isinstance(importance, list | tuple):
        weights = floats([*importance], x)
    elif hasattr(importance, "dtype"):
        weights = widen(beside(importance, x))
    else:
        raise OptionError(f"importance must be an array, not {importance!r}")
    if tuple(weights.shape) != tuple(x.shape[-1:]) or x.ndim == 0:
        raise ShapeError(
            f"importance has shape {tuple(weights.shape)}, not one number per column of "
            f"{tuple(x.shape)}"
        )
    if not is_lazy(weights) and not bool(xp.all(xp.isfinite(weights) & (weights >= 0))):
        raise OptionError("importances must be finite and not negative")
    return clamp(weights / clamp(xp.max(weights, keepdims=True), low=2.0**-126), low=2.0**-30)
