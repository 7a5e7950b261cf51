import json
import subprocess
import sys

import numpy as np
import pytest

import anyquant as aq
from anyquant.testing import check_observer


def test_it_conforms():
    check_observer("mean_clip")


def test_it_clips_at_a_multiple_of_the_mean_but_not_beyond_the_peak():
    x = np.float32([1] * 99 + [-101])
    assert aq.quantize(x, "int4", method="mean_clip", multiple=3.5).scale == pytest.approx(1)
    assert aq.quantize(x, "int4", method="mean_clip", multiple=99).scale == pytest.approx(101 / 7)


@pytest.mark.parametrize("multiple", [0, float("nan"), "eight"])
def test_a_bad_multiple_is_refused(multiple):
    with pytest.raises(aq.OptionError, match="multiple must be"):
        aq.observer("mean_clip", "int8", multiple=multiple)


def test_the_command_uses_it(tmp_path):
    pytest.importorskip("anyquant_plugins.models")
    pytest.importorskip("typer")
    weight = np.random.default_rng(0).laplace(size=(32, 128)).astype(np.float32)
    aq.save(tmp_path / "in.safetensors", {"fc.weight": weight})
    line = "quantize in.safetensors out.safetensors --scheme int4-row --json"
    line += " --method mean_clip --option multiple=4"
    printed = subprocess.check_output(
        [sys.executable, "-m", "anyquant", *line.split()], cwd=tmp_path
    )
    assert json.loads(printed)["method"] == "mean_clip"
    scale = aq.load(tmp_path / "out.safetensors")["fc.weight"].scale
    limit = np.minimum(4 * np.abs(weight).mean(axis=1), np.abs(weight).max(axis=1))
    np.testing.assert_allclose(scale[:, 0], limit / 7, rtol=1e-5)
