"""Saves tensors that are in memory."""

import json
import os
from collections.abc import Mapping
from typing import Any

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, dtype_name, namespace
from anyquant.common.text_files import user_path
from anyquant.errors import DTypeError, naming
from anyquant.storage.atomic_files import staged
from anyquant.storage.layout import TensorInfo, array_specs, arrays_of, file_metadata, file_specs
from anyquant.storage.safetensors import safetensors_layout
from anyquant.storage.spans import FileLayout, write_file
from anyquant.storage.trees import TREE_KEY, leaves_of, node_of, outline_of
from anyquant.tensor import QuantizedTensor


def save(path: str | os.PathLike[str], tensors: Any) -> None:
    """Write quantized tensors and plain arrays to one safetensors file, which ``load`` reads.

    Args:
        path: the file to write. An existing file is replaced only once the new one is complete.
        tensors: a mapping from names to quantized tensors or arrays, from any library or device.
            It may also be a tree of them, as in ``quantize_tree``, which ``load_tree`` reads.

    Raises:
        DTypeError: ``tensors`` is not such a mapping or tree, or safetensors cannot hold a dtype.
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
    if node_of(tensors) is None:
        raise DTypeError("save takes a mapping from names to tensors, such as {'weight': q}")
    leaves, outline = leaves_of(tensors), outline_of(tensors)
    infos = [tensor_info(name, value) for name, value in leaves.items()]
    flat = outline == {"keys": list(leaves), "dict": [True] * len(leaves)}
    layout = file_layout(infos, {} if flat else {TREE_KEY: json.dumps(outline)})
    with staged(user_path(path)) as new:
        write_file(new, layout, ((i.name, stored_arrays(i, leaves[i.name])) for i in infos))


def file_layout(infos: list[TensorInfo], more: Mapping[str, str] | None = None) -> FileLayout:
    file_specs(infos)  # This raises if two tensors would be stored under one name.
    metadata = {**file_metadata(infos), **(more or {})}
    return safetensors_layout({i.name: array_specs(i) for i in infos}, metadata)


def stored_arrays(info: TensorInfo, value: QuantizedTensor | SupportsArrayAPI) -> list[Array]:
    arrays = dict(arrays_of(info.name, value))
    return [arrays[name] for name in array_specs(info)]


def tensor_info(name: str, value: QuantizedTensor | SupportsArrayAPI) -> TensorInfo:
    with naming(f"tensor {name!r}"):
        if isinstance(value, QuantizedTensor):
            value._check_before_use()
            return TensorInfo(name, value.shape, value.dtype, value.scheme)
        namespace(value)  # This raises unless the value is an array.
    return TensorInfo(name, tuple(value.shape), dtype_name(value.dtype))
