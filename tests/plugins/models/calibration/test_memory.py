"""Calibration says what memory it needs, and keeps large activations on the disk."""

import errno
import tempfile
from types import SimpleNamespace

import psutil
import pytest
import torch

import anyquant as aq
from anyquant_plugins.models.frameworks.torch import shelf
from samples import contents
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers", "psutil")


@pytest.fixture
def run(tmp_path):
    source, text = write_language_model(tmp_path / "m"), write_text(tmp_path / "text")
    data = {"calibration": text, "samples": 4, "seq_len": 16}
    return lambda name, **more: aq.quantize_checkpoint(
        source, tmp_path / name, "int4-g16", **data, **more
    )


def test_a_run_that_cannot_fit_is_refused_before_it_starts(tmp_path, monkeypatch, run):
    assert "Calibrating will take about 0.7 GB of memory." in run("out", dry_run=True).notices
    for name in ("virtual_memory", "swap_memory"):
        monkeypatch.setattr(psutil, name, lambda: SimpleNamespace(total=10**8))
    assert "this machine has 0.2 GB" in run("out", dry_run=True).problems[0]
    with pytest.raises(aq.CalibrationError, match=r"needs about 0\.7 GB"):
        run("out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "text"]


@pytest.mark.parametrize("is_full", [False, True])
def test_activations_on_the_disk_give_the_same_bytes(tmp_path, monkeypatch, run, is_full):
    def refuse():
        raise OSError(errno.ENOSPC, "No space left on device")

    run("memory", method="compensated,tuned", steps=2)
    (folder := tmp_path / "temporary").mkdir()
    mapped, from_file = [], torch.from_file
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(torch, "from_file", lambda *a, **k: mapped.append(a) or from_file(*a, **k))
    for name in ("_LEAST_TOTAL", "_LEAST_FILE"):
        monkeypatch.setattr(shelf, name, 1)
    if is_full:
        monkeypatch.setattr(shelf, "NamedTemporaryFile", refuse)
    run("disk", method="compensated,tuned", steps=2)
    assert contents(tmp_path / "disk") == contents(tmp_path / "memory")
    assert bool(mapped) != is_full
    assert not list(folder.iterdir())
