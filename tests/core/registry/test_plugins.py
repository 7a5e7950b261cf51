import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import Kernels, params_from_range, use_plugin
from one_bit import Sign
from samples import assert_same_tensor, weights


def plugin(kind, name, value, **options):
    def hook(register):
        register(name, lambda: value, **options)

    return use_plugin(SimpleNamespace(**{f"anyquant_{kind}": aq.hookimpl(hook)}), f"{name}-plugin")


def test_a_format_works_with_every_suffix_and_in_files(tmp_path):
    with plugin("formats", "sign", Sign()):
        q = aq.quantize(np.float32([[1, -3], [2, 2]]), "sign-row", method="minmax")
        assert q.dequantize().tolist() == [[3, -3], [2, 2]]
        aq.save(tmp_path / "q.safetensors", {"q": q})
        assert_same_tensor(aq.load(tmp_path / "q.safetensors")["q"], q)
    with pytest.raises(aq.PluginError, match="needs the plugin 'sign-plugin'"):
        aq.load(tmp_path / "q.safetensors")


def test_a_method_gets_its_options():
    def shrink(blocks, *, by=2):
        return params_from_range(blocks.range.low / by, blocks.range.high / by, blocks.scheme)

    with plugin("methods", "shrink", shrink):
        assert aq.quantize(np.float32([28]), "int4", method="shrink", by=4).scale == 1


def test_a_method_s_bad_params_are_caught():
    with pytest.raises(aq.ScaleError, match="nonzero"):
        aq.quantize(weights(4), "int4", method=lambda blocks: aq.Params(0))


@pytest.mark.needs("numba")
def test_later_kernels_are_asked_first():
    class OnlyInt3(Kernels):
        def accepts(self, x, scheme):
            return scheme.element == aq.Int(3)

    x = weights(4)
    with plugin("kernels", "mine", OnlyInt3(), library="numpy"):
        assert [aq.which_kernels(x, s) for s in ("int3", "int4")] == ["mine", "numba"]
    assert aq.which_kernels(x, "int3") == "numba"


def test_a_clash_names_both_owners_and_changes_nothing():
    with (
        pytest.raises(aq.PluginError, match="'core' and 'fp8-plugin'"),
        plugin("formats", "fp8", Sign()),
    ):
        pass
    assert aq.get_format("fp8").name == "fp8_e4m3"


@pytest.mark.needs("anyquant_plugins.models", "typer")
def test_a_broken_entry_point_is_reported_and_the_rest_work(tmp_path):
    info = tmp_path / "strangers-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: strangers\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[anyquant]\nbad = missing_module\ngood = good_module\n")
    (tmp_path / "good_module.py").write_text(
        "import anyquant as aq\n@aq.hookimpl\ndef anyquant_formats(register):\n"
        "    register('int9', lambda: aq.Int(9))\n"
    )
    result = subprocess.run(
        [sys.executable, "-m", "anyquant", "list", "--json"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        check=True,
    )
    listed = json.loads(result.stdout)
    assert {"int9", "int8"} <= {entry["name"] for entry in listed["formats"]}
    assert "No module named 'missing_module'" in listed["broken_plugins"]["bad (missing_module)"]
