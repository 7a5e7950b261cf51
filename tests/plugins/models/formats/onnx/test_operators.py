"""Every operator that holds weights, run by ONNX Runtime against anyquant's own decoding."""

import dataclasses
import json
import re

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime
from typer.testing import CliRunner

import anyquant as aq
from anyquant_plugins.models.cli.commands import app
from anyquant_plugins.models.formats.onnx import operators as table
from onnx_models import assert_close, normal, operators, run, with_values
from onnx_operators import CASES, Case, attention, product

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]

SCHEMES = ["int8-row", "int4-asym-g32", "fp8_e4m3-row", "uint8"]
Y = re.compile(r"\by\b")


def quantize(case, folder, scheme=None, dtype="float32", **options):
    source, output = case.build(folder / "m.onnx", dtype), folder / "out.onnx"
    tables = [name for name, (_, axis) in case.weights.items() if axis == "table"]
    options = {"method": "minmax", "include": tables} | options
    return source, output, aq.quantize_checkpoint(source, output, scheme, **options)


def calibrated(case, folder, scheme=None, **options):
    np.savez(folder / "inputs.npz", **case.feed())
    return quantize(case, folder, scheme, calibration=folder / "inputs.npz", **options)


def rounded(weight, axis, scheme):
    if isinstance(axis, str) and axis != "table":
        element, _, blocks = scheme.replace("int4", "int8").rpartition("-")
        own = aq.get_scheme(
            f"{element}-{axis}" if element else blocks, scale_dtype=weight.dtype.name
        )
        return aq.quantize(weight, own).dequantize()
    axis, own = (
        -1 if axis == "table" else axis,
        aq.get_scheme(scheme, scale_dtype=weight.dtype.name),
    )
    return np.moveaxis(aq.quantize(np.moveaxis(weight, axis, -1), own).dequantize(), -1, axis)


def decoded(path):
    found = aq.load(path).items()
    return {name: q.dequantize() for name, q in found if isinstance(q, aq.QuantizedTensor)}


def succeed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


def check_weight_only(case, folder, scheme, dtype="float32"):
    source, output, report = quantize(case, folder, scheme, dtype)
    floats, feed = aq.load(source), case.feed(dtype)
    values = {n: rounded(floats[n], axis, scheme) for n, (_, axis) in case.weights.items()}
    np.testing.assert_equal(decoded(output), values)
    assert aq.load(output).keys() == floats.keys()
    expected = run(with_values(source, **values), feed)
    assert_close(run(output, feed), expected, 1e-5 if dtype == "float32" else 5e-3)
    return output, report


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", CASES)
def test_blocks_run_along_the_inputs_and_activations_are_not_rounded(tmp_path, name, scheme):
    check_weight_only(CASES[name], tmp_path, scheme)


@pytest.mark.parametrize(
    "name", ["ConvTranspose", "LSTM", "Attention", "MoE", "EmbedLayerNormalization", "Einsum"]
)
def test_float16(tmp_path, name):
    check_weight_only(CASES[name], tmp_path, "int8-row", "float16")


def test_the_table_agrees_with_the_runtime_and_every_row_is_tested():
    kernels = runtime.get_all_opkernel_def()
    on_cpu = {f"{k.domain}.{k.op_name}".lstrip(".") for k in kernels if "CPU" in k.provider}
    assert on_cpu >= table.WEIGHTS.keys()
    assert on_cpu.isdisjoint(table.WITHOUT_CPU_KERNEL)
    tested = {name.partition(",")[0] for name in CASES} | {"Conv", "Gather"}
    assert {name.rpartition(".")[2] for name in table.WEIGHTS} <= tested


@pytest.mark.parametrize(
    ("name", "scheme", "operator"),
    [("MoE, gated", s, "QMoE") for s in ("int8-row", "uint8-row", "int4-row", "int4-asym-row")]
    + [("MoE", s, "QMoE") for s in ("int4-g16", "int4-g64", "uint4-g32")]
    + [("MoE", s, "MoE") for s in ("int8-g32", "int4-g48", "int4-g128", "uint4-g64", "int8")]
    + [("MoE, not normalized", "int8-row", "MoE")],
)
def test_experts_use_qmoe_where_it_computes_the_same(tmp_path, name, scheme, operator):
    output, report = check_weight_only(CASES[name], tmp_path, scheme)
    assert operators(output)[-1] == operator
    assert any("decoded on every run" in each for each in report.notices) == (operator == "MoE")


