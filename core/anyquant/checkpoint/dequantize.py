"""Getting tensors back out of a checkpoint."""

import os
from functools import partial
from typing import Any

from anyquant.checkpoint.compute.data_free import DataFree
from anyquant.checkpoint.compute.pipeline import Progress
from anyquant.checkpoint.exporters.native import FloatExporter
from anyquant.checkpoint.output.target import Output
from anyquant.checkpoint.output.workspace import Workspace
from anyquant.checkpoint.output.writer import Writer
from anyquant.checkpoint.plan.plan import Plan
from anyquant.checkpoint.sources.source import open_checkpoint
from anyquant.checkpoint.sources.static_scales import runtime_scales
from anyquant.common.arrays import Array, DType
from anyquant.dispatch.selection import check_device, place, use_backend
from anyquant.errors import CheckpointError, OptionError, warn_of
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo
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
    revision: str | None = None,
    dtype: str | DType | None = None,
    force: bool = False,
    backend: str | None = None,
    device: Any = None,
    progress: Progress | None = None,
) -> list[str]:
    """Write a quantized checkpoint as plain floats, and return the names that were decoded.

    Those take ``dtype``, by default the one they had; the other tensors are copied. ``revision`` is
    the branch, tag or commit of a source that is not a local path.
    """
    wanted = None if dtype is None else value_dtype_name(dtype)
    target = Output.of(output, force)
    if registry().find("exporters", target.path.suffix[1:]):
        raise OptionError(f"floats are written as a folder or a .safetensors file, not {output}")
    target.check()
    with use_backend(backend):
        check_device(device)
        checkpoint = open_checkpoint(source, revision=revision)
        target.check_apart_from(checkpoint.source.path)
        decoded = {name: i.scheme for name, i in checkpoint.tensors.items() if i.scheme}
        if not decoded:
            raise CheckpointError(f"{checkpoint.source.name} holds no quantized tensors")
        unused = runtime_scales(checkpoint)
        infos = [
            TensorInfo(name, info.shape, (name in decoded and wanted) or info.dtype)
            for name, info in checkpoint.tensors.items()
            if name not in unused
        ]
        plan = Plan(checkpoint, next(iter(decoded.values())), None, infos, {}, {}, [])
        with Workspace(target, checkpoint.source, {"dtype": wanted}).entered() as workspace:
            writer = Writer(plan, FloatExporter(), workspace)
            writer.check_room()
            writer.write(DataFree(plan, None, {}, device), progress)
            notices = workspace.publish()
    warn_of(notices)
    return list(decoded)
