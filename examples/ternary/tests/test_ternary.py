import json
import os
import subprocess
import sys

import numpy as np
import pytest

import anyquant as aq
from anyquant.testing import check_format, check_method

WEIGHT = np.random.default_rng(0).standard_normal((32, 128), np.float32)


def test_it_conforms():
    check_format("ternary")
    check_method("absmean", "ternary64")


def test_values_take_three_levels():
    q = aq.quantize(np.float32([-4, -1, 1.5, 3]), "ternary", method="minmax")
    assert q.dequantize().tolist() == [-4, 0, 0, 4]


def test_the_tuned_kernels_serve_it():
    pytest.importorskip("numba")
    assert aq.which_kernels(WEIGHT, "ternary64", backend="numpy") == "numba"


def test_the_command_writes_a_file_that_needs_no_plugin(tmp_path):
    pytest.importorskip("anyquant_plugins.models")
    pytest.importorskip("typer")

    def anyquant(line, disabled=""):
        command = [sys.executable, "-m", "anyquant", *line.split(), "--json"]
        env = {**os.environ, "ANYQUANT_DISABLE_PLUGINS": disabled}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))

    aq.save(tmp_path / "in.safetensors", {"fc.weight": WEIGHT})
    report = anyquant("quantize in.safetensors q.safetensors --scheme ternary64 --method absmean")
    assert report["bits_per_weight"] == 2.25
    anyquant("dequantize q.safetensors out.safetensors", disabled="ternary")
    expected = aq.fake_quantize(WEIGHT, "ternary64", method="absmean")
    np.testing.assert_array_equal(aq.load(tmp_path / "out.safetensors")["fc.weight"], expected)
