"""Where a format stores each of a model's tensors: renamed, stacked, split or transposed."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.errors import some_of
from anyquant.ops.transposition import transpose, transposed_with_parts
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import Span
from anyquant_plugins.models.checkpoint.sources.pieces import Rows, read_piece
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

Value = Any  # This is a NumPy array or a quantized tensor.


class Picks(NamedTuple):
    """The ``indices`` to take from every ``period`` rows, or single values if ``of_values``."""

    period: int
    indices: Sequence[int]
    of_values: bool = False

    def among(self, count: int) -> NDArray[np.intp]:
        return np.add.outer(np.arange(0, count, self.period), self.indices).ravel()


class Change(NamedTuple):
    """A function of a whole tensor of floats, and its inverse. Both keep the number of values."""

    apply: Callable[[NDArray[Any]], NDArray[Any]]
    undo: Callable[[NDArray[Any]], NDArray[Any]]


PLUS_ONE = Change(lambda x: x + x.dtype.type(1), lambda x: x - x.dtype.type(1))


class Place(NamedTuple):
    """Where some or all of a tensor goes. It is flipped, picked from and changed, in that order.

    Attributes:
        name: the name of the stored tensor.
        shape: the shape of what goes there.
        expert: its position along a further first axis, if the stored tensor is a stack.
        is_flipped: whether the last two axes are swapped.
        picks: the rows that go there, if not all of them in order.
        change: what is done to the values, which then cannot be quantized.
        columns: the order in which equal runs of each row go there, if they are reordered.
        spare_rows: how many rows of zeros follow it in the stored matrix.
    """

    name: str
    shape: Shape
    expert: int | None = None
    is_flipped: bool = False
    picks: Picks | None = None
    change: Change | None = None
    columns: Sequence[int] | None = None
    spare_rows: int = 0


class Arrangement:
    """The places of a model's tensors. One without any is not stored.

    A tensor's places either pick different rows, or all hold a copy of it.

    Attributes:
        places: each tensor's places, by its name in the model.
        members: the model's tensors that make up each stored one, in order.
        stored: the description of each stored tensor.
    """

    def __init__(self, places: Mapping[TensorInfo, Sequence[Place]]) -> None:
        self._infos = {info.name: info for info, own in places.items() if own}
        self.places = {info.name: own for info, own in places.items() if own}
        stacks: dict[str, list[tuple[Place, TensorInfo]]] = {}
        for info, own in places.items():
            for place in own:
                stacks.setdefault(place.name, []).append((place, info))
        self.members: dict[str, list[TensorInfo]] = {}
        self.stored: dict[str, TensorInfo] = {}
        for name, stack in stacks.items():
            stack.sort(key=lambda member: member[0].expert or 0)
            (first, info), self.members[name] = stack[0], [info for _, info in stack]
            experts = [None] if first.expert is None else range(len(stack))
            if [(p.expert, p.shape) for p, _ in stack] != [(e, first.shape) for e in experts]:
                raise aq.CheckpointError(
                    f"{name} is to hold {info.name} and its like, but some of those are missing, "
                    "repeated or of another shape"
                )
            shape = first.shape if first.expert is None else (len(stack), *first.shape)
            shape = (shape[0] + first.spare_rows, *shape[1:]) if first.spare_rows else shape
            self.stored[name] = TensorInfo(name, shape, info.dtype, _oriented(info.scheme, first))

    def check_stacks(self, format: str) -> None:
        """Raise unless the tensors that make up each stored one have the same scheme."""
        for members in self.members.values():
            if len({info.scheme for info in members}) > 1:
                raise aq.OptionError(
                    f"{format} stores {some_of([info.name for info in members], 2)} as one tensor, "
                    "so they need one scheme"
                )

    def spans(self, stored: Mapping[str, Sequence[Span]]) -> dict[str, list[Span]]:
        """Return each tensor's spans, given those of the stored ones. Experts split a stack's."""
        spans: dict[str, list[Span]] = {}
        for name, places in self.places.items():
            for place in places if places[0].name in stored else ():
                for offset, size in stored[place.name]:
                    share = size // len(self.members[place.name])
                    if place.spare_rows:
                        share = share * place.shape[0] // (place.shape[0] + place.spare_rows)
                    spans.setdefault(name, []).append(
                        Span(offset + share * (place.expert or 0), share)
                    )
        return spans

    def restored(self, stored: Checkpoint) -> Checkpoint:
        """Return a checkpoint of the stored tensors under the model's names, and in its shapes."""
        for name, info in self.stored.items():
            shape = stored.tensors[name].shape if name in stored.tensors else None
            # Some tools store a matrix of one row as a vector.
            if shape is None or info.shape not in (shape, (1, *shape)):
                raise aq.CheckpointError(f"it has no {name} of shape {info.shape}")

        def described(name: str) -> TensorInfo:
            places = self.places[name]
            first, *others = (stored.tensors[place.name] for place in places)
            is_kept = all(info.scheme == first.scheme for info in others)
            is_kept = is_kept and not any(place.change or place.columns for place in places)
            scheme = _oriented(first.scheme, places[0]) if is_kept else None
            return TensorInfo(name, self._infos[name].shape, first.dtype, scheme)

        def read(name: str, rows: Rows = None) -> Value:
            with aq.use_backend("numpy"):
                return self._restored(stored, tensors[name], rows)

        tensors = {name: described(name) for name in self.places}
        units = {name: fewest_rows(info, self.places[name]) for name, info in tensors.items()}
        return replace(
            stored,
            tensors=tensors,
            read=read,
            read_rows=stored.read_rows and read,
            roles={},
            as_model=None,
            row_multiples=units,
        )

    def _restored(self, stored: Checkpoint, info: TensorInfo, rows: Rows) -> Value:
        places, parts = self.places[info.name], []
        unit = fewest_rows(info, places)
        places = places if places[0].picks else places[:1]
        wanted = range(info.rows) if rows is None else rows
        start, stop = wanted.start // unit * unit, -(-wanted.stop // unit) * unit
        for place in places:
            count = TensorInfo("", place.shape, "").rows
            if place.expert is None and stop - start == info.rows and not place.spare_rows:
                part = stored.read(place.name)
            elif stored.read_rows and len(place.shape) > 1:
                first = count * (place.expert or 0)
                ends = (first + row * count // info.rows for row in (start, stop))
                part = read_piece(stored, place.name, range(*ends))
            else:
                part = stored.read(place.name)
                part = part if place.expert is None else part[place.expert]
                part = part[:count] if place.spare_rows else part
                start, stop = 0, info.rows
            if isinstance(part, aq.QuantizedTensor) and info.scheme is None:
                part = part.dequantize(info.dtype)
            if place.columns:
                part = _in_order(np.asarray(part), np.argsort(place.columns).tolist())
            parts.append(place.change.undo(np.asarray(part)) if place.change else part)
        value, width = parts[0], info.shape[-2 if places[0].is_flipped else -1 :][:1]
        if picks := [place.picks for place in places if place.picks]:
            lines = (-1,) if picks[0].of_values else (-1, *width)
            value = _joined([_in_shape(part, lines) for part in parts])
            value = value[np.argsort(np.concatenate([own.among(len(value)) for own in picks]))]
        if places[0].is_flipped:
            value = _flipped(value, info.shape[-1])
        if rows is None:
            return _in_shape(value, info.shape)
        value = _in_shape(value, (stop - start, *info.shape[1:][-1:]))
        is_exact = (start, stop) == (rows.start, rows.stop)
        return value if is_exact else value[rows.start - start : rows.stop - start]


def fewest_rows(info: TensorInfo, places: Sequence[Place]) -> int:
    """Return the fewest of a tensor's rows that can be moved to its places without the others."""
    units = [1]
    for place in places:
        width = info.shape[-2:-1] if place.is_flipped else info.shape[1:][-1:]
        if place.change or place.shape[1:][-1:] != width:
            return max(info.rows, 1)
        if place.is_flipped:
            units.append(info.shape[-2])
        elif place.picks:
            units.append(place.picks.period)
    return math.lcm(*units)


def split_among(info: TensorInfo, places: Sequence[Place], value: Value) -> list[Value]:
    """Return what goes to each place of a tensor, given all of it or its next rows."""
    parts = []
    for place in places:
        part = _flipped(value, info.shape[-2]) if place.is_flipped else value
        if place.picks:
            lines = _in_shape(part, (-1,) if place.picks.of_values else (-1, part.shape[-1]))
            part = lines[place.picks.among(len(lines))]
        if place.columns:
            part = _in_order(part, place.columns)
        parts.append(place.change.apply(np.asarray(part)) if place.change else part)
    return parts


def flipped_shape(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def _in_shape(value: Value, shape: Shape) -> Value:
    """Reshape an array, or regroup a quantized tensor's rows without cutting its blocks."""
    if not isinstance(value, aq.QuantizedTensor):
        return value.reshape(shape)
    shape = tuple(value.size // -math.prod(shape) if length < 0 else length for length in shape)
    if shape == value.shape:
        return value
    grid = value.scheme.scale_shape(shape)
    parts = {name: _in_shape(part, grid) for name, part in value.parts.items()}
    return replace(value, shape=shape, parts=parts)


def _in_order(rows: NDArray[Any], order: Sequence[int]) -> NDArray[Any]:
    return rows.reshape(len(rows), len(order), -1)[:, order].reshape(rows.shape)


def _oriented(scheme: aq.Scheme | None, place: Place) -> aq.Scheme | None:
    return transposed_with_parts(scheme) if scheme and place.is_flipped else scheme


def _flipped(value: Value, height: int) -> Value:
    """Transpose each matrix of ``height`` rows, and return the rows of all the results."""
    if value.ndim == 2 and len(value) == height:
        return transpose(value)
    if value.ndim == 2:
        return _joined([transpose(value[at : at + height]) for at in range(0, len(value), height)])
    return _joined([transpose(matrix) for matrix in value])


def _joined(values: list[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    return (aq.concat if isinstance(values[0], aq.QuantizedTensor) else np.concatenate)(values)


def stacks_of(tensors: Iterable[TensorInfo]) -> list[list[TensorInfo]]:
    """Group the tensors that differ only in the number of their expert."""
    stacks: dict[str, list[TensorInfo]] = {}
    for info in tensors:
        stacks.setdefault(re.sub(r"(?<=\.experts\.)\d+", "", info.name), []).append(info)
    return list(stacks.values())
