"""Replaces weights by their codes, and adds a DequantizeLinear before each node that reads them."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto

import anyquant as aq
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.onnx import forms, graphs, kernels, operators
from anyquant_plugins.models.formats.onnx.load import drop_inputs, external
from anyquant_plugins.models.formats.onnx.stored import TensorData
from anyquant_plugins.models.policy.layers import Role

# Each of these inputs of EmbedLayerNormalization is a table, and maps to the input with its ids.
_IDS_OF_TABLE = {2: 0, 4: 1}


class GraphWeight(NamedTuple):
    """How one quantized weight is stored in the graph."""

    info: TensorInfo
    scheme: aq.Scheme
    form: forms.Form
    gathers_codes: bool  # Whether Gather reads the codes, so that only its rows are dequantized.
    parts: list[str]  # The names of the codes, the scale and any zero point.
    kernel: kernels.Kernel | None  # The operator that reads the codes, in place of a decoder.

    def stored(self, q: aq.QuantizedTensor) -> Iterator[tuple[str, TensorData]]:
        assert q.params is not None
        # anyquant and ONNX both pack codes in C order, lowest bits first.
        codes = TensorData(forms.element_type(self.scheme), q.shape, q.data.tobytes())
        params = forms.stored_params(q.params, self.scheme, self.form.grid, self.info.dtype)
        if self.kernel is kernels.EXPERTS:
            signed = self.scheme.element.min < 0
            codes = forms.as_bytes(codes, signed)
            params[1:] = [forms.as_bytes(params[1], signed)] if self.parts[2:] else []
        return zip(self.parts, [codes, *params], strict=False)


def plan_weights(plan: Plan, graph: GraphProto, names: graphs.Names) -> dict[str, GraphWeight]:
    replaced = dict(kernels.choose(graph, plan))
    return {
        info.name: plan_weight(info, plan.roles[info.name], replaced.get(info.name), names)
        for info in plan.quantized
    }


def plan_weight(
    info: TensorInfo, role: Role, kernel: kernels.Kernel | None, names: graphs.Names
) -> GraphWeight:
    scheme = info.scheme
    assert scheme is not None
    # Gather takes neither 4-bit integers nor FP8.
    whole_bytes = isinstance(scheme.element, aq.Int) and scheme.element.bits >= 8
    by_rows = scheme.per_tensor or scheme.block_shape(info.shape)[0] == 1
    gathers = role is Role.EMBEDDING and whole_bytes and by_rows
    with naming(info.name):
        form = forms.form_of(scheme, info.shape, gathers)
    if kernel and "block_size" in form.attributes:  # The kernels have no axis for one group.
        form = forms.Form(info.shape[:-1] if scheme.block == (None,) else form.grid, {})
    parts = [info.name, names.fresh(f"{info.name}_scale")]
    # Some of ONNX Runtime's optimizations need a per-channel zero point even if it is zero.
    spelled_out = whole_bytes and "block_size" not in form.attributes
    spelled_out &= kernel not in (kernels.EXPERTS, kernels.PRODUCT)
    if scheme.asymmetric or scheme.zero_point or spelled_out:
        parts.append(names.fresh(f"{info.name}_zero_point"))
    return GraphWeight(info, scheme, form, gathers, parts, kernel)


def decode_weights(graph: GraphProto, weights: dict[str, GraphWeight], names: graphs.Names) -> None:
    """Give each reader of a weight its own DequantizeLinear, so that a runtime can fuse them."""
    for scope in graphs.all_graphs(graph):
        drop_inputs(scope, weights)
        graphs.remove(scope.value_info, lambda value: value.name in weights)
        own = _owned(scope, weights)
        _declare(scope, weights)
        added: dict[int, list[NodeProto]] = {}
        for position, node in enumerate(scope.node):
            before, after = added.setdefault(position, []), added.setdefault(position + 1, [])
            # ONNX Runtime fails to fuse a weight from an outer graph, so that graph decodes it.
            for name in sorted(own & graphs.read_inside(node)):
                before.append(_decoder(weights[name], weights[name].parts, names))
                for inner in graphs.inner_graphs(node):
                    graphs.rename(inner, {name: before[-1].output[0]})
            if graphs.operator(node) == operators.EMBED_AND_NORMALIZE:
                before += _look_up_first(node, weights, names)
            table = weights.get(node.input[0]) if graphs.operator(node) == "Gather" else None
            if table and table.gathers_codes:
                after += _decode_rows(node, table, names)
                continue
            for index, name in enumerate(node.input):
                if name in weights and not weights[name].kernel:
                    before.append(_decoder(weights[name], weights[name].parts, names))
                    node.input[index] = before[-1].output[0]
        graphs.insert(scope, added)


def use_kernels(graph: GraphProto, weights: dict[str, GraphWeight], names: graphs.Names) -> None:
    """Replace the nodes whose weights have a kernel. Their activations must be rounded already."""
    decoders = {n.output[0]: n for n in graph.node if graphs.operator(n) == "DequantizeLinear"}
    parts = {name: list(node.input) for name, node in decoders.items()}
    parts |= {name: weight.parts for name, weight in weights.items()}
    added = {}
    for position, node in enumerate(graph.node):
        weight = next((weights[name] for name in node.input if name in weights), None)
        if weight and weight.kernel and weight.kernel is not kernels.PRODUCT:
            added[position] = kernels.replace(node, weight.kernel, weight.scheme, parts, names)
    graphs.insert(graph, added)
    read = {name for node in graphs.all_nodes(graph) for name in node.input}
    unread = decoders.keys() - read - {value.name for value in graph.output}
    graphs.remove(graph.node, lambda node: not unread.isdisjoint(node.output))


def captured(graph: GraphProto, weights: dict[str, GraphWeight]) -> list[str]:
    """Return the weights that a subgraph reads from an enclosing graph."""
    outer = []
    for scope in graphs.all_graphs(graph):
        own = _owned(scope, weights)
        outer += [name for node in scope.node for name in sorted(own & graphs.read_inside(node))]
    return list(dict.fromkeys(outer))


def _owned(graph: GraphProto, weights: dict[str, GraphWeight]) -> set[str]:
    return {tensor.name for tensor in graph.initializer if tensor.name in weights}


def _declare(graph: GraphProto, weights: dict[str, GraphWeight]) -> None:
    """Replace each weight's initializer by placeholders for its codes, scale and zero point."""
    for tensor in [tensor for tensor in graph.initializer if tensor.name in weights]:
        info, scheme, form, _, parts, _ = weights[tensor.name]
        kind, scale = forms.element_type(scheme), forms.FLOAT_TYPES[info.dtype]
        layouts = [(kind, info.shape), (scale, form.grid), (kind, form.grid)]
        codes, *params = (
            external(name, TensorData(*layout, b""))
            for name, layout in zip(parts, layouts, strict=False)
        )
        tensor.CopyFrom(codes)
        graph.initializer.extend(params)


