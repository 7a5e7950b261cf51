"""The examples' method and format, and a format with code, in every place that takes a name."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.cli import main
from one_bit import Sign
from paths import ROOT
from samples import assert_same_tensor

MEAN_CLIP = ROOT / "examples/mean-clip/anyquant_mean_clip.py"
X = np.random.default_rng(0).standard_t(2, (8, 128)).astype(np.float32)


@pytest.fixture(autouse=True)
def plugins():
    # Under other names than their own, which are taken where the examples are installed.
    ternary = runpy.run_path(ROOT / "examples/ternary/anyquant_ternary.py")
    aq.register("observer", "clip", runpy.run_path(MEAN_CLIP)["MeanClip"])
    aq.register("format", "trit", ternary["TERNARY"])
    aq.register("format", "sign", Sign())
    aq.register("scheme", "dyadic", aq.Scheme("trit", (64,)))
    aq.register("method", "dyadic:own", ternary["absmean"])
    with aq.use_backend("reference"):
        yield


CHOICES = pytest.mark.parametrize(
    ("precision", "method"),
    [("trit", "clip"), ("sign", "clip"), ("dyadic", "clip"), ("dyadic", "own")],
)


@CHOICES
def test_the_five_quantizers(precision, method, tmp_path):
    expected = aq.quantize(X, precision, method=method)
    assert not np.array_equal(expected.scale, aq.quantize(X, precision).scale)
    config = aq.QuantizationConfig(precision, calibration_method=method)
    model, restored = aq.ModelQuantizer(config), aq.ModelQuantizer(config)
    with model.calibration():
        model.calibrate("fc", X)
    model.save(tmp_path / "calibration.safetensors")
    restored.load(tmp_path / "calibration.safetensors")
    fp8 = aq.FP8Config(precision, delayed_scaling=None, calibration_method=method)
    for q in (
        restored.quantize_tensor(X, "fc"),
        aq.Quantizer.quantize_tensor(X, config),
        aq.TensorQuantizer(aq.QuantizerConfig(precision, calibration_method=method)).quantize(X),
        aq.FP8Quantizer(fp8).quantize(X),
    ):
        assert_same_tensor(q, expected)
    for scheme, target in (("symmetric", precision), (precision, None)):
        codes, params = aq.PostTrainingQuantization(scheme, target, method).quantize_tensor(X)
        np.testing.assert_array_equal(params.dequantize(codes), expected.dequantize())
    assert model.estimate_memory_savings(100).compression_ratio > 12


@pytest.mark.parametrize("precision", ["trit", "sign"])
def test_delayed_scaling_of_a_plugin_s_format(precision):
    quantizer, restored = (aq.FP8Quantizer(aq.FP8Config(precision)) for _ in range(2))
    first = quantizer.quantize(X)
    assert_same_tensor(first, aq.quantize(X, precision, method="minmax"))
    restored.load_state_dict(quantizer.state_dict())
    assert restored.quantize(X * 4).scale == first.scale
    assert restored.get_stats()[0][0] > 0


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    aq.save("in.safetensors", {"fc.weight": X})

    def run(flags):
        line = f"anyquant quantize in.safetensors out.safetensors {flags}"
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as stop:
            main()
        return capsys.readouterr().err if stop.value.code else aq.load("out.safetensors")

    return run


@CHOICES
def test_the_command_and_its_files(command, precision, method):
    written = command(f"--scheme {precision} --method {method}")
    assert_same_tensor(written["fc.weight"], aq.quantize(X, precision, method=method))


@pytest.mark.parametrize(
    ("scheme", "method", "key", "value"),
    [("trit-row", "clip", "multiple", 2.5), ("mxfp4", "minmax", "scale_rule", "ceil")],
)
def test_options_reach_the_method(command, scheme, method, key, value):
    q = command(f"--scheme {scheme} --method {method} --option {key}={value}")["fc.weight"]
    assert_same_tensor(q, aq.quantize(X, scheme, method=method, **{key: value}))
    assert not np.array_equal(q.scale, aq.quantize(X, scheme, method=method).scale)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--option multiple", "takes KEY=VALUE"),
        ("--option force=true", "not an option of the method"),
        ("--option negative_scales=False", "write negative_scales=false"),
        ("--option negative_scales=true --no-negative-scales", "given twice"),
        ("--method clip --option multipel=2", "did you mean 'multiple'"),
        ("--method clip --option multiple=big", "not 'big'"),
    ],
)
def test_a_bad_option_is_refused(command, flags, message):
    assert message in command(flags)
    assert not Path("out.safetensors").exists()


def test_the_minmax_observer_takes_a_scale_rule():
    params = aq.observer("minmax", "mxfp4", scale_rule="ceil").update(X).params()
    np.testing.assert_array_equal(params.scale, aq.quantize(X, "mxfp4", scale_rule="ceil").scale)


def test_the_tutorial_builds_the_first_example():
    page, source = (ROOT / "docs/plugins.md").read_text(encoding="utf-8"), MEAN_CLIP.read_text()
    first, _, later = page.partition("## A precision")
    steps = "".join(re.findall(r"^```py\n(.*?)^```", first, re.M | re.S))
    assert [*filter(None, steps.splitlines())] == [*filter(None, source.splitlines())]
    assert len(source.splitlines()) < 40
    (packaging,) = re.findall(r"^```toml\n(.*?)^```", page, re.M | re.S)
    assert packaging == MEAN_CLIP.with_name("pyproject.toml").read_text()
    folder = ROOT / "examples/sort-and-fit"
    others = "".join(p.read_text() for p in (*folder.glob("*.py"), *folder.glob("tests/*.py")))
    excerpts = re.findall(r"^```py\n(.*?)^```", later, re.M | re.S)
    assert excerpts
    assert [excerpt for excerpt in excerpts if excerpt not in others] == []


def test_the_examples_use_only_public_names():
    sources = "".join(path.read_text() for path in ROOT.glob("examples/*/anyquant_*.py"))
    sources += "".join(path.read_text() for path in ROOT.glob("examples/*/tests/*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (anyquant\S*)", sources, re.M))
    assert imported == {"anyquant", "anyquant.testing"}
    assert set(re.findall(r"from anyquant import (\w+)", sources)) == {"extend"}
