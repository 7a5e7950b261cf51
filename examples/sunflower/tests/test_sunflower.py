import os
import subprocess
import sys

import numpy as np
import pytest

import anyquant as aq
from anyquant.testing import check_codec

WEIGHT = np.random.default_rng(0).standard_t(4, (64, 256)).astype(np.float32)
SCHEME = "sunflower-row-hrow"


def test_it_conforms():
    check_codec("sunflower")


def test_it_beats_the_best_quantizer_of_single_values():
    q = aq.quantize(WEIGHT, SCHEME)
    assert q.bits_per_value == 4.125
    assert aq.error(WEIGHT, q).sqnr_db > 20.8  # Lloyd and Max's 16 levels give 20.2.


def test_the_command_writes_a_file_that_names_the_plugin(tmp_path):
    pytest.importorskip("anyquant_plugins.models")
    pytest.importorskip("typer")

    def anyquant(line, disabled=""):
        command = [sys.executable, "-m", "anyquant", *line.split()]
        env = {**os.environ, "ANYQUANT_DISABLE_PLUGINS": disabled}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    aq.save(tmp_path / "in.safetensors", {"fc.weight": WEIGHT})
    anyquant(f"quantize in.safetensors q.safetensors --scheme {SCHEME}").check_returncode()
    loaded = aq.load(tmp_path / "q.safetensors")["fc.weight"]
    np.testing.assert_array_equal(loaded.dequantize(), aq.fake_quantize(WEIGHT, SCHEME))
    refused = anyquant("dequantize q.safetensors out.safetensors", disabled="sunflower")
    assert refused.returncode == 1
    assert "needs the plugin 'sunflower'" in " ".join(refused.stderr.split())
