"""Saves tensors that are in memory."""

import os
from collections.abc import Mapping
from pathlib import Path

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, dtype_name, namespace
from anyquant.errors import DTypeError, naming
from anyquant.storage.layout import TensorInfo, array_specs, arrays_of, file_metadata, file_specs
from anyquant.storage.safetensors import safetensors_layout
from anyquant.storage.spans import FileLayout, write_file
from anyquant.storage.staging import staged
from anyquant.tensor import QuantizedTensor


def save(
    path: str | os.PathLike[str], tensors: Mapping[str, QuantizedTensor | SupportsArrayAPI]
) -> None:
    """Write quantized tensors and plain arrays to one safetensors file, which ``load`` reads.

    Args:
        path: the file to write. An existing file is replaced only once the new one is complete.
        tensors: a mapping from names to quantized tensors or arrays, from any library or device.

    Raises:
        DTypeError: ``tensors`` is not such a mapping, or safetensors cannot hold a dtype.
        OptionError: a name is reserved or invalid, or two tensors would be stored under one name.
        SchemeError: a scheme uses a custom format that is not registered, or nests too deeply.
        FileAccessError: the file cannot be written.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> weight = aq.quantize(np.ones((8, 64), np.float32), "int4-g32")
        >>> aq.save("layer.safetensors", {"weight": weight, "bias": np.zeros(8, np.float32)})
        >>> aq.load("layer.safetensors")["weight"].scheme
        <Scheme int4-g32>
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise DTypeError("save takes a mapping from names to tensors, such as {'weight': q}")
    infos = [tensor_info(name, value) for name, value in tensors.items()]
    layout = file_layout(infos)
    with staged(Path(path)) as new:
        write_file(new, layout, ((i.name, stored_arrays(i, tensors[i.name])) for i in infos))


def file_layout(infos: list[TensorInfo]) -> FileLayout:
    file_specs(infos)
    return safetensors_layout({i.name: array_specs(i) for i in infos}, file_metadata(infos))


def stored_arrays(info: TensorInfo, value: QuantizedTensor | SupportsArrayAPI) -> list[Array]:
    arrays = dict(arrays_of(info.name, value))
    return [arrays[name] for name in array_specs(info)]


def tensor_info(name: str, value: QuantizedTensor | SupportsArrayAPI) -> TensorInfo:
    if isinstance(value, QuantizedTensor):
        return TensorInfo(name, value.shape, value.dtype, value.scheme)
    with naming(f"tensor {name!r}"):
        namespace(value)
    return TensorInfo(name, tuple(value.shape), dtype_name(value.dtype))
