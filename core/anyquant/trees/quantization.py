"""Quantizes the arrays in nested containers, such as the parameters of a JAX model."""

import dataclasses
import os
import sys
from collections.abc import Callable
from typing import Any

from anyquant.common.arrays import LARGEST_VALUE, DType, dtype_name, is_traced, size_of
from anyquant.errors import OptionError, naming, warn_of
from anyquant.ops.quantization import fake_quantize, quantize
from anyquant.ops.representable import check_cast
from anyquant.scheme import Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.storage.trees import leaves_of, map_leaves
from anyquant.tensor import QuantizedTensor
from anyquant.trees.recipe import DottedNames, Recipe, as_recipe

SHORTEST_ROW = 32  # A row of fewer values does not pay for its scale.
# Attention biases, and the norms of stacked layers, have several axes but are no weights.
_NOT_WEIGHTS = ("bias", "scale")


def quantize_tree(
    tree: Any, scheme: str | Scheme | Recipe | os.PathLike[str], **options: Any
) -> Any:
    """Quantize the weights in nested dicts, lists, tuples or JAX pytrees.

    A weight is a floating-point array with at least two axes, unless its key is ``bias`` or
    ``scale``. A rule that matches no weight applies to the other floating-point arrays. In a
    ``-row`` scheme, a convolution gets a scale per output. A result that is larger than its source
    gives a warning.

    Args:
        tree: the containers, with arrays of any library. It is not modified.
        scheme: a scheme, a ``Recipe`` or its TOML file. Rules match a leaf's path, which is its
            keys joined by dots, such as ``"layers.0.kernel"``.
        **options: the keyword arguments of ``quantize``, for every leaf.

    Returns:
        Containers of the same types, with a ``QuantizedTensor`` for each chosen leaf. The other
        leaves, those that are quantized already included, are the same objects.

    Raises:
        SchemeError: a scheme is unknown.
        OptionError: an option is invalid, a rule matches no leaf, no leaf would be quantized, or
            JAX differentiates with respect to a chosen leaf, which needs ``fake_quantize_tree``.
        NonFiniteError: a chosen leaf holds a NaN or an infinity. The message has its path.
        ShapeError: a chosen leaf lacks its scheme's axis.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> layer = {"weight": np.ones((8, 64), np.float32), "bias": np.zeros(8, np.float32)}
        >>> recipe = aq.Recipe("int8-row", {"layers.1": "int4-g32"})
        >>> first, second = aq.quantize_tree({"layers": [layer, layer]}, recipe)["layers"]
        >>> first["weight"].scheme, second["weight"].scheme, second["bias"].dtype
        (<Scheme int8-row>, <Scheme int4-g32>, dtype('float32'))
    """
    before = after = 0

    def converted(path: str, leaf: Any, own: Scheme) -> Any:
        nonlocal before, after
        quantized = quantize(_refusing_gradients(path, leaf), own, **options)
        before += TensorInfo(path, quantized.shape, dtype_name(leaf.dtype)).nbytes
        after += quantized.nbytes
        return quantized

    result = _map_chosen(converted, tree, as_recipe(scheme))
    if after > before:
        grown = f"The weights grew from {before:,} to {after:,} bytes"
        warn_of([f"{grown}; choose fewer bits, or a scheme with fewer scales."])
    return result


def fake_quantize_tree(
    tree: Any, scheme: str | Scheme | Recipe | os.PathLike[str], **options: Any
) -> Any:
    """Round the weights that ``quantize_tree`` would quantize, and keep them as floats.

    In JAX and Torch the gradients are straight-through, as those of ``fake_quantize`` are. For
    quantization-aware training, call it inside the loss function, also under ``jax.jit``.

    Args:
        tree: the containers, with arrays of any library. It is not modified.
        scheme: a scheme, a ``Recipe`` or its TOML file, as in ``quantize_tree``.
        **options: the keyword arguments of ``fake_quantize``, for every leaf.

    Returns:
        Containers of the same types, with the values of ``dequantize_tree(quantize_tree(...))``.
        The leaves that were not chosen are the same objects.

    Raises:
        SchemeError: a scheme is unknown.
        OptionError: an option is invalid, a rule matches no leaf, or no leaf would be quantized.
        NonFiniteError: a chosen leaf holds a NaN or an infinity. The message has its path.
        ShapeError: a chosen leaf lacks its scheme's axis.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> layer = {"weight": np.float32([[7, 1.25]]), "bias": np.float32([0.5])}
        >>> aq.fake_quantize_tree(layer, "int4")
        {'weight': array([[7., 1.]], dtype=float32), 'bias': array([0.5], dtype=float32)}
    """
    recipe = as_recipe(scheme)
    return _map_chosen(lambda _, leaf, own: fake_quantize(leaf, own, **options), tree, recipe)


