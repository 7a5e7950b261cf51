"""Loading a checkpoint's tensors, and writing a quantized checkpoint back as floats."""

import os
from typing import Any

from anyquant.common.arrays import DType
from anyquant.dispatch.lookup import check_device, use_backend
from anyquant.errors import CheckpointError, OptionError, warn_of
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import value_dtype_name
from anyquant_plugins.models.checkpoint.compute.data_free import DataFree
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.exporters.exporter import Tensors
from anyquant_plugins.models.checkpoint.exporters.native import FloatExporter
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.checkpoint.output.writer import Writer
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.opening import as_model_if_known, open_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import (
    find_source,
    left_out_notices,
    read_source,
)
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales


def read_tensors(path: str | os.PathLike[str]) -> Tensors:
    """Read a local checkpoint of any format, for ``aq.load``."""
    checkpoint = read_source(find_source(path, download=False))
    return ((name, checkpoint.read(name)) for name in checkpoint.tensors)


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
    """Write a quantized checkpoint as plain floats. Unquantized tensors are copied.

    Args:
        source: a model folder, a file in a readable format, or a Hub id.
        output: a folder, or a file if it ends in ``.safetensors``. It appears only once it is
            complete. Repeating the call resumes an interrupted run.
        revision: the branch, tag or commit of a source that is not a local path.
        dtype: the dtype of the dequantized tensors. By default each gets its original dtype.
        force: whether to replace an existing output, or an unfinished run with other options.
        backend: the backend to compute with.
        device: the device to compute on. Without a backend, it chooses one that has it.
        progress: a function that is called repeatedly with a tensor's name, the amount of work done
            and the total amount.

    Returns:
        The names of the tensors that were dequantized.

    Raises:
        SourceNotFoundError: the source does not exist.
        FileFormatError: the source is damaged, or is in a format that cannot be read.
        CheckpointError: the source holds no quantized tensors.
        DTypeError: ``dtype`` is not a float dtype.
        OptionError: the output's suffix names another format, or the output overlaps the source.
        OutputExistsError: the output exists, and ``force`` is not set.
        FileAccessError: a read or a write failed, or the disk has too little space.
        BackendError: the backend or the device is not available.

    Examples:
        >>> import anyquant as aq
        >>> import numpy as np
        >>> q = aq.quantize(np.ones((8, 64), np.float32), "int4-g32")
        >>> aq.save("int4.safetensors", {"weight": q})
        >>> aq.dequantize_checkpoint("int4.safetensors", "float.safetensors", dtype="float16")
        ['weight']
        >>> aq.load("float.safetensors")["weight"].dtype
        dtype('float16')
    """
    wanted = None if dtype is None else value_dtype_name(dtype)
    target = Output.of(output, force)
    if registry().find("exporters", target.path.suffix[1:]):
        raise OptionError(f"floats are written as a folder or a .safetensors file, not {output}")
    target.check()
    with use_backend(backend):
        check_device(device)
        checkpoint = open_checkpoint(source, revision=revision)
        target.check_apart_from(checkpoint.source)
        target = target.sparing(checkpoint)
        if not target.as_file:
            checkpoint = as_model_if_known(checkpoint)
        decoded = {name: i.scheme for name, i in checkpoint.tensors.items() if i.scheme}
        if not decoded:
            raise CheckpointError(f"{checkpoint.source.name} holds no quantized tensors")
        unused = runtime_scales(checkpoint)
        infos = [
            TensorInfo(name, info.original_shape, (name in decoded and wanted) or info.dtype)
            for name, info in checkpoint.tensors.items()
            if name not in unused
        ]
        plan = Plan(checkpoint, next(iter(decoded.values())), None, infos, {}, {}, [])
        with Workspace(target, checkpoint.source, {"dtype": wanted}).entered() as workspace:
            writer = Writer(plan, FloatExporter(), workspace)
            writer.check_room()
            writer.write(DataFree(plan, None, {}, device), progress)
            notices = [] if target.as_file else left_out_notices(checkpoint.source)
            notices = [*checkpoint.notices, *notices, *workspace.publish()]
    warn_of(notices)
    return list(decoded)
