"""Tiny ONNX models, and ONNX Runtime to run them."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

import anyquant as aq

TYPES = {"float32": "float", "float16": "float16"}


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def build(path, text, opset=13, ir=7, **constants):
    model = parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
    onnx.save(model, path)
    return path


def layers(path, dtype="float32", width=72, **options):
    """One layer of each kind, each with an output of its own. No size is a multiple of 32."""
    t = TYPES[dtype]
    text = f"""
    g ({t}[N, {width}] x, {t}[N, 6, 8, 8] image, int64[N, 3] ids)
        => ({t}[N, 21] a, {t}[N, 21] b, {t}[N, 21] c, {t}[N, 5, 6, 6] d, {t}[N, 3, 41] e) {{
        a = MatMul(x, matmul)
        b = Gemm(x, gemm, bias)
        c = Gemm<transB = 1>(x, linear, bias)
        d = Conv(image, conv)
        e = Gather(table, ids)
    }}"""
    shapes = {"matmul": (width, 21), "gemm": (width, 21), "linear": (21, width), "bias": (21,)}
    shapes |= {"conv": (5, 6, 3, 3), "table": (51, 41)}
    constants = {k: normal(*v, dtype=dtype, seed=len(k)) for k, v in shapes.items()}
    return build(path, text, **options, **constants)


def layer_inputs(count=4, dtype="float32", width=72, seed=1):
    return {
        "x": normal(count, width, dtype=dtype, seed=seed),
        "image": normal(count, 6, 8, 8, dtype=dtype, seed=seed),
        "ids": np.random.default_rng(seed).integers(-51, 51, (count, 3)),
    }


def quantize(source, scheme=None, name="out.onnx", **options):
    output = source.with_name(name)
    report = aq.quantize_checkpoint(source, output, scheme, format="onnx", **options)
    onnx.checker.check_model(output, full_check=True)
    return output, report


def run(path, feed, exact=True, optimized=None):
    """With the default fusions. ``exact`` stops MatMulNBits from rounding its input."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if exact:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(path, options).run(None, feed)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_close(found, expected, within=1e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=within * float(np.abs(theirs).max()))


def with_values(source, **values):
    """The float model with other weights."""
    model, path = onnx.load(source), source.with_name("expected.onnx")
    for tensor in model.graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    onnx.save(model, path)
    return path
