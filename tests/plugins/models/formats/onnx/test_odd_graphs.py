"""Graphs that are damaged, or unusually long."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import anyquant as aq
from onnx_models import build, layer_inputs, layers, normal, quantize
from work import assert_linear

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]


@pytest.mark.parametrize("name", [b"matmul", b"image", b"Gather", b"transB"])
def test_a_name_that_is_not_utf8_is_refused(tmp_path, name):
    path = layers(tmp_path / "model.onnx")
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))
    for read in (aq.load, quantize):
        with pytest.raises(aq.FileFormatError, match=r"model\.onnx.*not UTF-8"):
            read(path)


def test_a_remark_in_another_encoding_is_kept(tmp_path):
    model = onnx.load(path := layers(tmp_path / "model.onnx"))
    model.doc_string = "caf~ model"
    path.write_bytes(model.SerializeToString().replace(b"caf~ model", b"caf\xe9 model"))
    aq.quantize_checkpoint(path, tmp_path / "out.onnx")
    assert b"caf\xe9 model" in (tmp_path / "out.onnx").read_bytes()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda nodes: nodes[4].ClearField("input"), "Gather node .* lacks an input"),
        (lambda nodes: nodes[0].ClearField("output"), "MatMul node .* lacks an input or an output"),
        (lambda nodes: nodes[2].attribute[0].ClearField("type"), "invalid attribute 'transB'"),
    ],
)
def test_an_incomplete_node_is_refused(tmp_path, damage, cause):
    model = onnx.load(path := layers(tmp_path / "model.onnx"))
    damage(model.graph.node)
    onnx.save(model, path)
    with pytest.raises(aq.FileFormatError, match=cause):
        aq.load(path)


@pytest.mark.parametrize("key", ["location", "offset", "length"])
def test_an_endless_number_in_external_data_is_refused(tmp_path, key):
    path = layers(tmp_path / "model.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.data")
    model = onnx.load(path, load_external_data=False)
    (entry,) = (each for each in model.graph.initializer[0].external_data if each.key == key)
    entry.value = "9" * 5000
    path.write_bytes(model.SerializeToString())
    with pytest.raises((aq.FileFormatError, aq.FileAccessError), match="matmul"):
        aq.load(path)


def test_functions_under_an_impossible_opset_are_refused(tmp_path):
    text = """g (float[2] x) => (float[2] y) { y = own.Twice(x) }
    <domain: "own", opset_import: ["": 13]> Twice (a) => (b) { b = Add(a, a) }"""
    with pytest.raises(aq.FileFormatError, match="functions cannot be inlined"):
        aq.load(build(tmp_path / "model.onnx", text, opset=2**58, ir=8))


def chain(path, lines, **constants):
    return build(path, f"g (float[N, 8] x0) => (float[N, 8] y) {{ {lines} }}", **constants)


def test_a_weight_is_found_behind_more_copies_than_python_can_recurse(tmp_path):
    copies = " ".join(f"w{at + 1} = Identity(w{at})" for at in range(1500))
    path = chain(tmp_path / "model.onnx", f"{copies} y = MatMul(x0, w1500)", w0=normal(8, 8))
    assert isinstance(aq.load(quantize(path)[0])["w0"], aq.QuantizedTensor)


@pytest.mark.parametrize("shared", [False, True])
def test_quantizing_is_linear_in_the_nodes(tmp_path, shared):
    def prepare(count):
        names = ["w" if shared else f"w{at}" for at in range(count)]
        lines = " ".join(f"x{at + 1} = MatMul(x{at}, {name})" for at, name in enumerate(names))
        constants = dict.fromkeys(names, normal(8, 8))
        path = chain(tmp_path / f"{count}.onnx", f"{lines} y = Relu(x{count})", **constants)
        return partial(quantize, path, name=f"out{count}.onnx", method="minmax")

    assert_linear(prepare, 20)


def test_a_lack_of_memory_in_onnx_runtime_is_not_blamed_on_the_data(tmp_path, monkeypatch):
    def fail(*_):
        raise onnxruntime.capi.onnxruntime_pybind11_state.Fail(
            "Failed to allocate memory for requested buffer of size 4398046511104"
        )

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", fail)
    np.savez(tmp_path / "inputs.npz", **layer_inputs())
    with pytest.raises(MemoryError, match="run the model on sample 0"):
        quantize(layers(tmp_path / "model.onnx"), calibration=tmp_path / "inputs.npz")
