"""An ONNX output gets its source's side files, and replaces none that is there."""

import pytest

import anyquant as aq
from onnx_models import layers

pytestmark = [pytest.mark.needs("onnx", "onnxruntime"), pytest.mark.versions]

FILES = {"config.json": '{"model_type": "bert"}', "tokenizer.json": "{}"}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.suffix != ".onnx"}


@pytest.mark.parametrize("subfolder", ["", "onnx"])
def test_the_config_and_tokenizer_are_copied_but_nothing_else(tmp_path, subfolder):
    folder = write(tmp_path / "model", FILES | {"secrets.json": "{}", "train.txt": "a"})
    source = layers(write(folder / subfolder, {}) / "m.onnx")
    for force in (False, True):
        report = aq.quantize_checkpoint(source, tmp_path / "out" / "q.onnx", force=force)
        assert texts(tmp_path / "out") == FILES
    assert report.output_bytes == (tmp_path / "out" / "q.onnx").stat().st_size
    assert not any("Kept" in notice for notice in report.notices)


def test_an_output_beside_its_source_needs_no_copies(tmp_path):
    source = layers(write(write(tmp_path, FILES) / "onnx", {}) / "m.onnx")
    aq.quantize_checkpoint(source, source.with_name("q.onnx"))
    assert texts(source.parent) == {}


def test_a_voice_s_settings_take_the_output_s_name(tmp_path):
    source = layers(write(tmp_path, {"m.onnx.json": '{"audio": 1}'}) / "m.onnx")
    aq.quantize_checkpoint(source, tmp_path / "q.onnx")
    assert texts(tmp_path) == dict.fromkeys(["m.onnx.json", "q.onnx.json"], '{"audio": 1}')


def test_force_replaces_no_other_file_and_mixes_no_two_models(tmp_path):
    source = layers(write(tmp_path / "model", FILES | {"m.onnx.json": "{}"}) / "m.onnx")
    mine = {"config.json": "mine", "q.onnx.json": "mine too"}
    report = aq.quantize_checkpoint(source, write(tmp_path / "out", mine) / "q.onnx", force=True)
    assert texts(tmp_path / "out") == mine
    assert all(f"Kept {name}" in " ".join(report.notices) for name in mine)


@pytest.mark.parametrize("config", ['{"api_key": "x"}', "not JSON"])
def test_a_project_s_own_config_is_not_copied(tmp_path, config):
    source = layers(write(tmp_path / "app", FILES | {"config.json": config}) / "m.onnx")
    aq.quantize_checkpoint(source, tmp_path / "out" / "q.onnx")
    assert texts(tmp_path / "out") == {"tokenizer.json": "{}"}
