"""A text encoder gets dynamic 8-bit activations by default, but only where they are safe."""

import numpy as np
import onnx
import pytest

import anyquant as aq
from manual import run_command
from onnx_encoders import encoder
from onnx_models import normal, operators, quantize, run

pytestmark = [pytest.mark.needs("onnx", "onnxruntime", "tokenizers"), pytest.mark.versions]

IDS = np.arange(60).reshape(3, 20)
FEED = {"input_ids": IDS, "attention_mask": np.ones_like(IDS)}


def test_an_encoder_runs_on_integer_kernels_that_take_in_the_bias(tmp_path):
    source = encoder(tmp_path, bias=20 * normal(64))
    output, report = quantize(source)
    [actual] = run(output, FEED, optimized=tmp_path / "optimized.onnx")
    assert aq.error(run(source, FEED)[0], actual).sqnr_db > 30
    kinds = operators(tmp_path / "optimized.onnx")
    counts = map(kinds.count, ("MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMul", "Add"))
    assert list(counts) == [2, 1, 0, 1]
    assert {layer.name for layer in report.layers} == {"table", "query", "key", "out"}
    run_command(f"anyquant verify {source.as_posix()} {output.as_posix()}")


def test_no_pair_of_products_overflows_16_bits(tmp_path):
    output, report = quantize(encoder(tmp_path, out=np.abs(normal(64, 64))))
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(output).graph.initializer}
    for name in ("query", "key", "out"):
        codes = stored[name].astype(int)
        for part in (codes.clip(min=0), -codes.clip(max=0)):
            sums = np.add.reduceat(255 * part, range(0, len(part), 2))
            assert sums.max() < 2**15
        assert np.abs(codes).max() > 64
    sqnr = aq.error(np.abs(normal(64, 64)), aq.load(output)["out"].dequantize()).sqnr_db
    assert {layer.name: layer.sqnr_db for layer in report.layers}["out"] == pytest.approx(
        sqnr, 1e-3
    )


def test_an_outlier_on_a_special_token_keeps_the_activations_in_float(tmp_path):
    table = normal(200, 63)
    table[1, 0] = 1000
    output, report = quantize(source := encoder(tmp_path, table=table))
    assert "DynamicQuantizeLinear" not in operators(output)
    assert any("8-bit ones would lose" in notice for notice in report.notices)
    expected, actual = (run(path, FEED)[0][1:] for path in (source, output))
    assert aq.error(expected, actual).sqnr_db > 30


@pytest.mark.parametrize("case", ["cache", "no tokenizer", "scheme", "method"])
def test_other_models_and_the_user_s_choices_keep_float_activations(tmp_path, case):
    source = encoder(tmp_path, ", float[N, P] past_key" if case == "cache" else "")
    if case == "no tokenizer":
        (tmp_path / "tokenizer.json").unlink()
    options = {"scheme": {"scheme": "int8-row"}, "method": {"method": "minmax"}}.get(case, {})
    assert "DynamicQuantizeLinear" not in operators(quantize(source, **options)[0])


def test_a_broken_tokenizer_does_not_stop_the_run(tmp_path):
    source = encoder(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    output, report = quantize(source)
    assert "DynamicQuantizeLinear" not in operators(output)
    assert any("their trial failed" in notice for notice in report.notices)


def test_equal_constants_are_stored_once(tmp_path):
    model = onnx.load(source := encoder(tmp_path))
    nodes, model.graph.node[-1].output[0] = model.graph.node, "y0"
    for at, value in enumerate([2.0, 3.0, 2.0]):
        result = f"y{at + 1}" if at < 2 else "last_hidden_state"
        nodes.append(onnx.helper.make_node("Constant", [], [f"c{at}"], value_float=value))
        nodes.append(onnx.helper.make_node("Mul", [f"y{at}", f"c{at}"], [result]))
    onnx.save(model, source)
    output, _ = quantize(source)
    assert operators(output).count("Constant") == 2
    assert aq.error(run(source, FEED)[0], run(output, FEED)[0]).sqnr_db > 30
