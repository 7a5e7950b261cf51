"""Makes a ``QuantizedTensor`` a box of Flax Linen's, which a module opens to read its parameter.

Linen would otherwise compare the shape of the packed codes with that of the parameter, and refuse
them. This module is imported once both anyquant and Flax are, in either order.
"""

import sys
from typing import Any

from anyquant.tensor import QuantizedTensor


def _unbox(q: QuantizedTensor) -> Any:
    return q.dequantize(backend="jax")


def _replace_boxed(q: QuantizedTensor, value: Any) -> Any:
    return value


def _same_axes(q: QuantizedTensor, index: int, params: dict[Any, Any]) -> QuantizedTensor:
    return q  # Linen's scan and vmap call this to update the names of axes, and it has none.


if (meta := sys.modules.get("flax.core.meta")) is not None:
    _METHODS = {"unbox": _unbox, "replace_boxed": _replace_boxed}
    for _name, _method in (_METHODS | {"add_axis": _same_axes, "remove_axis": _same_axes}).items():
        setattr(QuantizedTensor, _name, _method)
    meta.AxisMetadata.register(QuantizedTensor)