def _decoder(weight: GraphWeight, inputs: list[str], names: graphs.Names) -> NodeProto:
    output = f"{weight.info.name}_dequantized"
    return names.node("DequantizeLinear", inputs, output, **weight.form.attributes)


def _decode_rows(gather: NodeProto, table: GraphWeight, names: graphs.Names) -> list[NodeProto]:
    """Make ``gather`` select rows of codes, and return the nodes that dequantize those rows."""
    result, gather.output[0] = gather.output[0], names.fresh(f"{table.info.name}_rows")
    params, nodes = table.parts[1:], []
    if table.form.grid:
        nodes = [names.node("Gather", [name, gather.input[1]], f"{name}_rows") for name in params]
        params = [node.output[0] for node in nodes]
    decoder = _decoder(table, [gather.output[0], *params], names)
    decoder.output[0] = result
    return [*nodes, decoder]


def _look_up_first(
    node: NodeProto, weights: dict[str, GraphWeight], names: graphs.Names
) -> list[NodeProto]:
    """Give EmbedLayerNormalization only the rows that it needs, and ids that count through them.

    Return the nodes that compute both.
    """
    nodes = []

    def add(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(names.node(kind, inputs, f"{node.output[0]}_{kind.lower()}", **attributes))
        return str(nodes[-1].output[0])

    for at, ids_at in _IDS_OF_TABLE.items():
        table = weights.get(node.input[at]) if at < len(node.input) else None
        if not (table and table.gathers_codes and (ids := node.input[ids_at])):
            continue
        flat = add("Reshape", ids, add("Constant", value_ints=[-1]))
        node.input[at] = add("Gather", table.info.name, flat)
        nodes += _decode_rows(nodes[-1], table, names)
        start, step = (add("Constant", value_int=number) for number in (0, 1))
        counted = add("Cast", add("Range", start, add("Size", ids), step), to=TensorProto.INT32)
        node.input[ids_at] = add("Reshape", counted, add("Shape", ids))
    return nodes
