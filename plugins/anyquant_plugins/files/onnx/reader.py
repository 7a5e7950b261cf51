"""Reads the initializers of an ONNX model as a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import anyquant as aq
from anyquant.extend import Array, Checkpoint, Source, TensorInfo, naming
from anyquant_plugins.files.onnx import forms, graphs
from anyquant_plugins.files.onnx.loading import Model, load_model
from anyquant_plugins.files.onnx.stored import Stored, bits_of, numpy_dtype
from anyquant_plugins.files.onnx.uses import Readers, Use, role_of


@dataclass(frozen=True)
class OnnxCheckpoint(Checkpoint):
    """A checkpoint that also holds the ONNX model and the uses of each tensor."""

    model: Model = field(kw_only=True)
    uses: dict[str, list[Use]] = field(kw_only=True)


def read_checkpoint(source: Source) -> OnnxCheckpoint:
    with naming(source.name):
        model = load_model(source.path)
    stored = model.stored
    tensors = {
        name: TensorInfo(name, each.shape, numpy_dtype(each.data_type).name)
        for name, each in stored.items()
        if bits_of(each.data_type) in (8, 16, 32, 64)
    }
    parts: dict[str, list[Stored]] = {}
    for info, names in _quantized(model):
        tensors[info.name], parts[info.name] = info, [stored[name] for name in names]
        for name in names[1:]:
            tensors.pop(name, None)
    tensors = {name: tensors[name] for name in stored if name in tensors}

    def read(name: str) -> Array | aq.QuantizedTensor:
        if name not in parts:
            return stored[name].array()
        with naming(f"{source.name}: {name}"):
            return forms.tensor_from(tensors[name], parts[name])

    def read_rows(name: str, rows: range) -> Array | aq.QuantizedTensor:
        return stored[name].rows(rows)

    readers = Readers(model.skeleton.graph)
    uses = {name: list(readers.uses(name, len(info.shape))) for name, info in tensors.items()}
    return OnnxCheckpoint(
        source,
        "onnx",
        tensors,
        read,
        sum(path.stat().st_size for path in {source.path, *model.data_files}),
        read_rows=None if parts else read_rows,
        roles={name: role_of(info, uses[name]) for name, info in tensors.items()},
        model=model,
        uses=uses,
    )


def _quantized(model: Model) -> Iterator[tuple[TensorInfo, list[str]]]:
    """Yield each quantized initializer, with the names of its codes, scale and zero point.

    These are the initializers that DequantizeLinear reads, directly or through a Gather of rows.
    """
    nodes = list(graphs.all_nodes(model.skeleton.graph))
    tables = {
        node.output[0]: node.input[0]
        for node in nodes
        if graphs.operator(node) == "Gather" and graphs.attribute(node, "axis", 0) == 0
    }
    for node in nodes:
        names = [tables.get(name, name) for name in node.input if name]
        if node.op_type == "DequantizeLinear" and names[1:] and set(names) <= model.stored.keys():
            axis, size = graphs.attribute(node, "axis", 1), graphs.attribute(node, "block_size", 0)
            if info := forms.info_from(names[0], [model.stored[n] for n in names], axis, size):
                yield info, names
