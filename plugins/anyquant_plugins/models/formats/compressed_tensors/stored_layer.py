"""Checks a stored quantized layer against the config, and reads all or some of its rows."""

from dataclasses import replace
from typing import Any

import numpy as np

import anyquant as aq
from anyquant.dispatch.permutation import Permutation
from anyquant.ops.conversion import convert
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.pieces import Rows
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.formats.compressed_tensors import arguments
from anyquant_plugins.models.formats.compressed_tensors.arguments import scheme_of
from anyquant_plugins.models.formats.compressed_tensors.layout import layout_of
from anyquant_plugins.models.formats.packed.layers import (
    FLOATS,
    Layer,
    ordered_layer,
    read_array,
)

_STORAGES = (arguments.PACKED, arguments.INTEGER, arguments.FLOAT, "naive-quantized")
_PRESETS = {storage: preset for preset, (storage, *_) in arguments.READABLE_BLOCK_FLOATS.items()}


def layer_in(source: Source, name: str, storage: Any, weights: Any) -> Layer:
    """``storage`` and ``weights`` are the ``format`` and ``weights`` of its config group."""
    if storage not in (*_STORAGES, *_PRESETS):
        raise aq.FileFormatError(f"anyquant cannot read the storage format {storage!r}")
    if storage in _PRESETS:
        info = _block_float_info(source, name, aq.get_scheme(_PRESETS[storage]))
    else:
        info = _float_scaled_info(source, name, storage, weights)
    scheme, zeros, groups = scheme_of(info), f"{name}_zero_point", f"{name}_g_idx"
    layer = ordered_layer(source, name, info, layout_of(scheme, storage), groups)
    if zeros in source.arrays and not scheme.asymmetric and read_array(source, zeros).any():
        raise aq.FileFormatError("it has zero points, but the config says that it is symmetric")
    return layer._replace(arrays=[*layer.arrays, zeros, groups])


def rotated(layer: Layer, rotation: aq.Transform) -> Layer:
    """Return a layer whose stored weights are for an input that has been through ``rotation``."""
    stored = scheme_of(layer.info)
    order, plain = stored.transform, stored.plain
    if order is not None:  # A scheme has one transform, so each value gets its own scale instead.
        plain = replace(plain, block=(1,))
    scheme = plain.with_transform(rotation)
    scheme.check_shape(layer.info.shape)

    def read(rows: Rows) -> aq.QuantizedTensor:
        q = replace(layer.read(rows), scheme=stored.plain)
        if isinstance(order, Permutation):
            q = convert(q, plain)[0][:, np.asarray(order.positions)]
        return replace(q, scheme=scheme)  # type: ignore[no-any-return]

    return Layer(replace(layer.info, scheme=scheme), layer.arrays, read)


def _float_scaled_info(source: Source, name: str, storage: str, weights: Any) -> TensorInfo:
    if storage == arguments.PACKED:
        stored = source.stored(f"{name}_shape")
        fits = stored.shape == (2,) and stored.dtype.startswith("int")
        shape = tuple(read_array(source, stored.name).tolist()) if fits else ()
    else:
        shape = source.stored(name).shape
    dtype = source.stored(f"{name}_scale").dtype
    if len(shape) != 2 or min(shape) < 1 or dtype not in FLOATS:
        raise aq.FileFormatError(f"expected a matrix with float scales, not {shape} with {dtype}")
    return TensorInfo(name, shape, dtype, arguments.scheme_from(weights, dtype))


def _block_float_info(source: Source, name: str, scheme: aq.Scheme) -> TensorInfo:
    grid = source.stored(f"{name}_scale").shape
    if len(grid) != 2 or min(grid) < 1:
        raise aq.FileFormatError(f"expected a matrix of scales, not shape {grid}")
    shape = grid[0], grid[1] * arguments.READABLE_BLOCK_FLOATS[scheme.preset][2]
    return TensorInfo(name, shape, source.model_dtype, scheme)
