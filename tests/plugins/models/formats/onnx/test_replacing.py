"""An ONNX output's second file goes with it, and nobody else's does."""

import onnx
import pytest

from anyquant_plugins.models.formats.onnx import save
from onnx_models import layers, quantize

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]


@pytest.fixture
def source(tmp_path):
    return layers(tmp_path / "m.onnx")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_earlier_outputs_data_file_goes(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(save, "LARGEST_FILE", 5000)
        quantize(source)
    assert names(tmp_path) == ["m.onnx", "out.onnx", "out.onnx.data"]
    quantize(source, force=True)
    assert names(tmp_path) == ["m.onnx", "out.onnx"]


def test_a_file_that_only_has_the_name_stays(source, tmp_path):
    quantize(source)
    (tmp_path / "out.onnx.data").write_text("mine")
    quantize(source, force=True)
    assert (tmp_path / "out.onnx.data").read_text() == "mine"


def test_the_data_of_a_float_model_stays(source, tmp_path):
    out = tmp_path / "out.onnx"
    onnx.save(onnx.load(source), out, save_as_external_data=True, location="out.onnx.data")
    quantize(source, force=True)
    assert names(tmp_path) == ["m.onnx", "out.onnx", "out.onnx.data"]
