"""Weight-only models, run by ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import anyquant as aq
from onnx_models import (
    assert_close,
    build,
    layer_inputs,
    layers,
    normal,
    operators,
    quantize,
    run,
    with_values,
)

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]

SCHEMES = ["int8", "int8-asym", "int8-row", "uint8-row", "int8-asym-g32", "int16-row", "uint16-row"]
SCHEMES += ["int4-row", "int4-g32", "int4-asym-g32", "uint4-g16", "int4-g48", "int4-g128"]
SCHEMES += ["fp8_e4m3", "fp8_e4m3-row", "fp8_e4m3-g32", "fp8_e5m2-row"]
SCHEMES += ["fp8_e4m3fnuz-row", "fp8_e5m2fnuz-row"]
MATMUL = "g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }"
W, X = normal(64, 64), {"x": normal(3, 64)}


def decoded(path):
    found = aq.load(path).items()
    return {name: q.dequantize() for name, q in found if isinstance(q, aq.QuantizedTensor)}


def rounded(weight, scheme="int8-row"):
    """A matrix that is stored as (in, out)."""
    return aq.quantize(weight.T, scheme).dequantize().T


@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [(scheme, "float32") for scheme in SCHEMES]
    + [(scheme, "float16") for scheme in ("int8-row", "int4-asym-g32", "fp8_e4m3-row")],
)
def test_the_runtime_computes_with_the_values_that_dequantize_gives(tmp_path, scheme, dtype):
    source, feed = layers(tmp_path / "m.onnx", dtype), layer_inputs(dtype=dtype)
    output, report = quantize(source, scheme, include="table", method="minmax")
    weights, own = aq.load(source), aq.get_scheme(scheme, scale_dtype=dtype)
    values = {name: rounded(weights[name], own) for name in ("matmul", "gemm")}
    values |= {n: aq.quantize(weights[n], own).dequantize() for n in ("linear", "table")}
    channels = scheme.replace("int4", "int8").partition("-g")[0].removesuffix("-row") + "-ch0"
    conv = aq.get_scheme(scheme if own.per_tensor else channels, scale_dtype=dtype)
    if scheme == "int4-row":
        conv = "int4-ch0"
    values["conv"] = aq.quantize(weights["conv"], conv).dequantize()

    expected = run(with_values(source, **values), feed)
    assert_close(run(output, feed), expected, 1e-5 if dtype == "float32" else 3e-3)
    assert_close(run(output, feed, exact=False), expected, 2e-2)
    np.testing.assert_equal(decoded(output), values)
    assert {layer.name for layer in report.layers} == set(values)


def test_negative_scales_survive_the_fusion_into_a_4_bit_kernel(tmp_path):
    output, _ = quantize(build(tmp_path / "m.onnx", MATMUL, w=W), "int4-g32")
    q = aq.load(output)["w"]
    assert q.scale.shape == (2, 64)
    assert (q.scale < 0).any()
    assert_close(run(output, X, optimized=tmp_path / "fused.onnx"), [X["x"] @ q.dequantize()])
    assert operators(tmp_path / "fused.onnx") == ["MatMulNBits"]


@pytest.mark.parametrize(
    "scheme",
    [aq.Scheme("uint8", (None,), zero_point=128), aq.Scheme(aq.Int(8, narrow=True)), "q8_0"],
)
def test_schemes_that_have_no_plain_name(tmp_path, scheme):
    source = build(
        tmp_path / "m.onnx",
        "g (float[N, 64] x) => (float[N, 64] y) { y = Gemm<transB = 1>(x, w) }",
        w=W,
    )
    output, _ = quantize(source, scheme, method="minmax")
    assert_close(run(output, X), [X["x"] @ aq.quantize(W, scheme).dequantize().T])


def test_a_named_scheme_leaves_tables_and_biases(tmp_path):
    output, report = quantize(layers(tmp_path / "m.onnx"), "int8-row")
    assert report.scheme == "int8-row"
    assert set(report.skipped) == {"bias", "table"}
    assert report.output_bytes == output.stat().st_size < report.source_bytes
    assert [entry.version for entry in onnx.load(output).opset_import if not entry.domain] == [13]


@pytest.mark.parametrize(("scheme", "whole"), [("int8-row", False), ("int4-g32", True)])
def test_a_table_of_bytes_is_gathered_before_it_is_decoded(tmp_path, scheme, whole):
    output, report = quantize(layers(tmp_path / "m.onnx"), scheme, include="table")
    (reader,) = (n.op_type for n in onnx.load(output).graph.node if "table" in n.input)
    assert reader == ("DequantizeLinear" if whole else "Gather")
    assert any("decoded whole" in notice for notice in report.notices) == whole


@pytest.mark.parametrize("scheme", ["int8-row", "int4-g32", "int4-asym-g32", "fp8_e4m3-row"])
def test_shared_copied_transposed_and_tied_weights(tmp_path, scheme):
    text = """g (float[N, 64] x, int64[N] ids) => (float[N, 40] y, float[N, 24] z, int64[2] s) {
        a = MatMul(x, w)
        b = MatMul(a, w)
        copy = Identity(w)
        c = MatMul(b, copy)
        turned = Transpose(linear)
        y = MatMul(c, turned)
        rows = Gather(table, ids)
        head = Transpose<perm = [1, 0]>(table)
        z = MatMul(rows, head)
        s = Shape(w)
    }"""
    source = build(tmp_path / "m.onnx", text, w=W, linear=normal(40, 64), table=normal(24, 64))
    output, _ = quantize(source, scheme, include="table", method="minmax")
    values = {n: aq.quantize(aq.load(source)[n], scheme).dequantize() for n in ("linear", "table")}
    feed = {**X, "ids": np.array([0, 23, 5])}
    assert_close(run(output, feed), run(with_values(source, w=rounded(W, scheme), **values), feed))
    assert sum(tuple(t.dims) == W.shape for t in onnx.load(output).graph.initializer) == 1


def test_a_weight_that_is_used_in_two_ways_stays_and_says_why(tmp_path):
    text = """g (float[64, 64] x) => (float[64, 64] y) {
        a = MatMul(x, both)
        b = Gemm<transB = 1>(a, both)
        c = MatMul(b, added)
        d = Add(c, added)
        e = Mul(left, d)
        y = MatMul(e, w)
    }"""
    source = build(tmp_path / "m.onnx", text, both=W, added=W, left=W, w=W)
    output, report = quantize(source)
    assert report.skipped["both"] == "used in more than one way, by Gemm and MatMul"
    assert report.skipped["added"] == "used in more than one way, by Add and MatMul"
    feed = {"x": W}
    assert_close(run(output, feed), run(with_values(source, **decoded(output)), feed))
    with pytest.raises(aq.CheckpointError, match=r"left was included.*read by Mul, but not as"):
        quantize(source, name="other.onnx", include="left")


@pytest.mark.parametrize(("opset", "ir"), [(8, 3), (13, 7)])
def test_initializers_that_are_also_inputs(tmp_path, opset, ir):
    text = """g (float[N, 64] x, float[64, 64] w, float[64] b) => (float[N, 64] y) {
        a = MatMul(x, w)
        y = Add(a, b)
    }"""
    source = build(tmp_path / "m.onnx", text, opset, ir, w=W, b=W[0])
    output, report = quantize(source, method="minmax")
    assert_close(run(output, X), [X["x"] @ rounded(W) + W[0]])
    inputs = [value.name for value in onnx.load(output).graph.input]
    assert inputs == (["x"] if ir == 3 else ["x", "b"])  # only from IR 4 can a caller give them
    assert any("no longer among" in notice for notice in report.notices) == (ir > 3)


@pytest.mark.parametrize("scheme", ["int8-row", "int4-g32"])
def test_constant_nodes_branches_and_functions(tmp_path, scheme):
    text = """g (float[N, 64] x, bool flag) => (float[N, 64] y) {
        constant = Constant<value = float[1] {0}>()
        a = own.Layer(x, constant)
        y = If(flag)<
            then_branch = t () => (float[N, 64] r) { b = MatMul(a, outer) r = MatMul(b, w) },
            else_branch = e () => (float[N, 64] r) { b = MatMul(a, outer) r = MatMul(b, w) }>
    }
    <domain: "own", opset_import: ["": 13]>
    Layer (x, w) => (y) { y = MatMul(x, w) }"""
    source = build(tmp_path / "m.onnx", text, ir=8, outer=W)
    model, (constant, *inner) = onnx.load(source), (normal(64, 64, seed=n) for n in (1, 2, 3))
    model.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(constant))
    for branch, weight in zip(model.graph.node[2].attribute, inner, strict=True):
        branch.g.initializer.append(numpy_helper.from_array(weight, "w"))
    onnx.save(model, source)

    output, report = quantize(source, scheme, method="minmax")
    assert len(report.layers) == 4
    for flag, weight in zip((True, False), inner, strict=True):
        expected = X["x"] @ rounded(constant, scheme) @ rounded(W, scheme) @ rounded(weight, scheme)
        assert_close(run(output, {**X, "flag": np.array(flag)}), [expected])


@pytest.mark.parametrize(("scheme", "opset"), [("int8-row", 13), ("fp8", 19), ("int4-g32", 21)])
def test_old_operators_keep_their_meaning_at_the_new_opset(tmp_path, scheme, opset):
    text = """g (float[N, 64] x) => (float[N, 1, 16] y) {
        a = MatMul(x, w)
        b = Unsqueeze<axes = [1]>(a)
        c, d = Split<axis = 2>(b)
        e = Concat<axis = 1>(c, d)
        f = Softmax<axis = 1>(e)
        h = ReduceMean<axes = [1]>(f)
        y, rest = Split<axis = 2, split = [16, 16]>(h)
    }"""
    source = build(tmp_path / "m.onnx", text, 11, 6, w=W / 8)
    model = onnx.load(source)
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    onnx.save(model, source)
    output, report = quantize(source, scheme)
    assert_close(run(output, X), run(with_values(source, **decoded(output)), X))
    assert f"The opset is raised from 11 to {opset}, which the scheme needs." in report.notices
    written = onnx.load(output)
    *kept, record = written.metadata_props
    assert (kept, record.key) == (list(model.metadata_props), "anyquant.record")
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)


def test_torchs_anonymous_weights_take_their_layers_names(tmp_path):
    text = """g (float[N, 64] x) => (float[N, 64] y) {
        ["/layer.0/query/MatMul"] a = MatMul(x, "onnx::MatMul_7")
        ["/layer.1/query/MatMul"] y = MatMul(a, "onnx::MatMul_9")
    }"""
    source = build(tmp_path / "m.onnx", text, **{"onnx::MatMul_7": W, "onnx::MatMul_9": W.T})
    output, report = quantize(source, ignore="layer.0", method="minmax")
    assert [layer.name for layer in report.layers] == ["layer.1.query.weight"]
    assert_close(run(output, X), [X["x"] @ W @ rounded(W.T)])


@pytest.mark.parametrize("scheme", ["nf4", "int3-g32", "mxfp8", "q4_k", "fp16", "int8-16x16"])
def test_a_scheme_that_the_runtime_lacks_is_refused(tmp_path, scheme):
    with pytest.raises(aq.SchemeError, match=f"ONNX Runtime cannot run {scheme}"):
        quantize(build(tmp_path / "m.onnx", MATMUL, w=W), scheme)
