"""Our kernels check themselves on a device, and a user who lacks them is told once."""

import json
import sys
import warnings
from functools import cache

import pytest
import torch
from typer.testing import CliRunner

import anyquant as aq
from anyquant_backends.kernels import self_check
from anyquant_backends.torch import cuda
from anyquant_plugins.models.cli import gpu_check, gpu_layers, gpu_timing
from anyquant_plugins.models.cli.commands import app
from simulated_device import DEVICE

pytestmark = pytest.mark.needs("torch")

HAS_CUPY, CAPABILITY = cuda._has_cupy.__wrapped__, cuda.capability.__wrapped__


@pytest.fixture
def check(gpu, monkeypatch):
    monkeypatch.setattr(self_check, "PROBLEMS", {})
    monkeypatch.setattr(gpu_check, "SCHEMES", {"int4-g128": "bfloat16"})
    monkeypatch.setattr(gpu_check, "TIMED_SIZE", 128)
    monkeypatch.setattr(gpu_layers, "RECIPES", ["current"])
    monkeypatch.setattr(gpu_timing, "CALLS", 1)
    monkeypatch.setattr(gpu_timing, "RUNS", 1)
    gpu(cupy=True)
    yield lambda *flags: CliRunner().invoke(app, ["list", "--check", *flags])
    self_check.PROBLEMS.clear()


def test_the_command_probes_kernels_and_products_and_times_them(check):
    run = check()
    assert run.exit_code == 0, run.output
    paths = ["kernel minmax", "kernel decode", "kernel multiply", "int8 product", "and fp8_e4m3 in"]
    for part in (f"torch {torch.__version__}", "torch on sim:0", *paths, "bandwidth", "batch 1"):
        assert part in run.stdout
    assert run.stdout.endswith(f"All {len(self_check.PROBLEMS)} checks passed.\n")


def test_the_command_fails_if_kernels_cannot_be_launched(check, monkeypatch):
    monkeypatch.setattr(cuda, "launch_on", lambda *_: 1 / 0)
    with pytest.warns(aq.AnyquantWarning, match="Please report"):
        run = check("--json")
    (gpu,) = [gpu for gpu in json.loads(run.stdout)["gpus"] if gpu["device"] == "sim:0"]
    assert run.exit_code == 1
    assert {(row["path"].split()[0], row["problem"]) for row in gpu["checks"]} == {
        ("The", "ZeroDivisionError: division by zero"),
        ("Torch's", None),
    }


@pytest.fixture
def notices(gpu, monkeypatch):
    """CuPy is not installed. The result counts the notices of that."""
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(cuda, "_has_cupy", cache(HAS_CUPY))
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        yield lambda: sum("CuPy is not installed" in str(own.message) for own in warned)


def test_missing_cupy_is_named_once_and_only_where_it_would_help(notices):
    x = torch.randn(4, 64)
    aq.quantize(x, "int8").dequantize()
    aq.quantize(x.to("meta"), "int8")
    aq.quantize(x.to(DEVICE), "int8", backend="reference")
    aq.fake_quantize(x.to(DEVICE), aq.Scheme(aq.Int(11)))
    assert notices() == 0
    for scheme in ("int8", "nf4"):
        aq.quantize(x.to(DEVICE), scheme).dequantize()
        assert notices() == 1


def test_missing_cupy_is_not_named_on_other_makers_devices(notices, monkeypatch):
    monkeypatch.setattr(cuda, "capability", CAPABILITY)
    aq.quantize(torch.randn(4, 64).to(DEVICE), "int8")
    assert notices() == 0
    monkeypatch.setattr(torch.version, "hip", "7.0")  # AMD's devices are called "cuda" too.
    assert CAPABILITY(torch.device("cuda", 0)) == 0
