"""Follows a weight's axes through the nodes that only copy or rearrange its values."""

import math
from collections.abc import Callable
from typing import NamedTuple

from onnx import NodeProto

from anyquant.common.arrays import Shape
from anyquant_plugins.models.formats.onnx import graphs

COPIES = ("Identity", "Cast", "Transpose")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
CUTS = ("Slice", "Split", "Concat")


class View(NamedTuple):
    """A value that is computed from a stored tensor by rearranging it."""

    axes: tuple[int | None, ...]  # The stored axis that each of the value's axes runs along.
    shape: Shape | None  # This is None after a cut.
    whole: bool = True  # Whether only copies lie between the stored tensor and the value.

    @classmethod
    def of(cls, shape: Shape) -> "View":
        return cls(tuple(range(len(shape))), shape)


def after(node: NodeProto, view: View, integers: Callable[[str], list[int] | None]) -> View | None:
    """Return the view that the node makes of ``view``, or None if the graph does not fix it.

    ``integers`` returns the values of a constant, or None for any other value.
    """
    kind, rank = graphs.operator(node), len(view.axes)
    if kind == "Transpose":
        order = graphs.attribute(node, "perm", list(reversed(range(rank))))
        return _picked(view, order) if sorted(order) == list(range(rank)) else None
    if kind in COPIES:
        return view
    if kind in CUTS:
        return View(view.axes, None, whole=False)
    if (given := _argument(node, view, integers)) is None:
        return None
    if kind in ("Reshape", "Flatten"):
        return _reshaped(view, given)
    if kind == "Squeeze":
        order = [axis for axis in range(rank) if axis not in given and axis - rank not in given]
    else:
        total, old = rank + len(given), iter(range(rank))
        added = {axis % total for axis in given}
        order = [None if axis in added else next(old, None) for axis in range(total)]
    return _picked(view, order)._replace(whole=False)


def _argument(
    node: NodeProto, view: View, integers: Callable[[str], list[int] | None]
) -> list[int] | None:
    """Return the shape that a Reshape or Flatten makes, or the axes of a Squeeze or Unsqueeze."""
    if node.op_type == "Flatten":
        rows = view.shape and math.prod(view.shape[: graphs.attribute(node, "axis", 1)])
        return [rows, -1] if rows else None
    if node.op_type == "Reshape" or any(node.input[1:]):
        return integers(node.input[1])
    ones = [at for at, size in enumerate(view.shape) if size == 1] if view.shape else None
    axes: list[int] | None = graphs.attribute(node, "axes", ones)
    return axes


def _picked(view: View, order: list[int | None]) -> View:
    """Return the view that has these of its axes. None adds an axis of length 1."""
    axes = tuple(None if at is None else view.axes[at] for at in order)
    shape = view.shape and tuple(1 if at is None else view.shape[at] for at in order)
    return View(axes, shape, view.whole)


def _reshaped(view: View, wanted: list[int]) -> View | None:
    """Match each new axis with the old one whose neighbouring values are the same."""
    if not (old := view.shape):
        return None
    sizes = [size or math.prod(old[at : at + 1]) for at, size in enumerate(wanted)]
    known = math.prod(size for size in sizes if size != -1)
    new = tuple(math.prod(old) // max(known, 1) if size == -1 else size for size in sizes)
    if math.prod(new) != math.prod(old):
        return None
    by_stride = {math.prod(old[at + 1 :]): view.axes[at] for at in range(len(old)) if old[at] > 1}
    axes = tuple(by_stride.get(math.prod(new[at + 1 :])) for at in range(len(new)))
    return View(axes, new, whole=False)
