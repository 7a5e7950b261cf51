"""External data, and files that cannot be used."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.formats.onnx import save
from onnx_models import assert_close, build, layer_inputs, layers, normal, quantize, run

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]


@pytest.fixture
def source(tmp_path):
    return layers(tmp_path / "m.onnx")


@pytest.fixture
def external(source):
    path = source.parent / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(
        onnx.load(source), path, save_as_external_data=True, location="data", size_threshold=0
    )
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(model.SerializeToString())


def test_external_data_gives_the_same_model(source, external):
    assert (
        quantize(external, "int4-g32")[0].read_bytes()
        == quantize(source, "int4-g32")[0].read_bytes()
    )


def test_rows_are_read_alone(source, external):
    for checkpoint in map(open_checkpoint, (source, external)):
        for name, shape in {"table": (51, 41), "conv": (90, 3), "bias": (21,)}.items():
            rows = range(32, 50) if shape[0] > 50 else range(20)
            whole = checkpoint.read(name).reshape(shape)
            np.testing.assert_array_equal(checkpoint.read_rows(name, rows), whole[rows])


def test_a_model_too_large_for_one_file_gets_a_second(source, monkeypatch):
    expected = run(quantize(source, name="small.onnx")[0], layer_inputs())
    monkeypatch.setattr(save, "LARGEST_FILE", 5000)
    output, report = quantize(source)
    data = output.with_name("out.onnx.data")
    assert output.stat().st_size < 5000 < data.stat().st_size
    assert report.output_bytes == output.stat().st_size + data.stat().st_size
    assert_close(run(output, layer_inputs()), expected, 0)
    assert aq.load(output)["linear"].scheme == aq.get_scheme("int8-row")


def test_the_second_file_never_replaces_the_sources_data(external, monkeypatch):
    data = external.with_name("data").rename(external.with_name("out.onnx.data"))
    relocate(external, data.name)
    before = data.read_bytes()
    monkeypatch.setattr(save, "LARGEST_FILE", 5000)
    output, _ = quantize(external, force=True)
    assert data.read_bytes() == before
    assert_close(run(output, layer_inputs()), run(external, layer_inputs()), 2e-2)


def test_the_hub_caches_links_are_followed(external, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "data"):
        (snapshot / name).symlink_to(external.with_name(name))
    np.testing.assert_equal(aq.load(snapshot / "m.onnx"), aq.load(external))


@pytest.mark.parametrize("location", ["../moved", "{folder}/moved", "link", ""])
def test_data_outside_the_models_folder_is_not_read(external, tmp_path, location):
    external.with_name("data").rename(tmp_path / "moved")
    external.with_name("link").symlink_to(tmp_path / "moved")
    relocate(external, location.format(folder=tmp_path))
    with pytest.raises(aq.FileFormatError, match=r"m\.onnx: matmul: .*outside the model's folder"):
        aq.load(external)


def test_missing_and_truncated_data(external):
    data = external.with_name("data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(aq.FileFormatError, match=r"table: .*data is truncated"):
        quantize(external)
    data.unlink()
    with pytest.raises(aq.SourceNotFoundError, match=r"cannot read .*data"):
        quantize(external)


def test_truncated_and_foreign_files(source):
    whole = source.read_bytes()
    for data in (b"", whole[:2], whole[:999], whole[:-15], b"<html>Not found</html>"):
        source.write_bytes(data)
        with pytest.raises(
            aq.FileFormatError, match=r"m\.onnx: the file is truncated, or is not an ONNX"
        ):
            quantize(source)
    assert [path.name for path in source.parent.iterdir()] == ["m.onnx"]


def test_values_in_typed_fields_are_read_and_counted(tmp_path):
    text = "g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {%s}> { y = MatMul(x, w) }"
    path = build(tmp_path / "m.onnx", text % "1, 2, 3, 4")
    assert aq.load(path)["w"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(
        aq.FileFormatError, match=r"w: the tensor's values do not fill the shape \(2, 2\)"
    ):
        aq.load(build(path, text % "1, 2, 3"))


def test_a_quantized_model_is_not_quantized_again(source):
    quantize_dynamic(source, theirs := source.with_name("theirs.onnx"), ["MatMul"])
    for path in (quantize(source)[0], theirs):
        with pytest.raises(aq.CheckpointError, match=f"{path.name} is already quantized"):
            quantize(path, name="again.onnx")


def test_dequantizing_gives_the_weights_as_floats(source, tmp_path):
    output, _ = quantize(source, "int4-asym-g32")
    names = aq.dequantize_checkpoint(output, tmp_path / "floats.safetensors")
    assert sorted(names) == ["conv", "gemm", "linear", "matmul"]
    floats = aq.load(tmp_path / "floats.safetensors")
    np.testing.assert_array_equal(floats["matmul"], aq.load(output)["matmul"].dequantize())


def test_only_an_onnx_source_has_a_graph(source, tmp_path):
    aq.save(tmp_path / "w.safetensors", {"w": normal(8, 64)})
    with pytest.raises(aq.CheckpointError, match=r"w\.safetensors holds weights but no ONNX graph"):
        quantize(tmp_path / "w.safetensors")
    with pytest.raises(aq.AnyquantError, match=r"m\.onnx"):
        aq.quantize_checkpoint(source, tmp_path / "out", "int8-row", format="compressed-tensors")


def test_onnx_is_imported_only_for_its_own_files_and_names_its_extra(source, tmp_path):
    aq.save(tmp_path / "w.safetensors", {"w": normal(8, 64)})
    script = f"""
import sys, anyquant as aq
aq.load({str(tmp_path / "w.safetensors")!r})
assert "onnx" not in sys.modules
sys.modules["onnx"] = None
aq.load({str(source)!r})"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("needs onnx; install anyquant's onnx extra\n")
