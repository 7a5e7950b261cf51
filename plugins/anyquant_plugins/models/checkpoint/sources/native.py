"""Reading anyquant's own layout, and plain safetensors."""

import math
from typing import cast

from anyquant.common.arrays import Array, namespace
from anyquant.storage import layout
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import SafetensorsFile
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source


def read_native(source: Source) -> Checkpoint | None:
    if source.quantization:
        return None
    arrays = source.arrays
    tensors = {info.name: info for shard in source.shards for info in layout.tensors_in(shard)}

    def read(name: str) -> Array | QuantizedTensor:
        return layout.tensor_from(tensors[name], lambda array: arrays[array].read(array))

    def read_rows(name: str, rows: range) -> Array | QuantizedTensor:
        if tensors[name].scheme is None:
            return arrays[name].read(name, rows)
        return _rows_of(tensors[name], rows, arrays)

    format = "anyquant" if any(info.scheme for info in tensors.values()) else "safetensors"
    size = sum(shard.size for shard in source.shards)
    return Checkpoint(source, format, tensors, read, size, read_rows=read_rows)


def _rows_of(info: TensorInfo, rows: range, arrays: dict[str, SafetensorsFile]) -> QuantizedTensor:
    """Read some rows of a quantized tensor. An array that all rows share is read whole."""
    whole, before, own = (
        layout.array_specs(piece)
        for piece in (info, info.first_rows(rows.start), info.first_rows(len(rows)))
    )

    def read(name: str) -> Array:
        stored = TensorInfo(name, whole[name].shape, whole[name].dtype)
        if math.prod(own[name].shape) == stored.size:
            values = arrays[name].read(name)
        else:
            start, count = (
                stored.rows * specs[name].nbytes // stored.nbytes for specs in (before, own)
            )
            values = arrays[name].read(name, range(start, start + count))
        return namespace(values).reshape(values, own[name].shape)

    return cast(QuantizedTensor, layout.tensor_from(info.first_rows(len(rows)), read))
