"""Static activations: calibrated from an .npz file, and run by ONNX Runtime."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization as theirs

import anyquant as aq
from onnx_models import TYPES, build, layer_inputs, layers, normal, operators, quantize, run

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]

SHAPES = {"first": (8, 4, 3, 3), "shift": (8,), "second": (4, 8, 3, 3), "linear": (64, 64)}
SHAPES |= {"bias": (64,), "last": (64, 16)}
MATMUL = "g (float[%s, 64] x) => (float[%s, 64] y) { y = MatMul(x, w) }"


def network(path, dtype="float32", **changed):
    text = f"""g ({TYPES[dtype]}[N, 4, 8, 8] x) => ({TYPES[dtype]}[N, 16] y) {{
        a = Conv(x, first, shift)
        b = Relu(a)
        c = Conv(b, second)
        d = Flatten(c)
        e = Gemm<transB = 1>(d, linear, bias)
        f = Relu(e)
        y = MatMul(f, last)
    }}"""
    constants = {name: normal(*shape, dtype=dtype) / 4 for name, shape in SHAPES.items()}
    return build(path, text, **constants | changed)


def images(count, seed, dtype="float32"):
    return {"x": normal(count, 4, 8, 8, seed=seed, dtype=dtype)}


def saved(folder, arrays, save=np.savez):
    save(folder / "inputs.npz", **arrays)
    return folder / "inputs.npz"


def sqnr(source, output, feed, **options):
    return aq.error(run(source, feed)[0], run(output, feed, exact=False, **options)[0]).sqnr_db


@pytest.fixture
def matmul(tmp_path):
    return build(tmp_path / "m.onnx", MATMUL % ("N", "N"), w=normal(64, 64))


def test_integer_kernels_run_it_at_least_as_closely_as_the_runtimes_own_quantizer(tmp_path):
    source, samples, feed = network(tmp_path / "m.onnx"), images(64, 1), images(64, 2)
    output, _ = quantize(source, calibration=saved(tmp_path, samples))
    ours = sqnr(source, output, feed, optimized=tmp_path / "fused.onnx")
    fused = [
        kind
        for kind in operators(tmp_path / "fused.onnx")
        if kind.endswith(("Conv", "Gemm", "Float"))
    ]
    assert fused == ["QLinearConv", "QLinearConv", "QGemm", "MatMulIntegerToFloat"]

    class Reader(theirs.CalibrationDataReader):
        feeds = iter([samples])

        def get_next(self):
            return next(self.feeds, None)

    theirs.quantize_static(source, tmp_path / "theirs.onnx", Reader(), per_channel=True)
    assert ours >= max(sqnr(source, tmp_path / "theirs.onnx", feed), 28)
    read = aq.load(tmp_path / "theirs.onnx")["linear_quantized"]
    assert aq.error(aq.load(source)["linear"], read).sqnr_db > 40


@pytest.mark.parametrize(
    ("scheme", "activations", "dtype"),
    [
        ("int8-row", "int8-asym", "float32"),
        ("int8-asym-row", "int8-asym", "float32"),
        ("int8", "int8-asym", "float32"),
        ("uint8-row", "int8", "float32"),
        ("int4-g32", "uint8", "float32"),
        ("fp8_e4m3-row", "int8-asym", "float32"),
        ("int8-row", "int16", "float32"),
        ("int8-row", "int8-asym", "float16"),
    ],
)
def test_fused_kernels_agree_with_onnxs_reference(tmp_path, scheme, activations, dtype):
    source, feed = network(tmp_path / "m.onnx", dtype), images(4, 2, dtype)
    inputs = saved(tmp_path, images(16, 1))
    output, _ = quantize(source, scheme, activations=activations, calibration=inputs)
    model = onnx.version_converter.convert_version(onnx.load(output), 21)
    (expected,) = ReferenceEvaluator(model).run(None, feed)
    assert aq.error(expected, run(output, feed)[0]).sqnr_db > 38  # a tie may round the other way
    assert sqnr(source, output, feed) > (15 if scheme == "int4-g32" else 22)


def test_signed_weights_come_with_a_warning_of_saturation(matmul, tmp_path):
    inputs = saved(tmp_path, {"x": normal(8, 64)})
    for activations, element in {"int8": "int8", "uint8": "int8", "int8-asym": "uint8"}.items():
        output, report = quantize(matmul, activations=activations, calibration=inputs, force=True)
        assert aq.load(output)["w"].scheme.element.name == element
        assert any("saturate" in notice for notice in report.notices) == (element == "int8")


def test_a_channel_of_tiny_weights_keeps_its_bias(tmp_path):
    first = normal(8, 4, 3, 3) / 4
    first[:2] *= 1e-9
    first[2] = 0
    source = network(tmp_path / "m.onnx", first=first, shift=np.full(8, 2, np.float32))
    output, _ = quantize(source, calibration=saved(tmp_path, images(64, 1)))
    assert sqnr(source, output, images(16, 2)) > 28


@pytest.mark.parametrize("observer", ["minmax", "percentile", "entropy"])
def test_the_params_are_the_observers_own(matmul, tmp_path, observer):
    x = normal(40, 64) ** 3
    inputs = saved(tmp_path, {"x": x}, np.savez_compressed)
    output, _ = quantize(matmul, calibration=inputs, observer=observer, samples=30)
    expected = aq.observer(observer, "uint8")
    for row in x[:30]:
        expected.update(row)
    params, stored = expected.params(), aq.load(output)
    assert (stored["x_scale"], stored["x_zero_point"]) == (params.scale, params.zero_point)


@pytest.mark.parametrize(
    ("batch", "arrays"),
    [
        ("4", lambda x: {"x": x}),
        ("N", lambda x: {"x": x.reshape(3, 4, 64).astype(">f8")}),
        ("N", lambda x: {"0/x": x[:5], "1/x": x[5:]}),
    ],
)
def test_each_layout_of_samples_is_read_to_its_end(tmp_path, batch, arrays):
    source = build(tmp_path / "m.onnx", MATMUL % (batch, batch), w=normal(64, 64))
    x = np.ones((12, 64), np.float32)
    x[-1, -1] = 510
    output, _ = quantize(source, calibration=saved(tmp_path, arrays(x)))
    assert aq.load(output)["x_scale"] == 2


def test_memory_does_not_grow_with_the_samples(matmul, tmp_path):
    peaks = []
    for count in (2, 2, 100):
        inputs = saved(tmp_path, {"x": np.ones((count, 512, 64), np.float32)})
        tracemalloc.start()
        quantize(matmul, calibration=inputs, force=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < inputs.stat().st_size / 20


def test_layers_inside_a_branch_keep_float_inputs(tmp_path):
    text = """g (float[N, 64] x, bool flag) => (float[N, 64] y) {
        a = MatMul(x, w)
        y = If(flag)<then_branch = t () => (float[N, 64] r) { r = MatMul(a, inner) },
                     else_branch = e () => (float[N, 64] s) { s = Neg(a) }>
    }"""
    source = build(tmp_path / "m.onnx", text, w=normal(64, 64), inner=normal(64, 64, seed=1))
    inputs = saved(tmp_path, {"x": normal(16, 64), "flag": np.arange(16) > 4})
    output, report = quantize(source, calibration=inputs)
    assert "inner: inside a subgraph, so the inputs stay in float." in report.notices
    assert sqnr(source, output, {"x": normal(4, 64), "flag": np.array(True)}) > 30
    with pytest.raises(aq.CalibrationError, match="no layer whose input can be observed"):
        quantize(source, calibration=inputs, ignore="w", force=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": None}, "inputs.npz: the file lacks the model's input ids"),
        ({"labels": np.ones(4)}, "'labels' is not an input of the model, whose inputs are x, "),
        (
            {"x": normal(4, 70)},
            r"x: the array's shape is \(4, 70\), and the model takes \(any, 72\)",
        ),
        ({"x": normal(5, 72)}, "differ in their numbers of samples: x has 5, image has 4"),
        ({"ids": normal(4, 3)}, "ids: the array is float32, and the model takes int64"),
        ({"x": np.full((4, 72), None)}, "x: the array holds Python objects"),
        ({"x": np.full((4, 72), 1e300)}, "x has values that float32 cannot hold"),
        ({"x": np.full((4, 72), np.nan)}, "x, on sample 0: .*NaN"),
    ],
)
def test_inputs_that_do_not_fit_the_graph(tmp_path, changes, message):
    arrays = {name: x for name, x in (layer_inputs() | changes).items() if x is not None}
    with pytest.raises(aq.AnyquantError, match=message):
        quantize(layers(tmp_path / "m.onnx"), calibration=saved(tmp_path, arrays))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inputs.npz", "m.onnx"]


def test_inputs_in_fortran_order_or_big_endian_give_the_same_scale(matmul, tmp_path):
    x = normal(6, 64)
    scales = []
    for array in (x, np.asfortranarray(x), x.astype(">f4")):
        inputs = saved(tmp_path, {"x": array})
        output, _ = quantize(matmul, calibration=inputs, samples=3, force=True)
        scales.append(float(aq.load(output)["x_scale"]))
    assert scales == [pytest.approx(np.ptp(x[:3]) / 255)] * 3


def test_too_few_samples_and_a_damaged_file(matmul, tmp_path):
    inputs = saved(tmp_path, {"x": normal(4, 64)})
    with pytest.raises(aq.CalibrationError, match="holds 4 samples, but 5 are needed"):
        quantize(matmul, calibration=inputs, samples=5)
    inputs.write_bytes(inputs.read_bytes()[:-40])
    with pytest.raises(aq.FileFormatError, match=r"inputs\.npz: the file is truncated or damaged"):
        quantize(matmul, calibration=inputs)


def test_a_sample_that_the_model_cannot_run_is_named(tmp_path):
    text = "g (int64[N] ids) => (float[N, 8] y) { x = Gather(table, ids) y = MatMul(x, w) }"
    source = build(tmp_path / "m.onnx", text, table=normal(4, 8), w=normal(8, 8))
    with pytest.raises(aq.CalibrationError, match="cannot run the model on sample 2"):
        quantize(source, calibration=saved(tmp_path, {"ids": np.array([0, 3, 4])}))


@pytest.mark.parametrize(
    ("scheme", "activations", "dtype"),
    [
        ("int8-row", "fp8_e4m3", "float32"),
        ("int8-row", "int8-row", "float32"),
        ("int8-g32", "int8-asym", "float32"),
        ("int8-row", "int16", "float16"),
    ],
)
def test_pairs_that_the_runtime_gets_wrong_are_refused(tmp_path, scheme, activations, dtype):
    source, inputs = network(tmp_path / "m.onnx", dtype), saved(tmp_path, images(2, 1))
    with pytest.raises(aq.SchemeError, match=activations):
        quantize(source, scheme, activations=activations, calibration=inputs)
