"""Entries made at run time, and installed plugins that are disabled, broken or missing."""

import json
from functools import partial

import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import Kernels
from anyquant.observers.extremes import MinMax
from anyquant.registry.entries import registry
from anyquant.registry.run_time import RUN_TIME
from installed_plugins import python_with_plugins

X = np.float32([1, -2, 4])


def test_running_a_cell_again_replaces_the_entry():
    for bits in (9, 10):
        aq.register("format", "Wide", aq.Int(bits))
        aq.register("method", "fixed", lambda blocks, scale=bits: aq.Params(scale))
        q = aq.quantize(X, "wide-row", method="fixed")
        assert (q.scheme.element.bits, q.scale) == (bits, bits)


def test_the_latest_kernels_are_asked_first():
    for name in ("first", "second", "first"):
        aq.register("kernels", name, Kernels(), library="numpy")
        assert aq.which_kernels(X, "int8", backend="numpy") == name


@pytest.mark.parametrize(
    ("kind", "name", "value", "owner"),
    [
        ("format", "FP8", aq.Int(9), "core"),
        ("observer", "cosine", MinMax, "cosine"),
        ("method", "percentile", print, "core"),
        ("scheme", "int4-g64", aq.Scheme(aq.Int(9)), "core"),
    ],
)
def test_an_installed_name_is_neither_replaced_nor_hidden(kind, name, value, owner):
    with pytest.raises(aq.PluginError, match=f"belongs to plugin '{owner}'"):
        aq.register(kind, name, value)
    assert RUN_TIME not in {entry.plugin for entry in registry().entries(f"{kind}s")}


@pytest.mark.parametrize(
    ("arguments", "library", "message"),
    [
        (("cipher", "x", print), None, "choose from .*format, codec"),
        (("format", "x", "int8"), None, "takes a Format object"),
        (("observer", "x", MinMax()), None, "takes a Calibrator class"),
        (("format", "my-int", aq.Int(9)), None, "letters, digits"),
        (("method", None, print), None, "letters, digits"),
        (("kernels", "x", Kernels()), None, "needs library="),
        (("kernels", "x", Kernels()), "numpy.ma", "a top-level package"),
        (("method", "x", print), "numpy", "is for a backend or kernels"),
    ],
)
def test_a_bad_registration_is_refused(arguments, library, message):
    with pytest.raises(aq.OptionError, match=message):
        aq.register(*arguments, library=library)


@pytest.fixture
def python(tmp_path):
    return partial(python_with_plugins, tmp_path)


@pytest.mark.needs("anyquant_plugins.models", "typer")
def test_list_reports_disabled_and_broken_plugins(python, tmp_path):
    result = python(
        *("-m", "anyquant", "list"),
        disabled=" Noisy,cosin, core,,torch",
        noisy="open('imported', 'w').close()",
        exits="raise SystemExit('no licence')",
        unmarked="def anyquant_formats(register): ...",
    )
    assert result.returncode == 0
    assert not (tmp_path / "imported").exists()
    for text in (
        "Disabled plugin noisy",
        "Broken plugin exits (exits): SystemExit: no licence",
        "Broken plugin unmarked (unmarked): TypeError: it implements no hook",
        "  cosine ",
        "  int8 ",
    ):
        assert text in result.stdout
    assert "'cosin' in ANYQUANT_DISABLE_PLUGINS is no installed plugin; did you" in result.stderr
    assert "'core' in ANYQUANT_DISABLE_PLUGINS cannot be disabled" in result.stderr


def test_saved_observers_name_the_plugin_they_need(python, tmp_path):
    aq.observer("kl", "int8").update(X).save(tmp_path / "state.safetensors")
    script = "import anyquant as aq; aq.load_observer('state.safetensors')"
    message = "PluginError: state.safetensors: observer 'entropy' needs the plugin 'entropy'"
    assert message in python("-c", script, disabled="entropy").stderr


def test_a_plugin_that_is_imported_first_and_looks_up_a_name_still_registers(python):
    source = (
        "import anyquant as aq\nEARLY = aq.get_scheme('int5-g8')\n@aq.hookimpl\n"
        "def anyquant_schemes(register):\n    register('early', lambda: EARLY)\n"
    )
    script = "import early, anyquant as aq; print(list(aq.get_scheme('early').block))"
    result = python("-W", "error", "-c", script, early=source)
    assert (result.stderr, json.loads(result.stdout)) == ("", [8])
