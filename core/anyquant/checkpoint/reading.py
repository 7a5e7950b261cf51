"""Getting tensors back out of a checkpoint."""

import dataclasses
import os
from functools import partial
from typing import Any

from anyquant.arrays import Array, DType
from anyquant.checkpoint.output import Output
from anyquant.checkpoint.quantizing import Progress
from anyquant.checkpoint.source import Checkpoint, open_checkpoint
from anyquant.checkpoint.writing import Arrays, start_folder, write_shards
from anyquant.dispatch.selection import check_device, place, use_backend
from anyquant.errors import CheckpointError
from anyquant.storage.layout import array_specs, file_specs
from anyquant.storage.safetensors import write_safetensors
from anyquant.tensor import QuantizedTensor, value_dtype_name


def load(
    path: str | os.PathLike[str], *, backend: str | None = None, device: Any = None
) -> dict[str, QuantizedTensor | Array]:
    """Every tensor of a local file or model folder; as NumPy arrays unless a backend is chosen."""
    checkpoint = open_checkpoint(path, download=False)

    placed = partial(place, device=device)
    with use_backend(backend):
        values = ((name, checkpoint.read(name)) for name in checkpoint.tensors)
        return {
            name: value._map(placed) if isinstance(value, QuantizedTensor) else placed(value)
            for name, value in values
        }


def dequantize_checkpoint(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dtype: str | DType | None = None,
    force: bool = False,
    backend: str | None = None,
    device: Any = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write a quantized checkpoint as plain floats, and return the names that were decoded.

    Those take ``dtype``, by default the one they had; the other tensors are copied.
    """
    wanted = None if dtype is None else value_dtype_name(dtype)
    target = Output.checked(output, force)
    with use_backend(backend):
        check_device(device)
        checkpoint = open_checkpoint(source)
        target.check_apart_from(checkpoint.source.path)
        decoded = [name for name, info in checkpoint.tensors.items() if info.scheme]
        if not decoded:
            raise CheckpointError(f"{checkpoint.source.name} holds no quantized tensors")
        unused = _runtime_scales(checkpoint)
        infos = [
            dataclasses.replace(info, scheme=None, dtype=wanted or info.dtype)
            if info.scheme
            else info
            for info in checkpoint.tensors.values()
            if info.name not in unused
        ]
        done, total = 0, sum(info.size for info in infos)

        def plain(name: str) -> Arrays:
            nonlocal done
            if progress:
                progress(name, done, total)
            value = checkpoint.read(name)
            done += checkpoint.tensors[name].size
            if isinstance(value, QuantizedTensor):
                value = value._map(partial(place, device=device)).dequantize(wanted)
            return [(name, value)]

        groups = (plain(info.name) for info in infos)
        with target.staged() as path:
            if target.as_file:
                arrays = (item for group in groups for item in group)
                write_safetensors(path, file_specs(infos), arrays, {"format": "pt"})
            else:
                start_folder(path, checkpoint)
                write_shards(path, "model", infos, array_specs, groups)
    return decoded


def _runtime_scales(checkpoint: Checkpoint) -> set[str]:
    """The params of activations, for which a float model has no place."""
    inputs = ("input_scale", "input_zero_point", "input_global_scale")
    return {f"{module}.{end}" for module in checkpoint.activations for end in inputs} | {
        f"{module}.{end}" for module in checkpoint.kv_cache for end in ("k_scale", "v_scale")
    }
