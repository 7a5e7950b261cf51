"""Codes against QuantizeLinear, in ONNX Runtime and in ONNX's own reference."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import anyquant as aq
from samples import weights

pytestmark = pytest.mark.needs("onnx", "onnxruntime")

TYPES = {
    "int8": TensorProto.INT8,
    "uint8": TensorProto.UINT8,
    "int16": TensorProto.INT16,
    "uint16": TensorProto.UINT16,
    "int4": TensorProto.INT4,
    "uint4": TensorProto.UINT4,
    "fp8_e4m3": TensorProto.FLOAT8E4M3FN,
    "fp8_e5m2": TensorProto.FLOAT8E5M2,
    "fp8_e4m3fnuz": TensorProto.FLOAT8E4M3FNUZ,
    "fp8_e5m2fnuz": TensorProto.FLOAT8E5M2FNUZ,
}
ATTRIBUTES = {
    "": {},
    "-row": {"axis": 0},
    "-ch1": {"axis": 1},
    "-g16": {"axis": 1, "block_size": 16},
}


def model_of(nodes, outputs, initializers=()):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, None)
    outputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in outputs.items()]
    graph = helper.make_graph(nodes, "graph", [x], outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def onnx_runtime(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("backend", ["numpy", "reference"])
@pytest.mark.parametrize("suffix", ATTRIBUTES)
@pytest.mark.parametrize("name", [*TYPES, "int8-asym", "int4-asym"])
def test_codes_equal_quantize_linear(name, suffix, backend):
    element, x = name.removesuffix("-asym"), weights((24, 72))
    # Narrow params, so that values clip; and some values on exact ties.
    params = aq.quantize(x * np.float32(0.8), name + suffix).params
    x[:, 0] = (params.scale * np.float32(2.5) * np.ones((24, 1), np.float32))[:, 0]
    q = aq.quantize(x, name + suffix, params=params, backend=backend)

    shape = {"": (), "-g16": q.scale.shape}.get(suffix, (-1,))
    zero_point = np.zeros_like(q.scale) if q.zero_point is None else q.zero_point
    zero_point = zero_point.astype(helper.tensor_dtype_to_np_dtype(TYPES[element]))
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **ATTRIBUTES[suffix]),
        helper.make_node("Cast", ["q"], ["levels"], to=TensorProto.FLOAT),
    ]
    constants = [
        numpy_helper.from_array(q.scale.reshape(shape), "scale"),
        numpy_helper.from_array(zero_point.reshape(shape), "zero"),
    ]
    model = model_of(nodes, {"levels": TensorProto.FLOAT}, constants)
    for runtime in (ReferenceEvaluator, onnx_runtime):
        (levels,) = runtime(model).run(None, {"x": x})
        np.testing.assert_array_equal(aq.decode(q.codes, element), levels)


@pytest.mark.parametrize("shift", [-30, 0, 0.7, 30])
def test_uint8_equals_dynamic_quantize_linear(shift):
    x = weights((40, 50)) + np.float32(shift)
    outputs = {"q": TensorProto.UINT8, "scale": TensorProto.FLOAT, "zero": TensorProto.UINT8}
    model = model_of([helper.make_node("DynamicQuantizeLinear", ["x"], list(outputs))], outputs)
    codes, scale, zero_point = onnx_runtime(model).run(None, {"x": x})
    q = aq.quantize(x, "uint8")
    assert (q.scale, q.zero_point) == (scale, zero_point)
    np.testing.assert_array_equal(q.codes, codes)
