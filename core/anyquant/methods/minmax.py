"""The min/max method, which fits each block's scale to its range."""

from anyquant.common.options import check_choice
from anyquant.definition.powers import SCALE_RULES
from anyquant.definition.scales import CONVENTIONS, params_from_range
from anyquant.errors import OptionError
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Params


def minmax(blocks: Blocks, *, convention: str = "amax", scale_rule: str | None = None) -> Params:
    """Choose the params that cover each block's minimum and maximum.

    A symmetric int8 scale is amax / 127 by default, amax / 127.5 with ``"half_range"``, and the
    value of largest magnitude / -128 with ``"signed_extreme"``. A scale that is a power of two
    follows ``scale_rule``: ``"floor"`` by default, ``"ceil"``, ``"even"`` or ``"rceil"``.
    """
    convention = convention_of(convention, scale_rule)
    return params_from_range(*blocks.range, blocks.scheme, convention, blocks.scale_params)


def convention_of(convention: str = "amax", scale_rule: str | None = None) -> str:
    """Return whichever of ``convention`` and ``scale_rule`` is set. No scheme takes both."""
    check_choice("convention", convention, CONVENTIONS)
    if scale_rule is None:
        return convention
    check_choice("scale_rule", scale_rule, SCALE_RULES)
    if convention != "amax":
        raise OptionError("give a convention or a scale_rule, not both")
    return scale_rule