def test_qmoe_takes_negative_scales(tmp_path):
    source, output, _ = quantize(case := CASES["MoE"], tmp_path, "int4-g32", method="mse")
    assert (aq.load(output)["up"].scale < 0).any()
    assert_close(run(output, case.feed()), run(with_values(source, **decoded(output)), case.feed()))


def test_a_fused_table_is_gathered_before_it_is_decoded(tmp_path):
    _, output, _ = quantize(CASES["EmbedLayerNormalization"], tmp_path)
    assert [n.op_type for n in onnx.load(output).graph.node if "words" in n.input] == ["Gather"]


@pytest.mark.parametrize(
    ("case", "scheme", "activations", "operator"),
    [
        (CASES["LSTM"], "int8-row", "int8-asym", "DynamicQuantizeLSTM"),
        (CASES["LSTM, both ways"], "int8-row", "int8-asym", "DynamicQuantizeLSTM"),
        (CASES["LSTM, last state"], "int8-row", "int8-asym", "DynamicQuantizeLSTM"),
        (attention(), "int8-row", "int8-asym", "QAttention"),
        (attention(", unidirectional = 1, scale = 0.5"), "int8", "int8-asym", "QAttention"),
        (attention(", qkv_hidden_sizes = [32, 32, 32]"), "uint8-row", "uint8", "QAttention"),
    ],
)
def test_integer_kernels_when_activations_are_asked_for(
    tmp_path, case, scheme, activations, operator
):
    source, output, _ = calibrated(case, tmp_path, scheme, activations=activations)
    assert operators(output)[-1] == operator
    assert "DequantizeLinear" not in operators(output)
    floats, feed = aq.load(source), case.feed()
    values = {n: rounded(floats[n], axis, scheme) for n, (_, axis) in case.weights.items()}
    np.testing.assert_equal(decoded(output), values)
    assert_close(run(output, feed), run(with_values(source, **values), feed), 3e-2)


@pytest.mark.parametrize("activations", ["int8-asym", "int8"])
@pytest.mark.parametrize(
    "name", [n for n, c in CASES.items() if "x" in c.inputs and not n.startswith("MoE")]
)
def test_between_layers_with_static_activations(tmp_path, name, activations):
    """The runtime must not fuse a neighbour's rounding into a kernel that misreads the scales."""
    case = CASES[name]
    shape = case.inputs["x"]
    size = shape[-1]
    nodes = f"""flat = Gemm(x0, before) x = Reshape(flat, shape) {re.sub(Y, "z", case.nodes)}
        row = Flatten<axis = 0>(z) column = Transpose(row) y = Gemm(column, after)"""
    around = dataclasses.replace(
        case,
        nodes=nodes,
        inputs={"x0": (int(np.prod(shape[:-1])), size)}
        | {k: x for k, x in case.inputs.items() if k != "x"},
        constants=case.constants
        | {"before": np.eye(size, dtype="f"), "after": np.ones((1, 1), "f")}
        | {"shape": np.array(shape)},
    )
    source, output, _ = calibrated(around, tmp_path, activations=activations)
    feed = around.feed()
    assert_close(run(output, feed), run(source, feed), 0.1)


@pytest.mark.parametrize(
    "case", [CASES["GRU"], CASES["Attention, unequal"], attention(more=', "", extra')]
)
def test_calibration_without_any_integer_kernel_names_the_operator(tmp_path, case):
    with pytest.raises(aq.CalibrationError, match=r"use of (GRU|Attention) has no integer kernel"):
        calibrated(case, tmp_path)


@pytest.mark.parametrize("name", ["LSTM, both ways", "Attention", "MoE", "ConvTranspose"])
def test_the_commands_read_the_output_back(tmp_path, name):
    case = CASES[name]
    write = quantize if name in ("MoE", "ConvTranspose") else calibrated
    source, output, _ = write(case, tmp_path)
    succeed("dequantize", output, tmp_path / "floats.safetensors")
    floats = aq.load(tmp_path / "floats.safetensors")
    np.testing.assert_equal({name: floats[name] for name in case.weights}, decoded(output))
    assert "int8" in succeed("inspect", output)
    (result,) = json.loads(succeed("compare", source, output, "--json"))["results"]
    assert {layer["name"] for layer in result["layers"]} == case.weights.keys()


