"""Walks nested dicts, lists, tuples and JAX pytrees. A leaf's path is its keys, joined by dots."""

import copy
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from anyquant.errors import FileFormatError, OptionError
from anyquant.storage.equinox_layers import runnable
from anyquant.tensor import QuantizedTensor

TREE_KEY = "anyquant.tree"  # The metadata entry that holds the outline of a saved tree.
_DEEPEST = 30


class Node(NamedTuple):
    """A container: its children with their keys, and a function that builds it from new ones."""

    children: list[tuple[Any, Any]]
    rebuild: Callable[[list[Any]], Any]


def node_of(value: Any) -> Node | None:
    """Return the container that ``value`` is, or None for a leaf, such as a list of numbers."""
    if value is None or isinstance(value, QuantizedTensor):
        return None
    if type(value) in (list, tuple):
        numbers = value and all(type(item) in (int, float) for item in value)
        return None if numbers else Node(list(enumerate(value)), type(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Node(list(zip(value._fields, value, strict=True)), lambda new: type(value)(*new))
    if type(value) not in (dict, OrderedDict, defaultdict) and (node := _pytree_node(value)):
        return node
    if isinstance(value, Mapping):
        return Node(list(value.items()), lambda new: _refilled(value, new))
    return Node(list(enumerate(value)), list) if isinstance(value, list | tuple) else None


def map_leaves(convert: Callable[[str, Any], Any], tree: Any) -> Any:
    """Return a tree of the same containers, with ``convert(path, leaf)`` for each leaf."""

    def walk(value: Any, keys: tuple[str, ...]) -> Any:
        if (node := node_of(value)) is None:
            return convert(".".join(keys), value)
        if len(keys) == _DEEPEST:
            raise OptionError(f"the tree has more than {_DEEPEST} levels, or contains itself")
        return node.rebuild([walk(child, (*keys, str(key))) for key, child in node.children])

    return walk(tree, ())


def leaves_of(tree: Any) -> dict[str, Any]:
    """Return the leaves other than None, by their paths."""
    leaves: dict[str, Any] = {}

    def note(path: str, leaf: Any) -> Any:
        if leaf is not None:
            if path in leaves:
                raise OptionError(f"two leaves of the tree have the path {path!r}; rename one")
            leaves[path] = leaf
        return leaf

    map_leaves(note, tree)
    return leaves


def _refilled(mapping: Mapping[Any, Any], values: list[Any]) -> Mapping[Any, Any]:
    # Copying keeps a dict's class and attributes, such as the metadata of a Torch state dict.
    result = copy.copy(mapping) if isinstance(mapping, dict) else {}
    for key, value in zip(mapping, values, strict=True):
        result[key] = value
    return result


def _pytree_node(value: Any) -> Node | None:
    jax = sys.modules.get("jax")  # Nothing is a JAX pytree unless JAX is imported.
    if jax is None or jax.tree_util.all_leaves([value]):
        return None
    first = iter([False])  # Everything below the root counts as a leaf.
    pairs, structure = jax.tree_util.tree_flatten_with_path(value, lambda _: next(first, True))
    # Each kind of JAX key has one of these attributes.
    names = ("key", "name", "idx")
    keys = [next((getattr(k, n) for n in names if hasattr(k, n)), k) for (k,), _ in pairs]
    children = list(zip(keys, (child for _, child in pairs), strict=True))
    return Node(children, lambda new: runnable(structure.unflatten(new)))


def outline_of(tree: Any) -> Any:
    """Describe a tree's containers as JSON. A leaf is true, and None is null."""
    if (node := node_of(tree)) is None:
        return None if tree is None else True
    keys = [key if type(key) is int else str(key) for key, _ in node.children]
    children = [outline_of(child) for _, child in node.children]
    if type(tree) in (list, tuple):
        return {type(tree).__name__: children}
    return {"keys": keys, "dict": children}


def from_outline(outline: Any) -> Any:
    """Build the containers that ``outline_of`` described, with True for each leaf."""
    match outline:
        case None | True:
            return outline
        case {"list": list(children)}:
            return list(map(from_outline, children))
        case {"tuple": list(children)}:
            return tuple(map(from_outline, children))
        case {"keys": list(keys), "dict": list(children)} if len(keys) == len(children) and all(
            isinstance(key, str | int) for key in keys
        ):
            return dict(zip(keys, map(from_outline, children), strict=True))
    raise FileFormatError("its metadata does not describe a tree")
