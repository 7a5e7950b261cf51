"""The fuzz target for ONNX files, which changes a model's fields and now and then its bytes."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import anyquant as aq
from fuzz.choices import NUMBERS, TEXTS
from samples import weights

GRAPH = """
<ir_version: 8, opset_import: ["": 13, "own": 1, "com.microsoft": 1]>
g (float[N, 4] x, int64[N] ids, bool flag) => (float[N, 4] y, float[N, 4] rows, float[N, 4] z) {
    copy = Identity(w)
    turned = Transpose<perm = [1, 0]>(copy)
    a = MatMul(x, turned)
    k = Constant<value = float[4, 4] {1, 2, 3, 4, 5, 6, 7, 8, 9, 8, 7, 6, 5, 4, 3, 2}>()
    y = Gemm<transB = 1>(a, k)
    rows = Gather<axis = 0>(table, ids)
    shape = Constant<value = int64[2] {4, -1}>()
    flat = Reshape(cube, shape)
    wide = Squeeze(cube)
    summed = Einsum<equation = "ni,io->no">(x, flat)
    state = LSTM<hidden_size = 1>(x, gates, loop)
    mixed = com.microsoft.MoE<k = 1, normalize_routing_weights = 1>(x, x, up, "", down)
    normal, mask = com.microsoft.EmbedLayerNormalization(ids, ids, table, table, table, x, x)
    z = If<
        then_branch = t () => (float[N, 4] r) { r = own.Product(x, v) },
        else_branch = e () => (float[N, 4] r) { r = Relu(x) }
    >(flag)
}
<domain: "own", opset_import: ["": 13]>
Product (p, q) => (s) { s = MatMul(p, q) }
"""
UNDECODABLE = "~~"  # replaced in the file's bytes, since protobuf sets only valid text
WORDS = ["w", "x", "copy", "turned", "table", "w_scale", "MatMul", "Gather", "Constant", "Identity"]
WORDS += ["DequantizeLinear", "Product", "own", "axis", "block_size", "value", "offset", "location"]
WORDS += ["QMoE", "QAttention", "DynamicQuantizeLSTM", "Unsqueeze", "Flatten", "Concat", "axes"]
WORDS += ["9" * 5000, "²", *[UNDECODABLE] * 3, *(text for text in TEXTS if text != "\ud800")]
INTEGERS = [n for n in NUMBERS if type(n) is int and -(2**63) <= n < 2**63] + list(range(27))
TABLE = weights((5, 4))


@cache
def model_bytes(scheme):
    model = parser.parse_model(GRAPH)
    constants = {"w": weights((4, 4)), "v": weights((4, 4), seed=1), "table": TABLE}
    shapes = {"cube": (2, 2, 4), "gates": (1, 4, 4), "loop": (1, 4, 1)}
    shapes |= {"up": (2, 4, 4), "down": (2, 4, 4)}
    constants = {name: weights(shape) for name, shape in shapes.items()} | constants
    model.graph.initializer.extend(numpy_helper.from_array(x, k) for k, x in constants.items())
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "x.onnx"), Path(folder, "q.onnx")
        onnx.save(model, source)
        if scheme:
            aq.quantize_checkpoint(source, output, scheme, method="minmax", include=["table"])
            return output.read_bytes()
    table = model.graph.initializer[-1]
    onnx.external_data_helper.set_external_data(table, "table.data", 0, TABLE.nbytes)
    table.ClearField("raw_data")
    return model.SerializeToString()


def fields_of(message):
    for field, value in message.ListFields():
        repeated = not isinstance(value, str | bytes | int | float) and hasattr(value, "append")
        yield message, field, repeated
        if field.type == field.TYPE_MESSAGE:
            for each in value if repeated else [value]:
                yield from fields_of(each)


def change(choose, model):
    message, field, repeated = choose.pick(list(fields_of(model)))
    value = getattr(message, field.name)
    if field.type == field.TYPE_STRING:
        new = choose.pick(WORDS)
    elif field.type == field.TYPE_BYTES:
        new = choose.raw(8)
    elif field.type == field.TYPE_ENUM:
        new = choose.pick(field.enum_type.values).number
    elif field.type == field.TYPE_INT32:
        new = choose.below(30) - 1
    else:
        new = choose.pick(INTEGERS)
    if repeated:
        place = choose.below(len(value))
        if choose.rarely():
            value.append(value[place])
        elif field.type == field.TYPE_MESSAGE or choose.rarely():
            del value[place]
        else:
            value[place] = new
    elif field.type == field.TYPE_MESSAGE or choose.rarely():
        message.ClearField(field.name)
    else:
        setattr(message, field.name, new)


def onnx_model(choose, folder):
    scheme = choose.pick([None, None, "int8-row", "uint4-g2"])
    model = onnx.load_from_string(model_bytes(scheme))
    for _ in range(choose.below(4)):
        change(choose, model)
    data = model.SerializeToString().replace(UNDECODABLE.encode(), b"\xff\xfe")
    (folder / "x.onnx").write_bytes(choose.damaged(data))
    (folder / "table.data").write_bytes(TABLE.tobytes())
    loaded = aq.load(folder / "x.onnx")
    assert all(isinstance(name, str) for name in loaded)
    for value in loaded.values():
        if isinstance(value, aq.QuantizedTensor):
            assert value.dequantize().shape == value.shape
    if scheme is None:
        (folder / "q.onnx").unlink(missing_ok=True)
        aq.quantize_checkpoint(folder / "x.onnx", folder / "q.onnx", "int8-row", method="minmax")
        for name, value in aq.load(folder / "q.onnx").items():
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and name in loaded:
                assert value.tobytes() == loaded[name].tobytes()
