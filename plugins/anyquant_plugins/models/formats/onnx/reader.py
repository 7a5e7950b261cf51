"""Reads the initializers of an ONNX model as a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnx import NodeProto

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.onnx import forms, graphs, kernels
from anyquant_plugins.models.formats.onnx.load import Model, load_model
from anyquant_plugins.models.formats.onnx.stored import TensorData, bits_of, numpy_dtype
from anyquant_plugins.models.formats.onnx.uses import Readers, Use, role_of

_KERNELS = {
    f"{kernels.DOMAIN}.{kernel.name}": kernel
    for kernel in (*kernels.KERNELS.values(), kernels.PRODUCT)
}


@dataclass(frozen=True)
class OnnxCheckpoint(Checkpoint):
    """A checkpoint that also holds the ONNX model and the uses of each tensor."""

    path: Path = field(kw_only=True)  # This stays when an output borrows its source's side files.
    model: Model = field(kw_only=True)
    uses: dict[str, list[Use]] = field(kw_only=True)


def read_checkpoint(source: Source) -> OnnxCheckpoint:
    with naming(source.name):
        model = load_model(source.path)
    stored = model.stored
    tensors = {
        name: TensorInfo(name, tensor.shape, numpy_dtype(tensor.data_type).name)
        for name, tensor in stored.items()
        if bits_of(tensor.data_type) in (8, 16, 32, 64)
    }
    parts: dict[str, list[TensorData]] = {}
    for info, names, data in _quantized(model):
        tensors[info.name], parts[info.name] = info, data
        for name in names[1:]:
            tensors.pop(name, None)
    tensors = {name: tensors[name] for name in stored if name in tensors}

    def read(name: str) -> Array | aq.QuantizedTensor:
        if name not in parts:
            return stored[name].array()
        with naming(f"{source.name}: {name}"):
            return forms.tensor_from(tensors[name], parts[name])

    readers = Readers(model.skeleton.graph)
    uses = {name: list(readers.uses(name, info.shape)) for name, info in tensors.items()}
    return OnnxCheckpoint(
        source,
        "onnx",
        tensors,
        read,
        sum(path.stat().st_size for path in {source.path, *model.data_files}),
        read_rows=None if parts else lambda name, rows: stored[name].rows(rows),
        roles={name: role_of(info, uses[name]) for name, info in tensors.items()},
        parts=tuple(model.data_files),
        path=source.path,
        model=model,
        uses=uses,
    )


def _quantized(model: Model) -> Iterator[tuple[TensorInfo, list[str], list[TensorData]]]:
    """Yield each quantized initializer, with the names and data of its codes and parameters.

    These are the initializers that DequantizeLinear reads, directly or through a Gather of rows,
    and those that ONNX Runtime's own quantized operators read.
    """
    nodes = list(graphs.all_nodes(model.skeleton.graph))
    tables, transposes = {}, {}
    for node in nodes:
        kind = graphs.operator(node)
        if kind == "Gather" and graphs.attribute(node, "axis", 0) == 0:
            tables[node.output[0]] = node.input[0]
        elif kind == "Transpose" and graphs.attribute(node, "perm", None) == [0, 2, 1]:
            transposes[node.output[0]] = node.input[0]
    for node in nodes:
        names = [tables.get(name, name) for name in node.input if name]
        if node.op_type == "DequantizeLinear" and (parts := _parts(model, names)):
            axis, size = graphs.attribute(node, "axis", 1), graphs.attribute(node, "block_size", 0)
            if info := forms.info_from(names[0], parts, axis, size):
                yield info, names, parts
        elif kernel := _KERNELS.get(graphs.operator(node)):
            yield from _in_kernel(model, node, kernel, transposes)


def _parts(model: Model, names: list[str]) -> list[TensorData] | None:
    parts = [model.stored[name] for name in names if name in model.stored]
    return parts if len(parts) == len(names) > 1 else None


def _in_kernel(
    model: Model, node: NodeProto, kernel: kernels.Kernel, transposes: dict[str, str]
) -> Iterator[tuple[TensorInfo, list[str], list[TensorData]]]:
    for positions in kernel.weights.values():
        names = [name for at in positions for name in node.input[at : at + 1] if name]
        # Codes that DynamicQuantizeLSTM reads without a Transpose are stored as (in, out).
        by_rows = kernel is kernels.EXPERTS
        if kernel is kernels.LSTM and names and names[0] in transposes:
            by_rows, names[0] = True, transposes[names[0]]
        parts = _parts(model, names)
        if parts and kernel is kernels.EXPERTS:
            parts = forms.from_bytes(parts, _expert_bits(node))
        if not parts or len(shape := parts[0].shape) < 2:
            continue
        axis = -1 if by_rows else -2
        size = graphs.attribute(node, "block_size", 0) if kernel is kernels.EXPERTS else 0
        size = size or (shape[axis] if parts[1].shape else 0)
        if info := forms.info_from(names[0], parts, axis, size):
            yield info, names, parts


def _expert_bits(node: NodeProto) -> int:
    """Return the width of QMoE's codes, or 0 unless they are plain integers of one width."""
    known = (*kernels.EXPERTS.attributes, "block_size", "expert_weight_bits", "accuracy_level")
    plain = all(attribute.name in known for attribute in node.attribute)
    return int(graphs.attribute(node, "expert_weight_bits", 4)) if plain else 0
