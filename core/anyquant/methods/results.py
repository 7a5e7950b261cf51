"""Refuses a plugin's format or result if it would decode to other values than the plugin meant."""

from typing import Any

from anyquant.common.arrays import Array, Shape, is_lazy, namespace
from anyquant.dispatch.lookup import beside
from anyquant.dispatch.results import probe
from anyquant.errors import PluginError
from anyquant.formats.codec import Coded
from anyquant.formats.lookup import BUILT_IN
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor

_PROBE = (8, 64)
_elementwise: set[tuple[Format, bool]] = set()


def checked_tensor(q: object, scheme: Scheme, shape: Shape, subject: str) -> QuantizedTensor:
    """Return ``q`` if it is a tensor of this scheme and shape. Otherwise raise."""
    if isinstance(q, QuantizedTensor) and type(q) is not QuantizedTensor:
        raise PluginError(
            f"{subject} returned a {type(q).__name__}, a subclass of QuantizedTensor. Files and "
            "kernels would ignore its own decoding; write a transform or a codec instead"
        )
    if not isinstance(q, QuantizedTensor) or (q.scheme, q.shape) != (scheme, shape):
        raise PluginError(f"{subject} was asked for {scheme}, and returned {q!r}")
    for name, part in q.parts.items():
        if isinstance(part, QuantizedTensor):
            checked_tensor(part, part.scheme, part.shape, f"for the {name}, {subject}")
    return q


def check_elementwise(element: Format, like: Array, encoding: bool) -> None:
    """Raise if a format's result for one value depends on its neighbours or its position.

    Tensors are decoded in pieces and by tables, so ``decode`` must always pass. With ``encoding``,
    ``encode`` must too, as it must for a method that rounds values in another order.
    """
    if type(element) in (*BUILT_IN, Coded) or (element, encoding) in _elementwise or is_lazy(like):
        return
    xp = namespace(like)
    levels = beside(probe(_PROBE) * (min(element.max, 2.0**8) / 3), like)
    codes = element.encode(levels, NEAREST)
    checked: dict[str, tuple[Any, Array]] = {"decode": (element.decode, codes)}
    if encoding:
        checked["encode"] = (lambda values: element.encode(values, NEAREST), levels)
    for name, (function, given) in checked.items():
        whole, part = function(given)[:3, 1:], function(xp.flip(given[:3, 1:].T, axis=0))
        part = xp.flip(part, axis=0).T
        if not bool(xp.all((whole == part) | ((whole != whole) & (part != part)))):
            raise PluginError(
                f"the {name} of the format {element.name} does not treat each value alone; a code "
                "for blocks of values must be a codec, which anyquant_codecs registers"
            )
    _elementwise.add((element, encoding))
