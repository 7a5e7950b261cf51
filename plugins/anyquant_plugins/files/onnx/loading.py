"""A model file as a light graph, and its tensors' bytes apart from it."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

import anyquant as aq
from anyquant.extend import is_out_of_memory, naming, open_regular
from anyquant_plugins.files.onnx import graphs, validating
from anyquant_plugins.files.onnx.stored import Stored, locate

SMALL_BYTES = 1024  # shape inference needs the values of such tensors within the graph
_WEIGHT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_INITIALIZERS_APART = 4  # the IR version from which an initializer need not be an input
_TORCH_NODE = re.compile(r"/(.+)/(?:MatMul|Gemm|Conv)")


@dataclass(frozen=True)
class Model:
    """Names are unique across subgraphs. An initializer that is marked external is in ``stored``,
    as is every other numeric one."""

    skeleton: ModelProto
    stored: dict[str, Stored]

    @property
    def data_files(self) -> set[Path]:
        return {each.place for each in self.stored.values() if isinstance(each.place, Path)}

    def copy(self) -> "Model":
        return Model(_copied(self.skeleton), dict(self.stored))


def load_model(path: Path) -> Model:
    model = _parsed(path)
    if model.functions:  # so that a weight is seen beside the node that uses it
        model = _inlined(model)
    graph = model.graph
    validating.check_nodes(graph)
    if model.ir_version < _INITIALIZERS_APART:
        model.ir_version = _INITIALIZERS_APART
        for each in graphs.all_graphs(graph):
            drop_inputs(each, {tensor.name for tensor in each.initializer})
    for each in graphs.all_graphs(graph):
        _lift_constants(each)
    graphs.make_names_unique(graph)
    _name_anonymous_weights(graph)

    stored = {}
    for each in graphs.all_graphs(graph):
        for tensor in each.initializer:
            if tensor.data_type != TensorProto.STRING:
                with naming(tensor.name):
                    stored[tensor.name] = locate(tensor, path)
                tensor.CopyFrom(initializer(tensor.name, stored[tensor.name]))
        for tensor in _other_tensors(each):
            if tensor.data_location == TensorProto.EXTERNAL:
                with naming(tensor.name):
                    tensor.CopyFrom(inline(tensor.name, locate(tensor, path)))
    return Model(_copied(model), stored)  # protobuf frees memory only with the whole message


def initializer(name: str, stored: Stored) -> TensorProto:
    """As a skeleton holds it."""
    if stored.nbytes <= SMALL_BYTES:
        return inline(name, stored)
    return external(name, stored, location="#")


def inline(name: str, stored: Stored) -> TensorProto:
    data = stored.read().tobytes()
    return TensorProto(name=name, data_type=stored.data_type, dims=stored.shape, raw_data=data)


def external(name: str, stored: Stored, **entries: object) -> TensorProto:
    tensor = TensorProto(name=name, data_type=stored.data_type, dims=stored.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def drop_inputs(graph: GraphProto, names: Container[str]) -> None:
    graphs.remove(graph.input, lambda value: value.name in names)


def _copied(model: ModelProto) -> ModelProto:
    return ModelProto.FromString(model.SerializeToString())


def _parsed(path: Path) -> ModelProto:
    with open_regular(path) as file:
        data = file.read()
    try:
        model = ModelProto.FromString(data)
    except UnicodeDecodeError:  # from protobuf's pure Python parser
        raise aq.FileFormatError("it holds a name that is not UTF-8") from None
    except DecodeError as error:
        if is_out_of_memory(error):
            raise MemoryError(f"there is not enough memory to parse {path}") from error
        raise aq.FileFormatError("it is truncated, or is not an ONNX model") from None
    # The opsets follow the graph, so a file that is cut between fields lacks them.
    if not (model.ir_version and model.HasField("graph") and model.opset_import):
        raise aq.FileFormatError("it is truncated, or is not an ONNX model: no graph or opset")
    validating.check_text(model)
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
        raise aq.FileFormatError(f"its functions cannot be inlined: {error}") from None


def _lift_constants(graph: GraphProto) -> None:
    """Constant nodes that may hold weights become initializers."""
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
    """Torch's "onnx::MatMul_862" takes its layer's name, which patterns can select."""
    anonymous = {tensor.name for tensor in graph.initializer if tensor.name.startswith("onnx::")}
    anonymous -= {value.name for value in chain(graph.input, graph.output)}
    names, renamed = graphs.Names(graph), {}
    for node in graphs.all_nodes(graph):
        layer = _TORCH_NODE.fullmatch(node.name)
        if layer and node.input[1:] and node.input[1] in anonymous:
            anonymous.remove(node.input[1])
            renamed[node.input[1]] = names.fresh(f"{layer[1].replace('/', '.')}.weight")
    graphs.rename(graph, renamed)


def _other_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    sparse = list(graph.sparse_initializer)
    for attribute in (each for node in graph.node for each in node.attribute):
        yield from (attribute.t, *attribute.tensors)
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)
