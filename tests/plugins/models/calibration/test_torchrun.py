"""Under torchrun, the command's processes share a calibration."""

import json
import subprocess
import sys

import pytest

import anyquant as aq
from anyquant_plugins.models.calibration.ranks import RANKS
from tiny_models import write_language_model, write_text

pytestmark = [pytest.mark.needs("torch", "transformers"), pytest.mark.slow]

# This runs the command, and notes each Hessian's rows. The second rank can be made to die.
WORKER = """
import os, pathlib, sys
from anyquant_plugins.models.calibration.statistics import Regression
from anyquant_plugins.models.cli import main

join, log, last = Regression.join, pathlib.Path(f"rows-{os.environ['RANK']}"), int(sys.argv.pop(1))

def noted(sums, ranks):
    with log.open("a") as file:
        print(sums.count, file=file)
    if ranks.rank and len(log.read_text().split()) == last:
        os._exit(9)
    join(sums, ranks)

Regression.join = noted
main()
"""


def torchrun(folder, *arguments, dies_at=0):
    (folder / "worker.py").write_text(WORKER)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, *launcher, *local, "worker.py", str(dies_at), "quantize", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


def flags_of(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"scheme": "int4-g16", "method": "rotate,compensated", "include": "lm_head"}),
        ("mixtral", {"scheme": "fp8_e4m3", "activations": "fp8_e4m3", "method": "gptq"}),
    ],
)
def test_two_ranks_give_the_loss_of_one(tmp_path, kind, options):
    source, text = write_language_model(tmp_path / "m", kind), write_text(tmp_path / "text")
    options = {"calibration": text, "samples": 8, "seq_len": 32, **options}
    alone = aq.quantize_checkpoint(source, tmp_path / "alone", **options)
    run = torchrun(tmp_path, "m", "out", "--json", *flags_of(options))
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["loss"] == pytest.approx(alone.loss, rel=0.1)
    rows = [(tmp_path / f"rows-{rank}").read_text().split()[0] for rank in (0, 1)]
    assert rows == ["128", "128"]


def test_a_rank_that_dies_fails_the_run_which_then_resumes(tmp_path):
    source, text = write_language_model(tmp_path / "m"), write_text(tmp_path / "text")
    options = {"scheme": "int4-g16", "calibration": text, "samples": 8, "seq_len": 32}
    failed = torchrun(tmp_path, "m", "out", *flags_of(options), dies_at=6)
    assert failed.returncode
    assert not (tmp_path / "out").exists()
    run = torchrun(tmp_path, "m", "out", "--json", *flags_of(options))
    report, alone = (
        json.loads(run.stdout),
        aq.quantize_checkpoint(source, tmp_path / "o", **options),
    )
    assert "interrupted run had calibrated 10 layers" in report["notices"][-1]
    assert report["loss"] == pytest.approx(alone.loss, rel=0.1)


def test_a_block_method_is_refused_since_it_would_see_only_some_samples(tmp_path, monkeypatch):
    source, text = write_language_model(tmp_path / "m"), write_text(tmp_path / "text")
    monkeypatch.setattr(RANKS.get(), "count", 2)
    with pytest.raises(aq.OptionError, match="tuned needs every sample in one process"):
        aq.quantize_checkpoint(
            source, tmp_path / "o", "int4", method="gptq,tuned", calibration=text
        )
