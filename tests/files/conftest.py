import sys
from types import SimpleNamespace

import pytest

from anyquant.cli import main
from samples import write_model


@pytest.fixture
def command(capsys, monkeypatch, tmp_path, threads):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["anyquant", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run
