"""The flags that a summary offers work when they are added to the command that printed them."""

import json
import re
from pathlib import Path

import pytest

from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers", "compressed_tensors")

FLAGS = re.compile(r"--[a-z-]+ \S*[^\s.,;]")
ONNX, GGUF = pytest.mark.needs("onnx", "onnxruntime", "tokenizers"), pytest.mark.needs("gguf")


def summary(command, line):
    result = command(f"quantize {line} --force --json")
    assert result.code == 0, (line, result.err)
    return json.loads(result.out)


def check_advice(command, line):
    """Check that the advice gives a smaller output, and return the summary that held it."""
    report = summary(command, line)
    flags = " ".join(FLAGS.findall(report["advice"]))
    if "--calibration" in flags:
        flags = f"{flags.replace('FILE', str(write_text(Path('a.txt'))))} --samples 4 --seq-len 16"
    assert flags, report["advice"]
    assert summary(command, f"{line} {flags}")["output_bytes"] < report["output_bytes"]
    return report


@pytest.mark.parametrize(
    "line",
    [
        "out",
        "out --format anyquant",
        "out.safetensors",
        "out --backend numpy",
        "out --runtime vllm",
        "out --scheme int4-g32",
        "out --scheme int4-g32 --runtime transformers",
        "out --scheme nf4",
        "out --scheme fp8_e4m3-row",
        "out --bits 5 --calibration a.txt --samples 4 --seq-len 16",
    ],
)
def test_a_language_model(command, tmp_path, line):
    sizes = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256}
    write_language_model(tmp_path / "llama", tie_word_embeddings=True, **sizes)
    write_text(tmp_path / "a.txt")
    check_advice(command, f"llama {line}")


@GGUF
def test_gguf(command, tmp_path):
    import gguf_models

    gguf_models.write_model(tmp_path / "llama", hidden_size=256)
    check_advice(command, "llama out.gguf")


@ONNX
@pytest.mark.parametrize("flags", ["", "--scheme int4-g32", "--calibration words.txt"])
def test_onnx(command, tmp_path, flags):
    from onnx_encoders import encoder, write_words

    encoder(tmp_path / "encoder")
    write_words(tmp_path / "words.txt")
    check_advice(command, f"encoder/onnx/model.onnx out.onnx {flags}")


@ONNX
def test_the_way_back_to_float_activations(command, tmp_path):
    from onnx_encoders import encoder
    from onnx_models import operators

    encoder(tmp_path / "encoder")
    report = summary(command, line := "encoder/onnx/model.onnx out.onnx")
    [notice] = [notice for notice in report["notices"] if "loses less" in notice]
    exact = summary(command, f"{line} {' '.join(FLAGS.findall(notice))}")
    assert "DynamicQuantizeLinear" not in operators(tmp_path / "out.onnx")
    assert len(exact["layers"]) == len(report["layers"])


@ONNX
def test_four_bits_are_not_offered_for_convolutions_which_would_keep_eight(command, tmp_path):
    from onnx_models import build, normal

    text = "g (float[N, 16, 8] x) => (float[N, 32, 6] y) { y = Conv(x, w) }"
    build(tmp_path / "m.onnx", text, w=normal(32, 16, 3))
    assert summary(command, "m.onnx out.onnx")["advice"] is None
