import shlex
import sys
from types import SimpleNamespace

import pytest

from anyquant_plugins.models.cli import main
from samples import write_model


@pytest.fixture
def command(capsys, monkeypatch, tmp_path, threads):
    """Runs a command line in a folder that holds a small ``model``."""
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["anyquant", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def refusal(command, tmp_path):
    """The one line that a command fails with, having left nothing behind."""

    def run(line):
        before = sorted(tmp_path.iterdir())
        result = command(line)
        assert (result.code, result.out, result.err.count("\n")) == (1, "", 1), result
        assert sorted(tmp_path.iterdir()) == before
        return result.err

    return run
