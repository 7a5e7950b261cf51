"""The built-in ways to choose a tensor's params from its own values."""

from anyquant.common.arrays import Array, clamp, floats, is_lazy, namespace, widen
from anyquant.common.options import check_choice, check_flag
from anyquant.definition.powers import SCALE_RULES
from anyquant.definition.scales import CONVENTIONS, params_from_range, tensor_params
from anyquant.definition.search import plan_search
from anyquant.dispatch.selection import beside
from anyquant.errors import OptionError, ShapeError
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Params


def minmax(blocks: Blocks, *, convention: str = "amax", scale_rule: str | None = None) -> Params:
    """Span each block's range.

    A symmetric int8 scale is amax / 127 by default, amax / 127.5 with ``"half_range"``, and the
    value of largest magnitude / -128 with ``"signed_extreme"``. A scale that is a power of two
    follows ``scale_rule``: ``"floor"`` by default, ``"ceil"``, ``"even"`` or ``"rceil"``.
    """
    convention = convention_of(convention, scale_rule)
    return params_from_range(*blocks.range, blocks.scheme, convention, blocks.scale_params)


def convention_of(convention: str = "amax", scale_rule: str | None = None) -> str:
    """The two options as one: no scheme takes both."""
    check_choice("convention", convention, CONVENTIONS)
    if scale_rule is None:
        return convention
    check_choice("scale_rule", scale_rule, SCALE_RULES)
    if convention != "amax":
        raise OptionError("give a convention or a scale_rule, not both")
    return scale_rule


def mse(blocks: Blocks, *, negative_scales: bool = True, importance: Array | None = None) -> Params:
    """Search each block for the scale of least squared error; never worse than minmax.

    With ``negative_scales``, symmetric integers under 8 bits may take a negative scale, which
    gives a block's largest value the format's extra negative level. ``importance`` weighs each
    column's squared error, say by the mean square of the input that it multiplies.
    """
    check_flag("negative_scales", negative_scales)
    scheme, outer = blocks.scheme, blocks.scale_params
    plan = plan_search(scheme, blocks.size, bool(negative_scales))
    weights = None if importance is None else column_weights(importance, blocks.values)
    if outer is None and scheme.tensor_scale is not None:
        outer = tensor_params(blocks.range, scheme, headroom=True)
    return blocks.kernels.search(blocks.values, scheme, blocks.range, plan, weights, outer)


def column_weights(importance: Array, x: Array) -> Array:
    """Importances as float32 beside ``x``, the largest being 1. A zero counts a very little."""
    xp = namespace(x)
    if not (hasattr(importance, "dtype") or isinstance(importance, list | tuple)):
        raise OptionError(f"importance must be an array, not {importance!r}")
    weights = (
        widen(beside(importance, x)) if hasattr(importance, "dtype") else floats(importance, x)
    )
    if tuple(weights.shape) != tuple(x.shape[-1:]) or x.ndim == 0:
        raise ShapeError(
            f"importance has shape {tuple(weights.shape)}, not one number per column of "
            f"{tuple(x.shape)}"
        )
    if not is_lazy(weights) and not bool(xp.all(xp.isfinite(weights) & (weights >= 0))):
        raise OptionError("importances must be finite and not negative")
    return clamp(weights / clamp(xp.max(weights, keepdims=True), low=2.0**-126), low=2.0**-30)
