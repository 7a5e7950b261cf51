"""A calibrated run goes on from the layers that it had finished."""

import pytest

import anyquant as aq
from anyquant.models.calibration.statistics import Regression
from samples import contents
from tiny_models import write_language_model, write_text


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
