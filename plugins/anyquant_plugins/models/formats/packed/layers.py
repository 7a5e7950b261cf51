"""Checks the arrays of a stored layer against its layout, and reads them as a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

import anyquant as aq
from anyquant.dispatch.permutation import Permutation
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo, parts_of
from anyquant.storage.safetensors import ArraySpec, SafetensorsFile
from anyquant_plugins.models.checkpoint.sources.pieces import Rows, row_multiple
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source, roles_of
from anyquant_plugins.models.formats.packed.fields import ZERO_POINT, Field, Layout
from anyquant_plugins.models.formats.packed.words import Matrix
from anyquant_plugins.models.formats.rearranging import Arrangement, Place, flipped_shape
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, Role

FLOATS = ("float16", "bfloat16", "float32")


class Layer(NamedTuple):
    """A tensor, the stored arrays that it stands for, and a function that reads its rows."""

    info: TensorInfo
    arrays: Sequence[str]
    read: Callable[[Rows], Any]


def stored_layer(
    source: Source, stem: str, info: TensorInfo, layout: Layout, is_checked: bool = False
) -> Layer:
    """Return the layer whose arrays start with ``stem``. Raise unless they fit ``info``.

    ``is_checked`` says that the reader, which accepts several shapes, has checked them already.
    """
    fields = {stem + own.suffix: own for own in layout if isinstance(own, Field)}
    if not info.size or len(info.shape) < 2:
        raise aq.FileFormatError(f"expected a matrix, not shape {info.shape}")
    for name, field in () if is_checked else fields.items():
        check_array(source, name, field.spec(info))
    names = [name for own in layout if (name := stem + own.suffix) in source.arrays]
    return Layer(info, names, partial(_read, source, info, fields))


def ordered_layer(
    source: Source, stem: str, info: TensorInfo, layout: Layout, groups: str
) -> Layer:
    """Return a layer whose array ``groups``, if it exists, holds the group of each input."""
    layer = stored_layer(source, stem, info, layout)
    if (order := _activation_order(source, groups, info)) is None:
        return layer
    assert info.scheme is not None
    info = replace(info, scheme=info.scheme.with_transform(order))
    return stored_layer(source, stem, info, layout)


def check_array(source: Source, name: str, spec: ArraySpec) -> None:
    stored = source.stored(name)
    if (stored.dtype, stored.shape or (1,)) != spec:
        raise aq.FileFormatError(
            f"{name} is {stored.dtype} {stored.shape}, "
            f"but the config implies {spec.dtype} {spec.shape}"
        )


def matrix_info(source: Source, name: str, dtypes: Sequence[str], axes: int = 2) -> TensorInfo:
    """Describe a stored array. Raise unless it has one of these dtypes, and 2 or ``axes`` axes."""
    stored = source.stored(name)
    if stored.dtype not in dtypes or len(stored.shape) not in (2, axes) or not stored.size:
        raise aq.FileFormatError(
            f"{name} is {stored.dtype} {stored.shape}, not a matrix of {' or '.join(dtypes)}"
        )
    return stored


def read_array(source: Source, name: str) -> Matrix:
    source.stored(name)  # This raises if the array is missing.
    array: Matrix = source.arrays[name].read(name)
    return array


def _activation_order(source: Source, name: str, info: TensorInfo) -> Permutation | None:
    """Return the order that brings each group's inputs together, given the group of each input."""
    if name not in source.arrays:
        return None
    assert info.scheme is not None
    width, dtype = info.shape[-1], source.stored(name).dtype
    check_array(source, name, ArraySpec(dtype if dtype.startswith("int") else "int32", (width,)))
    height, size = info.scheme.block_shape(info.shape)
    groups, in_order = read_array(source, name), np.arange(width) // min(size or width, width)
    if (groups == -1).all() or (groups == in_order).all():  # -1 means never calibrated.
        return None
    if info.scheme.preset or height != 1:
        raise aq.FileFormatError(f"anyquant cannot read {info.scheme} with {name}")
    if (groups[order := np.argsort(groups, stable=True)] != in_order).any():
        raise aq.FileFormatError(f"{name} does not put {size or width} columns in each group")
    return Permutation.of(order)


