"""Saving tensors that are in memory."""

import os
from collections.abc import Mapping
from pathlib import Path

from anyquant.arrays import Array, dtype_name, namespace
from anyquant.errors import DTypeError, naming
from anyquant.storage.layout import TensorInfo, arrays_of, file_metadata, file_specs
from anyquant.storage.safetensors import write_safetensors
from anyquant.storage.staging import staged
from anyquant.tensor import QuantizedTensor


def save(path: str | os.PathLike[str], tensors: Mapping[str, QuantizedTensor | Array]) -> None:
    """Write quantized tensors and plain arrays to one safetensors file.

    A file already at ``path`` is replaced, but only once the new one is complete.
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise DTypeError("save takes a mapping from names to tensors, such as {'weight': q}")
    infos = [tensor_info(name, value) for name, value in tensors.items()]
    specs, metadata = file_specs(infos), file_metadata(infos)
    arrays = (item for name, value in tensors.items() for item in arrays_of(name, value))
    with staged(Path(path)) as new:
        write_safetensors(new, specs, arrays, metadata)


def tensor_info(name: str, value: QuantizedTensor | Array) -> TensorInfo:
    if isinstance(value, QuantizedTensor):
        return TensorInfo(name, value.shape, value.dtype, value.scheme)
    with naming(f"tensor {name!r}"):
        namespace(value)
    return TensorInfo(name, tuple(value.shape), dtype_name(value.dtype))
