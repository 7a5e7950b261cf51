"""Registers ``QuantizedTensor`` and ``Params`` as JAX pytrees.

``jax.jit`` flattens its arguments before any call of ours runs, so this cannot wait for the backend
to load. This module is imported once both anyquant and JAX are, in either order.
"""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from anyquant.common.arrays import Shape
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor, unchecked

_Static = tuple[Scheme, Shape, str]


def _flatten(q: QuantizedTensor) -> tuple[list[tuple[Any, Any]], _Static]:
    key = sys.modules["jax"].tree_util.GetAttrKey
    return [(key("data"), q.data), (key("parts"), dict(q.parts))], (q.scheme, q.shape, q.dtype)


def _unflatten(static: _Static, children: Iterable[Any]) -> QuantizedTensor:
    data, parts = children
    return unchecked(*static, data, parts, fits=False)


if (jax := sys.modules.get("jax")) is not None:
    jax.tree_util.register_pytree_with_keys(QuantizedTensor, _flatten, _unflatten)
    jax.tree_util.register_dataclass(
        Params, [field.name for field in dataclasses.fields(Params)], []
    )
