"""When calibration runs out of memory, the command says so in one line, with what to lower."""

import pytest
import torch
from typer.testing import CliRunner

from anyquant.extend import namespace
from anyquant_plugins.models.cli.commands import app
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")


def on_the_host(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def on_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\n" + "Tip. " * 99)


@pytest.mark.parametrize("exhaust", [on_the_host, on_a_gpu])
def test_during_calibration(tmp_path, monkeypatch, exhaust):
    monkeypatch.chdir(tmp_path)
    write_language_model(tmp_path / "model")
    write_text(tmp_path / "a.txt")
    monkeypatch.setattr(namespace(torch.ones(1)).linalg, "cholesky", exhaust)
    line = "quantize model out --scheme int4-row --calibration a.txt --samples 2 --seq-len 16"
    result = CliRunner().invoke(app, line)
    last = result.stderr.splitlines()[-1]
    assert result.exit_code == 1
    assert last.startswith("error: there is not enough memory")
    assert "lower --samples or --seq-len" in last
    assert len(last) < 350
