"""What an ONNX model gets when the user names no scheme."""

import re
import shlex

import numpy as np
import onnx
import pytest

import anyquant as aq
from manual import run_command
from onnx_models import build, normal, quantize, run

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]


@pytest.fixture
def source(tmp_path):
    """A token table, a layer and a head, with names like those that Torch's exporter gives."""
    text = """
    g (int64[N] ids) => (float[N, 4] y) {
        tokens = Gather(table, ids)
        hidden = MatMul(tokens, first)
        y = MatMul(hidden, second)
    }"""
    weights = {"table": normal(200, 64), "first": normal(64, 64), "second": normal(64, 4)}
    model = onnx.load(path := build(tmp_path / "model.onnx", text, **weights))
    model.graph.node[2].name = "/bbox_predictor/layers.0/MatMul"
    onnx.save(model, path)
    return path


def test_the_table_is_quantized_and_the_head_is_kept(source):
    output, report = quantize(source)
    assert {layer.name for layer in report.layers} == {"table", "first"}
    assert report.skipped == {"second": "output head"}
    (expected,), (actual,) = (run(path, {"ids": np.arange(50)}) for path in (source, output))
    assert aq.error(expected, actual).cosine > 0.999


def test_the_summary_s_way_to_go_smaller_works(source):
    output, report = quantize(source)
    flags, smaller = re.search(r"use (.*)\.$", report.advice)[1], source.with_name("smaller.onnx")
    run_command(f"anyquant quantize {shlex.quote(str(source))} {shlex.quote(str(smaller))} {flags}")
    assert smaller.stat().st_size < 0.8 * output.stat().st_size
