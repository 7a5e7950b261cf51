"""A calibrated run goes on from the layers that it had finished."""

from functools import partial

import pytest

import anyquant as aq
from anyquant_plugins.models.calibration.statistics import Regression
from samples import contents
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"scheme": "int4-g16"}),
        ("llama", {"scheme": "int8-row", "method": "smoothquant", "activations": "int8-asym"}),
        ("gpt2", {"scheme": "int4-asym-g16", "method": "gptq", "format": "anyquant", "bits": 6}),
    ],
)
def test_an_interrupted_calibration_gives_the_same_bytes(tmp_path, monkeypatch, kind, options):
    source, text = write_language_model(tmp_path / "m", kind), write_text(tmp_path / "text")
    options = {"calibration": text, "samples": 4, "seq_len": 16, **options}
    solved, drifts = [], Regression.drifts
    monkeypatch.setattr(Regression, "drifts", lambda self: solved.append(1) or drifts(self))

    def late(name, done, total):
        if done > total / 2:  # within the second block
            raise KeyboardInterrupt

    expected = aq.quantize_checkpoint(source, tmp_path / "undisturbed", **options)
    groups = len(solved)
    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(source, tmp_path / "out", **options, progress=late)
    with pytest.raises(aq.OutputExistsError, match="differs in: option calibration"):
        aq.quantize_checkpoint(source, tmp_path / "out", **options | {"samples": 5})
    solved.clear()
    report = aq.quantize_checkpoint(source, tmp_path / "out", **options)
    assert 0 < len(solved) <= groups / 2
    assert contents(tmp_path / "out") == contents(tmp_path / "undisturbed")
    assert report.notices[:-1] == expected.notices
    assert "interrupted run had calibrated" in report.notices[-1]


@pytest.mark.parametrize(
    ("kind", "config", "options", "layer"),
    [
        ("gpt2", {}, {"include": ["wte", "wpe"]}, 1),
        ("mixtral", {"num_local_experts": 10, "num_hidden_layers": 1}, {}, 6),
    ],
)
def test_layers_that_are_captured_together_resume_alike(tmp_path, kind, config, options, layer):
    source = write_language_model(tmp_path / "m", kind, **config)
    options = options | {"calibration": write_text(tmp_path / "text"), "samples": 8, "seq_len": 16}
    run = partial(aq.quantize_checkpoint, source, scheme="int4-g16", format="anyquant", **options)

    def stop(name, done, total):
        if done == layer:
            raise KeyboardInterrupt

    run(tmp_path / "undisturbed")
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", progress=stop)
    run(tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "undisturbed")
