"""Replaces weights by their codes, and adds a DequantizeLinear before each node that reads them."""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto

import anyquant as aq
from anyquant.extend import Plan, Role, TensorInfo, naming
from anyquant_plugins.files.onnx import forms, graphs
from anyquant_plugins.files.onnx.loading import drop_inputs, external
from anyquant_plugins.files.onnx.stored import Stored


class Weight(NamedTuple):
    """How one quantized weight is stored in the graph."""

    info: TensorInfo
    scheme: aq.Scheme
    form: forms.Form
    gathers_codes: bool  # Whether Gather reads the codes, so that only its rows are dequantized.
    parts: list[str]  # The names of the codes, the scale and any zero point.

    def stored(self, q: aq.QuantizedTensor) -> Iterator[tuple[str, Stored]]:
        assert q.params is not None
        # anyquant and ONNX both pack codes in C order, lowest bits first.
        codes = Stored(forms.element_type(self.scheme), q.shape, q.data.tobytes())
        params = forms.stored_params(q.params, self.scheme, self.form.grid, self.info.dtype)
        return zip(self.parts, [codes, *params], strict=False)


def plan_weights(plan: Plan, names: graphs.Names) -> dict[str, Weight]:
    weights = {}
    for info in plan.quantized:
        scheme = info.scheme
        assert scheme is not None
        # Gather takes neither 4-bit integers nor FP8.
        whole_bytes = isinstance(scheme.element, aq.Int) and scheme.element.bits >= 8
        by_rows = scheme.per_tensor or scheme.block_shape(info.shape)[0] == 1
        gathers = plan.roles[info.name] is Role.EMBEDDING and whole_bytes and by_rows
        with naming(info.name):
            form = forms.form_of(scheme, info.shape, gathers)
        parts = [info.name, names.fresh(f"{info.name}_scale")]
        # Some of ONNX Runtime's optimizations need a per-channel zero point even if it is zero.
        spelled_out = whole_bytes and "block_size" not in form.attributes
        if scheme.asymmetric or scheme.zero_point or spelled_out:
            parts.append(names.fresh(f"{info.name}_zero_point"))
        weights[info.name] = Weight(info, scheme, form, gathers, parts)
    return weights


def decode_weights(graph: GraphProto, weights: dict[str, Weight], names: graphs.Names) -> None:
    """Give each reader of a weight its own DequantizeLinear, so that a runtime can fuse them."""
    for each in graphs.all_graphs(graph):
        drop_inputs(each, weights)
        graphs.remove(each.value_info, lambda value: value.name in weights)
        own = _owned(each, weights)
        _declare(each, weights)
        added: dict[int, list[NodeProto]] = {}
        for position, node in enumerate(each.node):
            before, after = added.setdefault(position, []), added.setdefault(position + 1, [])
            # ONNX Runtime fails to fuse a weight from an outer graph, so that graph decodes it.
            for name in _read_inside(node, own):
                before.append(_decoder(weights[name], weights[name].parts, names))
                for inner in graphs.inner_graphs(node):
                    graphs.rename(inner, {name: before[-1].output[0]})
            table = weights.get(node.input[0]) if graphs.operator(node) == "Gather" else None
            if table and table.gathers_codes:
                after += _decode_rows(node, table, names)
                continue
            for index, name in enumerate(node.input):
                if name in weights:
                    before.append(_decoder(weights[name], weights[name].parts, names))
                    node.input[index] = before[-1].output[0]
        graphs.insert(each, added)


def captured(graph: GraphProto, weights: dict[str, Weight]) -> list[str]:
    """Return the weights that a subgraph reads from an enclosing graph."""
    found = []
    for each in graphs.all_graphs(graph):
        own = _owned(each, weights)
        found += [name for node in each.node for name in _read_inside(node, own)]
    return list(dict.fromkeys(found))


def _owned(graph: GraphProto, weights: dict[str, Weight]) -> set[str]:
    return {tensor.name for tensor in graph.initializer if tensor.name in weights}


def _read_inside(node: NodeProto, names: set[str]) -> list[str]:
    nodes = (each for inner in graphs.inner_graphs(node) for each in graphs.all_nodes(inner))
    return sorted(names.intersection(name for each in nodes for name in each.input))


def _declare(graph: GraphProto, weights: dict[str, Weight]) -> None:
    """Replace each weight's initializer by placeholders for its codes, scale and zero point."""
    for tensor in [tensor for tensor in graph.initializer if tensor.name in weights]:
        info, scheme, form, _, parts = weights[tensor.name]
        kind, scale = forms.element_type(scheme), forms.FLOAT_TYPES[info.dtype]
        layouts = [(kind, info.shape), (scale, form.grid), (kind, form.grid)]
        codes, *params = (
            external(name, Stored(*layout, b""))
            for name, layout in zip(parts, layouts, strict=False)
        )
        tensor.CopyFrom(codes)
        graph.initializer.extend(params)


def _decoder(weight: Weight, inputs: list[str], names: graphs.Names) -> NodeProto:
    output = f"{weight.info.name}_dequantized"
    return names.node("DequantizeLinear", inputs, output, **weight.form.attributes)


def _decode_rows(gather: NodeProto, table: Weight, names: graphs.Names) -> list[NodeProto]:
    """Make ``gather`` select rows of codes, and return the nodes that dequantize those rows."""
    result, gather.output[0] = gather.output[0], names.fresh(f"{table.info.name}_rows")
    params, nodes = table.parts[1:], []
    if table.form.grid:
        nodes = [names.node("Gather", [name, gather.input[1]], f"{name}_rows") for name in params]
        params = [node.output[0] for node in nodes]
    decoder = _decoder(table, [gather.output[0], *params], names)
    decoder.output[0] = result
    return [*nodes, decoder]
