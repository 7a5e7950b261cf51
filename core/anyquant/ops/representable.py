"""Refuses a tensor whose values a cast without scales would silently clip."""

from anyquant.common.arrays import Array, is_lazy, namespace, size_of
from anyquant.dispatch.lookup import place
from anyquant.errors import ScaleError
from anyquant.formats.floating import Float
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Scheme


def check_cast(x: Array, scheme: Scheme) -> None:
    """Raise ``ScaleError`` if ``scheme`` is a cast without scales that would clip a value."""
    if scheme.scaled or scheme.has_runs or size_of(x) == 0 or is_lazy(x := place(x)):
        return
    xp, element = namespace(x), scheme.element
    for end in Blocks(x, scheme, "saturate").range:
        if _overflows(element, xp.reshape(end, (1,))):
            raise ScaleError(
                f"the value {float(end):g} lies outside {element.name} ({element.min:g} to "
                f"{element.max:g}); choose a wider format, or a scheme with scales"
            )


def _overflows(element: Format, value: Array) -> bool:
    if isinstance(element, Float):  # A value just past the largest one still rounds to it.
        return bool(element.overflows(value, NEAREST)[0])
    return not min(element.min, 0) <= float(value[0]) <= element.max
