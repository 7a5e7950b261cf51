"""Reads the tensors of a file, or a tree that ``save`` wrote."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from anyquant.common.options import check_flag, keywords
from anyquant.common.text_files import user_path
from anyquant.dispatch.lookup import place, use_backend
from anyquant.errors import FileFormatError, OptionError, ShapeError, SourceNotFoundError, naming
from anyquant.registry.entries import registry
from anyquant.storage.json_text import parse_object
from anyquant.storage.layout import tensor_from, tensors_in
from anyquant.storage.safetensors import SafetensorsFile
from anyquant.storage.trees import TREE_KEY, from_outline, leaves_of, map_leaves
from anyquant.tensor import QuantizedTensor


def load(
    path: str | os.PathLike[str],
    *,
    mmap: bool = False,
    backend: str | None = None,
    device: Any = None,
) -> dict[str, Any]:
    """Read every tensor of a local file or model folder into memory.

    Args:
        path: a model folder, or a file in a readable format, such as one from ``save``.
        mmap: whether to map a safetensors file, or a folder from ``append``, instead of reading it.
            Only NumPy and Torch on the CPU use the map without a copy. Changing an array does not
            change the file, and nothing may truncate the file while it is in use.
        backend: the backend whose arrays are returned. By default they are NumPy arrays.
        device: the device to put the arrays on. Without a backend, it chooses one that has it.

    Returns:
        The tensors by name. Each quantized one is a ``QuantizedTensor``, and the rest are arrays.

    Raises:
        SourceNotFoundError: the path does not exist, or the folder lacks a weight file.
        FileFormatError: a file is damaged, or is in a format that cannot be read.
        FileAccessError: a file cannot be opened.
        BackendError: the backend or the device is not available.

    Examples:
        >>> import anyquant as aq
        >>> import numpy as np
        >>> q = aq.quantize(np.ones((8, 64), np.float32), "int4-g32")
        >>> aq.save("weights.safetensors", {"weight": q})
        >>> weight = aq.load("weights.safetensors")["weight"]
        >>> str(weight.scheme), weight.dequantize().shape
        ('int4-g32', (8, 64))
    """
    check_flag("mmap", mmap)
    tensors = _mapped_tensors(path) if mmap else registry().ask("tensor_files", path)
    with use_backend(backend):
        return {name: _placed(value, device) for name, value in tensors}


def _mapped_tensors(path: str | os.PathLike[str]) -> Any:
    """Ask only the readers that take ``mmap``. The last, ``read_tensors``, answers or raises."""
    readers = (entry.value for entry in reversed(registry().entries("tensor_files")))
    answers = (read(path, mmap=True) for read in readers if "mmap" in (keywords(read) or ()))
    return next(answer for answer in answers if answer is not None)


def read_tensors(path: str | os.PathLike[str], *, mmap: bool = False) -> Iterator[tuple[str, Any]]:
    """Read a safetensors file. Plugins read folders and other formats."""
    if not os.path.lexists(path := user_path(path)):
        raise SourceNotFoundError(f"{path} does not exist")
    if mmap and path.is_dir():
        raise OptionError(f"{path} is no folder from append; map one of its files, or drop mmap")
    file = SafetensorsFile(path)
    read = file.mapped() if mmap else file.read
    return ((info.name, tensor_from(info, read)) for info in tensors_in(file))


def _placed(value: Any, device: Any) -> Any:
    placed = partial(place, device=device)
    return value._map(placed) if isinstance(value, QuantizedTensor) else placed(value)


def load_tree(
    path: str | os.PathLike[str],
    like: Any = None,
    *,
    backend: str | None = None,
    device: Any = None,
) -> Any:
    """Read a tree that ``save`` wrote. ``load`` reads the same tensors as one dict of paths.

    Args:
        path: the file.
        like: a tree with the same paths and shapes, quantized or not, whose containers the result
            gets. Without it, containers other than dicts, lists and tuples come back as dicts.
        backend: the backend whose arrays are returned. By default they are NumPy arrays.
        device: the device to put the arrays on. Without a backend, it chooses one that has it.

    Returns:
        The tree, whose leaves are quantized tensors and arrays.

    Raises:
        SourceNotFoundError: the file does not exist.
        FileFormatError: the file is damaged, or is no safetensors file.
        ShapeError: ``like`` has other paths or shapes than the file.
        BackendError: the backend or the device is not available.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> tree = aq.quantize_tree({"layers": [np.ones((8, 64), np.float32)]}, "int4-g32")
        >>> aq.save("tree.safetensors", tree)
        >>> aq.load_tree("tree.safetensors")["layers"][0].scheme
        <Scheme int4-g32>
    """
    file = SafetensorsFile(user_path(path))
    infos = {info.name: info for info in tensors_in(file)}
    with naming(os.fspath(path)):
        tree = _stored_tree(file, list(infos)) if like is None else like
        leaves = leaves_of(tree)
        if odd := sorted(leaves.keys() ^ infos.keys()):
            error = FileFormatError if like is None else ShapeError
            raise error(f"only the {'tree' if odd[0] in leaves else 'file'} has {odd[0]!r}")
        for name, leaf in leaves.items():
            if (shape := tuple(getattr(leaf, "shape", infos[name].shape))) != infos[name].shape:
                raise ShapeError(f"{name} has shape {infos[name].shape}, but {shape} in the tree")

    def read(name: str, leaf: Any) -> Any:
        return None if leaf is None else _placed(tensor_from(infos[name], file.read), device)

    with use_backend(backend):
        return map_leaves(read, tree)


def _stored_tree(file: SafetensorsFile, names: list[str]) -> Any:
    if TREE_KEY not in file.metadata:
        return dict.fromkeys(names, True)
    return from_outline(parse_object(file.metadata[TREE_KEY], "its tree"))
