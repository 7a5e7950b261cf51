"""``anyquant verify`` on ONNX models, which are damaged with the onnx package."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from damage import assert_fails, assert_faithful, assert_passes, verify
from onnx_models import build, layer_inputs, layers, normal, quantize

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]


@pytest.fixture
def source(tmp_path):
    return layers(tmp_path / "source.onnx")


def dropped(graph, tensors):
    graph.initializer.remove(tensors["matmul"])


def swapped(graph, tensors):
    for suffix in ("", "_scale"):
        first, second = tensors[f"matmul{suffix}"], tensors[f"gemm{suffix}"]
        first.raw_data, second.raw_data = second.raw_data, first.raw_data


def doubled(graph, tensors, count=None):
    scales = numpy_helper.to_array(tensors["matmul_scale"]).flatten()
    scales[:count] *= 2
    tensors["matmul_scale"].raw_data = scales.tobytes()


def doubled_once(graph, tensors):
    doubled(graph, tensors, 1)


def edit(path, change):
    model = onnx.load(path)
    change(model.graph, {tensor.name: tensor for tensor in model.graph.initializer})
    onnx.save(model, path)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("scheme", ["int8-row", "int8", "int4-g32", "uint4-g32", "fp8_e4m3-row"])
def test_each_scheme_passes(scheme, dtype, tmp_path):
    source = layers(tmp_path / "source.onnx", dtype)
    report = assert_faithful(source, quantize(source, scheme, include="table")[0])
    assert (report["runtime"], report["tensors"]["rounded"]) == ("ONNX Runtime", 5)
    assert report["from_decoded"].keys() == set("abcde")
    assert all(1e-3 < each["relative"] < 0.3 for each in report["from_source"].values())


def test_static_activations_pass(source, tmp_path):
    np.savez(tmp_path / "inputs.npz", **layer_inputs())
    assert_passes(source, quantize(source, calibration=tmp_path / "inputs.npz")[0])


@pytest.mark.parametrize("scheme", ["int8-row", "int4-g32"])
@pytest.mark.parametrize("damage", [dropped, swapped, doubled, doubled_once])
def test_a_damaged_model_fails(source, scheme, damage):
    output, _ = quantize(source, scheme)
    edit(output, damage)
    assert_fails(source, output, "matmul")


def test_a_rewired_graph_fails_though_every_tensor_is_right(source):
    def without_bias(graph, tensors):
        next(node for node in graph.node if node.output == ["b"]).input.pop()

    output, _ = quantize(source)
    edit(output, without_bias)
    assert not assert_fails(source, output, "b is 0.")["damaged"]


def test_a_weight_whose_scale_was_raised_to_fit_its_bias_passes(tmp_path):
    text = "g (float[N, 8] x) => (float[N, 4] y) { y = Gemm(x, w, b) }"
    source = build(tmp_path / "source.onnx", text, w=normal(8, 4) * 1e-7, b=normal(4))
    np.savez(tmp_path / "inputs.npz", x=normal(16, 8))
    output, _ = quantize(source, calibration=tmp_path / "inputs.npz")
    assert assert_passes(source, output)["tensors"]["adjusted"] == 1


@pytest.mark.parametrize(("seed", "status"), [("", "not run"), ("<seed = 1.0>", "passed")])
def test_a_random_graph_is_run_only_if_it_is_seeded(seed, status, tmp_path):
    nodes = f"m = MatMul(x, w) r = RandomNormalLike{seed}(m) y = Add(m, r)"
    text = f"g (float[N, 8] x) => (float[N, 4] y) {{ {nodes} }}"
    source = build(tmp_path / "source.onnx", text, w=normal(8, 4))
    report = verify(source, quantize(source)[0])
    assert (report["status"], report["problems"]) == (status, [])


def test_a_model_that_takes_text_is_not_run(tmp_path):
    text = "g (string[N, 8] s) => (float[N, 4] y) { x = Cast<to = 1>(s) y = MatMul(x, w) }"
    source = build(tmp_path / "source.onnx", text, w=normal(8, 4))
    report = verify(source, quantize(source)[0])
    assert (report["status"], report["tensors"]["rounded"]) == ("not run", 1)
    assert "no input could be made for s" in report["not_run"]
