"""Loads an ONNX file as a small graph, with the bytes of its tensors kept separately."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import onnx.inliner
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

import anyquant as aq
from anyquant.errors import is_out_of_memory, naming
from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.formats.onnx import graphs, validation
from anyquant_plugins.models.formats.onnx.stored import TensorData, locate

SMALL_BYTES = 1024  # Tensors up to this size stay in the graph, as shape inference reads them.
_WEIGHT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_INITIALIZERS_APART = 4  # From this IR version on, an initializer need not be a graph input.
_TORCH_NODE = re.compile(r"/(.+)/(MatMul|Gemm|Conv|ConvTranspose|LSTM|GRU|RNN)")
_RECURRENT = ("LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class Model:
    """An ONNX model whose value names are unique across its subgraphs.

    ``stored`` has the bytes of every numeric initializer. ``skeleton`` has the graph, in which the
    large initializers are only placeholders that are marked as external.
    """

    skeleton: ModelProto
    stored: dict[str, TensorData]

    @property
    def data_files(self) -> set[Path]:
        return {data.place for data in self.stored.values() if isinstance(data.place, Path)}

    @property
    def inputs(self) -> dict[str, ValueInfoProto]:
        """The graph's inputs that have no initializer, and so must be given."""
        return {v.name: v for v in self.skeleton.graph.input if v.name not in self.stored}

    def copy(self) -> "Model":
        return Model(_copied(self.skeleton), dict(self.stored))

    def store(self, name: str, values: ArrayLike, data_type: int = TensorProto.FLOAT) -> str:
        """Add or replace an initializer of the outermost graph, and return its name."""
        graph = self.skeleton.graph
        if name in self.stored:
            graphs.remove(graph.initializer, lambda tensor: tensor.name == name)
            graphs.remove(graph.value_info, lambda value: value.name == name)
        self.stored[name] = TensorData.of(values, data_type)
        graph.initializer.append(_initializer(name, self.stored[name]))
        return name


def load_model(path: Path) -> Model:
    model = _parsed(path)
    if model.functions:  # Inlining shows which operator uses each weight.
        model = _inlined(model)
    graph = model.graph
    validation.check_nodes(graph)
    for scope in graphs.all_graphs(graph):
        if model.ir_version < _INITIALIZERS_APART:
            drop_inputs(scope, {tensor.name for tensor in scope.initializer})
        _lift_constants(scope)
    model.ir_version = max(model.ir_version, _INITIALIZERS_APART)
    graphs.make_names_unique(graph)
    _name_anonymous_weights(graph)

    stored = {}
    for scope in graphs.all_graphs(graph):
        for tensor in scope.initializer:
            if tensor.data_type != TensorProto.STRING:
                with naming(tensor.name):
                    stored[tensor.name] = locate(tensor, path)
                tensor.CopyFrom(_initializer(tensor.name, stored[tensor.name]))
        for tensor in _other_tensors(scope):
            if tensor.data_location == TensorProto.EXTERNAL:
                with naming(tensor.name):
                    tensor.CopyFrom(inline(tensor.name, locate(tensor, path)))
    # Protobuf frees memory only with the whole message, so the copy releases the tensors' bytes.
    return Model(_copied(model), stored)


def _initializer(name: str, stored: TensorData) -> TensorProto:
    """Return the initializer for a skeleton: the data if it is small, or else a placeholder."""
    if stored.nbytes <= SMALL_BYTES:
        return inline(name, stored)
    return external(name, stored, location="#")


def inline(name: str, stored: TensorData) -> TensorProto:
    data = stored.read().tobytes()
    return TensorProto(name=name, data_type=stored.data_type, dims=stored.shape, raw_data=data)


def external(name: str, stored: TensorData, **entries: object) -> TensorProto:
    tensor = TensorProto(name=name, data_type=stored.data_type, dims=stored.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def drop_inputs(graph: GraphProto, names: Container[str]) -> None:
    graphs.remove(graph.input, lambda value: value.name in names)


def _copied(model: ModelProto) -> ModelProto:
    copy: ModelProto = ModelProto.FromString(model.SerializeToString())
    return copy


def _parsed(path: Path) -> ModelProto:
    with open_regular(path) as file:
        data = file.read()
    try:
        model: ModelProto = ModelProto.FromString(data)
    except UnicodeDecodeError:  # Only protobuf's pure Python parser raises this.
        raise aq.FileFormatError("the model holds a name that is not UTF-8") from None
    except DecodeError as error:
        if is_out_of_memory(error):
            raise MemoryError(f"there is not enough memory to parse {path}") from error
        raise aq.FileFormatError("the file is truncated, or is not an ONNX model") from None
    # The opsets follow the graph, so a file that is cut between fields lacks them.
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise aq.FileFormatError(
            "the file is truncated, or is not an ONNX model: it has no graph or opset"
        )
    validation.check_text(model)
    return model


def _inlined(model: ModelProto) -> ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model, convert_version=True)
    except (
        RuntimeError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    ) as error:
        raise aq.FileFormatError(f"the model's functions cannot be inlined: {error}") from None


def _lift_constants(graph: GraphProto) -> None:
    """Turn the Constant nodes that may hold weights into initializers."""
    outputs, lifted = {value.name for value in graph.output}, set()
    for node in graph.node:
        if graphs.operator(node) != "Constant" or node.output[0] in outputs:
            continue
        value = graphs.attribute(node, "value", TensorProto())
        if len(value.dims) > 1 and value.data_type in _WEIGHT_TYPES:
            graph.initializer.append(value)
            graph.initializer[-1].name = node.output[0]
            lifted.add(node.output[0])
    graphs.remove(graph.node, lambda node: not lifted.isdisjoint(node.output))


def _name_anonymous_weights(graph: GraphProto) -> None:
    """Rename weights such as Torch's "onnx::MatMul_862" after their layers, for name patterns."""
    anonymous = {tensor.name for tensor in graph.initializer if tensor.name.startswith("onnx::")}
    anonymous -= {value.name for value in chain(graph.input, graph.output)}
    names, renamed = graphs.Names(graph), {}
    for node in graphs.all_nodes(graph):
        layer = _TORCH_NODE.fullmatch(node.name)
        if layer is None:
            continue
        suffixes = ("weight_ih", "weight_hh") if layer[2] in _RECURRENT else ("weight",)
        for name, suffix in zip(node.input[1:], suffixes, strict=False):
            if name in anonymous:
                anonymous.remove(name)
                renamed[name] = names.fresh(f"{layer[1].replace('/', '.')}.{suffix}")
    graphs.rename(graph, renamed)


def _other_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    """Yield the graph's tensors that are in attributes or sparse initializers."""
    sparse = list(graph.sparse_initializer)
    for attribute in (field for node in graph.node for field in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
