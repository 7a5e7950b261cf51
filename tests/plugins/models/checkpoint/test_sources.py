"""Sources that are not local paths, and their revisions."""

import json
from pathlib import Path

import pytest

import anyquant as aq
from anyquant.extend import use_plugin
from anyquant.registry.entries import registry
from anyquant.registry.run_time import RUN_TIME

COMMANDS = [
    "quantize {} new",
    "dequantize {} new",
    "inspect {}",
    "compare {} out",
    "compare {} --schemes int8",
    "evaluate {} out --text text.txt",
]


@pytest.fixture
def store(command):
    """Registers ``store://NAME``, whose revisions are local folders."""

    def fetch(name, revision, outline):
        return Path(revision or "model") if name.startswith("store://") else None

    aq.register("source", "store", fetch)
    yield
    registry().remove(RUN_TIME)


@pytest.mark.usefixtures("store")
def test_a_registered_source_gets_the_name_and_the_revision(command):
    assert aq.quantize_checkpoint("store://m", "out").source == "store://m"
    assert len(aq.dequantize_checkpoint("store://m", "plain", revision="out")) == 10
    assert "10 quantized" in command("inspect store://m --revision out").out
    assert "10 tensors decoded" in command("dequantize store://m new --revision out").out
    compared = json.loads(command("compare store://m out --revision model --json").out)
    assert compared == json.loads(command("compare store://m out --json").out)
    assert "would become" in command("compare store://m --schemes int8 --revision out").out
    with pytest.raises(aq.SourceNotFoundError, match="other://m does not exist"):
        aq.quantize_checkpoint("other://m", "other")


@pytest.mark.parametrize("line", COMMANDS)
def test_a_local_path_has_no_revision(refusal, line):
    Path("text.txt").write_text("Some words.")
    error = refusal(f"{line.format('model')} --revision v1")
    assert "model is a local path, so it has no revision 'v1'" in error


@pytest.mark.parametrize("revision", ["", 3])
def test_a_revision_is_a_name(tmp_path, revision):
    with pytest.raises(aq.OptionError, match="a branch, a tag or a commit"):
        aq.quantize_checkpoint("store://m", tmp_path / "out", revision=revision)


def test_a_plugin_s_source_must_return_a_path(refusal):
    @aq.hookimpl
    def anyquant_sources(register):
        register("odd", lambda: lambda name, revision, outline: 3)

    with use_plugin(type("Plugin", (), {"anyquant_sources": anyquant_sources}), "odd"):
        assert "the source 'odd' returned 3, not a path" in refusal("inspect odd://m")