def _read(
    source: Source, info: TensorInfo, fields: Mapping[str, Field], rows: Rows
) -> aq.QuantizedTensor:
    piece, streams = info if rows is None else info.first_rows(len(rows)), {}
    for name, field in fields.items():
        whole, part = field.part_of(info), field.part_of(piece)
        if rows is None or part.size == whole.size:
            streams[field.part] = field.read(read_array(source, name), part)
            continue
        first = field.part_of(info.first_rows(rows.start)).rows
        array = _rows_of(source, name, field, whole, range(first, first + part.rows))
        streams[field.part] = field.read(array, part)
    q: aq.QuantizedTensor = _assembled(piece, (), streams)
    if ZERO_POINT in streams and not q.scheme.asymmetric and streams[ZERO_POINT].any():
        raise aq.FileFormatError("it has zero points, but the config says that it is symmetric")
    for part_name in ("scale", "offset"):
        if (values := getattr(q, part_name)) is not None and not np.isfinite(values).all():
            raise aq.ScaleError(f"a {part_name} is NaN or infinite")
    return q


def _rows_of(source: Source, name: str, field: Field, part: TensorInfo, rows: range) -> Matrix:
    """Read what an array stores for some rows of a part."""
    file, stored = source.arrays[name], source.stored(name)
    if field.by_outputs:
        per_word, width = 8 * file.specs[name].itemsize, field.width(part)
        rows = range(rows.start * width // per_word, -(-rows.stop * width // per_word))
    elif not field.is_transposed:
        rows = range(*(row * stored.rows // part.rows for row in (rows.start, rows.stop)))
    if field.has_columns:
        return _LATEST.setdefault(source, _LatestLayer()).columns(file, name, rows)
    array: Matrix = file.read(name, rows)
    return array


class _LatestLayer:
    """Holds the arrays of one layer, since reading some columns of each row takes many seeks."""

    def __init__(self) -> None:
        self._lock, self._arrays = Lock(), dict[tuple[SafetensorsFile, str], Matrix]()

    def columns(self, file: SafetensorsFile, name: str, columns: range) -> Matrix:
        with self._lock:
            if (file, name) not in self._arrays:
                module = name.rpartition(".")[0]
                self._arrays = {
                    key: x for key, x in self._arrays.items() if key[1].rpartition(".")[0] == module
                }
                self._arrays[file, name] = file.read(name)
            return self._arrays[file, name][:, columns.start : columns.stop]


_LATEST = WeakKeyDictionary[Source, _LatestLayer]()


def _assembled(info: TensorInfo, path: tuple[str, ...], streams: Mapping[Any, Matrix]) -> Any:
    if info.scheme is None:
        return streams[path].view("<f4").reshape(info.shape)
    parts = {name: _assembled(own, (*path, name), streams) for name, own in parts_of(info).items()}
    return aq.QuantizedTensor(info.scheme, info.shape, info.dtype, streams[path], parts)


def checkpoint_of(source: Source, format: str, layers: Mapping[str, Layer]) -> Checkpoint:
    """Return the source's arrays as tensors, with each layer in the place of its own arrays."""
    owners, tensors = {array: name for name in layers for array in layers[name].arrays}, {}
    for array in source.arrays:
        if array in layers and array not in owners:
            raise aq.FileFormatError(f"{source.name} has {array} both as floats and quantized")
        name = owners.get(array, array)
        tensors[name] = layers[name].info if name in layers else source.stored(name)

    def read(name: str, rows: Rows = None) -> Any:
        if name not in layers:
            return source.arrays[name].read(name, rows)
        with naming(f"{source.name}: {name}"), aq.use_backend("numpy"):
            return layers[name].read(rows)

    size = sum(shard.size for shard in source.shards)
    is_cut = all(row_multiple(layer.info) for layer in layers.values())
    return Checkpoint(source, format, tensors, read, size, read_rows=read if is_cut else None)


def with_inputs_first(
    checkpoint: Checkpoint, roles: Mapping[str, Role] | None = None
) -> Checkpoint:
    """Transpose the quantized layers that the model holds as (inputs, outputs), as in Conv1D."""
    roles, places = roles or roles_of(checkpoint), {}
    for name, info in checkpoint.tensors.items():
        is_flipped = bool(info.scheme) and roles.get(name) in INPUTS_FIRST
        shape = flipped_shape(info.shape) if is_flipped else info.shape
        places[replace(info, shape=shape)] = [Place(name, info.shape, is_flipped=is_flipped)]
    if not any(place.is_flipped for (place,) in places.values()):
        return checkpoint
    return Arrangement(places).restored(checkpoint)
