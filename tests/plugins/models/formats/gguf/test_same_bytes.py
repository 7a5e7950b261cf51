"""An output, with its record, depends on neither the threads nor an interruption."""

import numpy as np
import pytest

import anyquant as aq
import gguf_models
from anyquant.dispatch.deferral import Deferral
from anyquant.dispatch.threads import use_threads

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers")


def use_kernels(monkeypatch, are_due):
    """A process loads the kernels only after some work, so a resumed run loads them later."""
    monkeypatch.setattr(Deferral, "is_over", lambda self, values: are_due)


def test_a_resumed_gguf_run_gives_the_same_bytes(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    source = gguf_models.write_model(tmp_path / "model", **sizes, tie_word_embeddings=True)
    text = {
        "calibration": gguf_models.write_text(tmp_path / "text.txt"),
        "samples": 4,
        "seq_len": 64,
    }
    whole, resumed = tmp_path / "whole.gguf", tmp_path / "resumed.gguf"

    def stop(name, done, total):
        if done == 4:
            raise KeyboardInterrupt

    use_kernels(monkeypatch, True)
    aq.quantize_checkpoint(source, whole, "Q4_K_M", **text)
    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(source, resumed, "Q4_K_M", **text, progress=stop)
    use_kernels(monkeypatch, False)
    aq.quantize_checkpoint(source, resumed, "Q4_K_M", **text)
    assert resumed.read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("scheme", ["int8-row", "q4_k"])
def test_the_record_does_not_depend_on_the_threads(scheme, tmp_path):
    weight = np.random.default_rng(0).standard_normal((4500, 512), np.float32)
    aq.save(source := tmp_path / "source.safetensors", {"fc.weight": weight})
    outputs = [tmp_path / f"{threads}.safetensors" for threads in (1, 3)]
    for output in outputs:
        with use_threads(int(output.stem)):
            aq.quantize_checkpoint(source, output, scheme)
    assert b"fc.weight=rounded," in outputs[0].read_bytes()
    assert outputs[0].read_bytes() == outputs[1].read_bytes()
