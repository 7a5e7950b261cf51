"""The rewrite and the block method of examples/sort-and-fit help a model, from the command."""

import json
import runpy
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import anyquant.extend as ax
from anyquant_plugins.models.cli.commands import app
from paths import ROOT
from tiny_models import load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")


def test_each_example_lowers_the_error_from_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load_float32(write_language_model(tmp_path / "model", hidden_size=64))
    for name, weight in model.state_dict().items():
        # Every fourth channel of the residual stream is small, and is read by large weights.
        if "o_proj" in name or "down_proj" in name:
            weight[::4] /= 8
        elif weight.ndim == 2:
            weight[:, ::4] *= 1 / 8 if "embed" in name else 8
    model.save_pretrained("model")
    write_text(tmp_path / "text.txt", 5000)
    ids = torch.randint(4, 60, (32, 64), generator=torch.Generator().manual_seed(0))

    def error(method, flags=""):
        line = f"quantize model {method} --scheme int4-g16 --method {method} --json {flags}"
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert json.loads(result.stdout)["method"] == method
        with torch.no_grad():
            return float((load_float32(method)(ids).logits - model(ids).logits).norm())

    files = sorted(ROOT.glob("examples/sort-and-fit/anyquant_*.py"))
    assert all(len(path.read_text().splitlines()) <= 80 for path in files)
    hooks = {key: value for path in files for key, value in runpy.run_path(path).items()}
    with ax.use_plugin(SimpleNamespace(**hooks), "sort-and-fit"):
        plain, ordered = error("minmax"), error("sort_channels,minmax")
        data = "--calibration text.txt --samples 32 --seq-len 64 --option steps=6"
        fitted = error("sort_channels,minmax,fit_scales", data)
    assert ordered < 0.6 * plain
    assert fitted < 0.97 * ordered