def dequantize_tree(tree: Any, dtype: str | DType | None = None) -> Any:
    """Decode every ``QuantizedTensor`` in nested dicts, lists, tuples or JAX pytrees.

    Args:
        tree: the containers, such as a result of ``quantize_tree``. It is not modified.
        dtype: the dtype of the decoded arrays. By default each gets its original dtype.

    Returns:
        Containers of the same types. The leaves that were not quantized are the same objects.

    Raises:
        DTypeError: ``dtype`` is not supported.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> tree = aq.quantize_tree({"weight": np.float32([[7, 1.25]]), "steps": 3}, "int4")
        >>> aq.dequantize_tree(tree)
        {'weight': array([[7., 1.]], dtype=float32), 'steps': 3}
    """
    return map_leaves(
        lambda _, leaf: leaf.dequantize(dtype) if isinstance(leaf, QuantizedTensor) else leaf, tree
    )


def _map_chosen(convert: Callable[[str, Any, Scheme], Any], tree: Any, recipe: Recipe) -> Any:
    """Return the tree with ``convert(path, leaf, scheme)`` for each leaf that gets a scheme."""
    schemes = _schemes(leaves_of(tree), recipe)

    def converted(path: str, leaf: Any) -> Any:
        if leaf is None or path not in schemes:
            return leaf
        with naming(f"leaf {path!r}"):
            check_cast(leaf, schemes[path])
            return convert(path, leaf, schemes[path])

    return map_leaves(converted, tree)


def _schemes(leaves: dict[str, Any], recipe: Recipe) -> dict[str, Scheme]:
    floating = [path for path, leaf in leaves.items() if _is_floating(leaf)]
    weights = dict.fromkeys(path for path in floating if _is_weight(path, leaves[path]))
    index, rules, others = DottedNames(leaves), dict(recipe.rules), []
    for pattern, scheme in recipe.rules.items():
        hits = index.matching(pattern)
        if hits and not any(path in weights for path in hits):
            if scheme is None:  # These leaves are kept anyway.
                del rules[pattern]
            else:
                others += [path for path in hits if _is_floating(leaves[path])]
    if not (schemes := Recipe(recipe.scheme, rules).assign(weights, others)):
        raise OptionError(
            "nothing in the tree would be quantized: it has no floating-point array of two or "
            "more axes, or the recipe keeps them all"
        )
    return {path: _for_leaf(scheme, path, leaves[path]) for path, scheme in schemes.items()}


def _refusing_gradients(path: str, leaf: Any) -> Any:
    """Return the leaf, but raise if JAX differentiates it, since its gradient would be zero."""
    if not is_traced(leaf):
        return leaf

    def refuse(primals: Any, tangents: Any) -> Any:
        raise OptionError(
            f"quantize_tree has no gradient, so {path!r} would not learn; use "
            "aq.fake_quantize_tree, or freeze the leaf first with jax.lax.stop_gradient"
        )

    identity = sys.modules["jax"].custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity(leaf)


def _is_floating(leaf: Any) -> bool:
    if isinstance(leaf, QuantizedTensor | type) or not hasattr(leaf, "dtype"):
        return False
    return dtype_name(leaf.dtype) in LARGEST_VALUE and size_of(leaf) > 0


def _is_weight(path: str, leaf: Any) -> bool:
    return leaf.ndim >= 2 and _key(path) not in _NOT_WEIGHTS


def _key(path: str) -> str:
    return path.removesuffix(".value").rpartition(".")[2]  # Flax wraps arrays in variables.


def _for_leaf(scheme: Scheme, path: str, leaf: Any) -> Scheme:
    """Give a convolution a scale per output, since its last axis is too short to pay for one."""
    is_convolution = leaf.ndim > 2 and leaf.shape[-1] < SHORTEST_ROW
    if not is_convolution or scheme.block != (None,) or scheme.has_runs:
        return scheme
    outputs = leaf.ndim - 1 if _key(path) == "kernel" else 0  # Flax puts outputs last.
    return dataclasses.replace(scheme, block=None, axis=outputs)