@pytest.mark.parametrize(
    ("nodes", "shape", "reason"),
    [
        ("z = Add(x, t)", (3, 64), "read by Add, but not as a layer's weight"),
        ("z = ms.GemmFastGelu(x, t)", (64, 8), "GemmFastGelu, which ONNX Runtime cannot run on"),
        ("z = own.Layer(x, t)", (64, 8), "the custom operator Layer"),
        ("s = Shape(x) u = Reshape(t, s) z = MatMul(u, w)", (64, 3), "Reshape, whose result has"),
        ("u = Concat<axis = 0>(t, x) z = MatMul(u, w)", (1, 64), "read by Concat, but not as"),
        ("z = MatMul(t, w)", (8, 64), "multiplied by another constant in MatMul"),
        ("i = ArgMax(x) z = Gather<axis = 1>(t, i)", (8, 8), "Gather, but not as the rows"),
        ("i = ArgMax(x) z = Gather(t, i)", (8, 8), "embedding of Gather"),
        ("z = Relu(t)", (2**16,), "stored as a vector, and read by Relu"),
        ("z = Shape(t)", (8, 8), "no node reads its values"),
    ],
)
def test_a_float_tensor_is_named_with_its_operator(tmp_path, nodes, shape, reason):
    case = Case(f"{nodes} y = MatMul(x, w)", {"x": (3, 64)}, {"w": ((64, 8), 0)}, {"t": shape})
    *_, report = quantize(case, tmp_path, "int8-row")
    assert reason in report.skipped["t"]


def test_values_in_attributes_are_named(tmp_path):
    source = product("y = MatMul(x, w)", (64, 8), 0).build(tmp_path / "m.onnx")
    model = onnx.load(source)
    values = normal(2**16).tolist()
    model.graph.node.append(helper.make_node("Constant", [], ["long"], value_floats=values))
    onnx.save(model, source)
    report = aq.quantize_checkpoint(source, tmp_path / "out.onnx")
    assert any(notice.startswith("long (Constant): ") for notice in report.notices)


@pytest.mark.parametrize("norm", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_the_optimizers_own_norms_survive_a_new_opset(tmp_path, norm):
    nodes = f"a = {norm}<axis = -1>(x, gain) y = MatMul(a, w)"
    case = Case(nodes, {"x": (3, 64)}, {"w": ((64, 8), 0)}, {"gain": (64,)}, opset=11)
    check_weight_only(case, tmp_path, "int4-g32")


@pytest.mark.parametrize("name", ["LSTM", "MoE", "Attention", "EmbedLayerNormalization"])
@pytest.mark.parametrize("outer", [False, True])
def test_inside_a_branch(tmp_path, name, outer):
    case = CASES[name]
    model = onnx.load(source := case.build(tmp_path / "m.onnx"))
    graph = model.graph
    branch = helper.make_graph(
        graph.node, "b", [], graph.output, [] if outer else graph.initializer
    )
    if not outer:
        graph.ClearField("initializer")
    graph.ClearField("node")
    graph.node.append(
        helper.make_node("If", ["flag"], ["z"], then_branch=branch, else_branch=branch)
    )
    graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    graph.output[0].name = "z"
    onnx.save(model, source)
    tables = [name for name, (_, axis) in case.weights.items() if axis == "table"]
    include = [f"{name}*" for name in tables]
    aq.quantize_checkpoint(source, output := tmp_path / "out.onnx", include=include)
    values, feed = decoded(output), case.feed()
    assert len(values) == len(case.weights) * (1 if outer else 2)
    expected = run(with_values(case.build(tmp_path / "flat.onnx"), **values), feed)
    assert_close(run(output, {**feed, "flag": np.array(True)}), expected)


@pytest.mark.parametrize("between", ["Identity", "Dropout", "Tanh"])
def test_signed_activations_load_at_opset_21(tmp_path, between):
    case = product(f"a = Gemm(x, w) b = {between}(a) y = Transpose(b)", (64, 8), 0, opset=21)
    source, output, report = calibrated(case, tmp_path, "uint8-row", activations="int8")
    assert_close(run(output, case.feed()), run(source, case.feed()), 0.1)
    assert any("stored as uint8" in notice for notice in report.notices) == (between != "Tanh")
