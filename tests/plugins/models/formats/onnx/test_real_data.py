"""Calibrating and evaluating on text, images and audio, with the files beside an ONNX model."""

import json

import numpy as np
import onnx
import pytest

import anyquant as aq
from manual import run_command
from onnx_encoders import WORDS, encoder, write_words
from onnx_models import build, layers, normal, operators, quantize, run

pytestmark = pytest.mark.needs("onnx", "onnxruntime", "tokenizers")


def evaluate(source, output, flags):
    return json.loads(
        run_command(f"anyquant evaluate {source.as_posix()} {output.as_posix()} {flags} --json")
    )


def input_scale(path, name):
    graph = onnx.load(path).graph
    [node] = [n for n in graph.node if n.op_type == "QuantizeLinear" and n.input[0] == name]
    [scale] = [tensor for tensor in graph.initializer if tensor.name == node.input[1]]
    return float(onnx.numpy_helper.to_array(scale))


def test_text_calibrates_and_the_run_reports_its_loss(tmp_path):
    source, text = encoder(tmp_path), write_words(tmp_path / "words.txt")
    output, report = quantize(source, calibration=text)
    assert "QuantizeLinear" in operators(output)
    assert 0 < report.loss < 1e-3


def test_the_samples_for_the_loss_are_not_calibrated_on(tmp_path):
    table = normal(200, 63)
    table[3] *= 50
    (text := tmp_path / "words.txt").write_text(" ".join([WORDS[2]] * 24 + [WORDS[3]] * 8))
    _, report = quantize(encoder(tmp_path, table=table), calibration=text, samples=4, seq_len=8)
    assert report.loss > 0.01


def test_evaluate_gives_the_cosine_of_the_runtime_s_own_results(tmp_path):
    source, text = encoder(tmp_path), write_words(tmp_path / "words.txt")
    output, _ = quantize(source, "int4-g32")
    result = evaluate(source, output, f"--text {text.as_posix()}")
    windows = np.reshape([WORDS.index(word) for word in text.read_text().split()[:128]], (4, 32))
    ids = np.insert(windows[:, :-1], 0, 1, axis=1)
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    a, b = (run(path, feed, exact=False)[0] for path in (source, output))
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    assert result["loss"] == pytest.approx(1 - cosines.mean(), rel=1e-2)


@pytest.mark.needs("torch", "transformers", "PIL")
def test_images_go_through_the_processor(tmp_path):
    import transformers as hf
    from PIL import Image

    processor = hf.ViTImageProcessor(size={"height": 8, "width": 8}, image_std=[0.25] * 3)
    processor.save_pretrained(tmp_path)
    text = """g (float[N, 3, 8, 8] pixel_values) => (float[N, 10] logits) {
        x = Flatten(pixel_values)
        logits = MatMul(x, w)
    }"""
    source = build(tmp_path / "m.onnx", text, w=normal(192, 10) / 20)
    (folder := tmp_path / "images").mkdir()
    for at in range(8):
        Image.new("RGB", (20, 30), (0, 255, 30 * at)).save(folder / f"{at}.png")
    output, report = quantize(source, calibration=folder, samples=8)
    assert input_scale(output, "x") == pytest.approx(4 / 255, rel=0.02)
    assert report.loss < 1e-3
    assert evaluate(source, output, f"--images {folder.as_posix()} --samples 8")["top1"] > 0.8


@pytest.mark.needs("torch", "transformers", "soundfile", "soxr")
def test_audio_goes_through_the_feature_extractor(tmp_path):
    import soundfile
    import transformers as hf

    hf.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    text = """g (float[N, T] input_values) => (float[F, 10] logits) {
        frames = Reshape(input_values, shape)
        logits = MatMul(frames, w)
    }"""
    source = build(tmp_path / "m.onnx", text, w=normal(160, 10) / 20, shape=np.array([-1, 160]))
    (folder := tmp_path / "sounds").mkdir()
    for at in range(4):
        soundfile.write(folder / f"{at}.wav", 0.1 * np.sin(np.arange(800) * (at + 1) / 5), 8000)
    output, report = quantize(source, calibration=folder, samples=4)
    assert input_scale(output, "frames") == pytest.approx(2 * 2**0.5 / 255, rel=0.1)
    assert report.loss < 1e-3
    assert evaluate(source, output, f"--audio {folder.as_posix()} --samples 4")["tokens"] == 40


def test_each_refusal_says_what_is_missing(tmp_path):
    text = write_words(tmp_path / "words.txt")
    with pytest.raises(aq.CheckpointError, match=r"takes no text, as its inputs are x, .*\.npz"):
        quantize(layers(tmp_path / "m.onnx"), calibration=text)
    with pytest.raises(aq.CheckpointError, match="also takes style"):
        quantize(encoder(tmp_path / "a", ", float[N] style"), calibration=text)
    source = encoder(tmp_path / "b")
    (tmp_path / "b" / "tokenizer.json").unlink()
    with pytest.raises(aq.CheckpointError, match=r"no tokenizer\.json beside it"):
        quantize(source, calibration=text)
