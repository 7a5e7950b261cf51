"""Sizes that no machine could meet are refused at once, and a lack of memory takes one line."""

import json
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vocab_size": 10**11}, "vocab_size"),
        ({"text_config": {"hidden_size": 1e11}}, "hidden_size"),
        ({"n_layer": 10**9}, "n_layer"),
        ({"depths": [2, 10**9]}, "depths"),
        ({"num_local_experts": 10**9}, "num_local_experts"),
        ({"num_labels": 10**9}, "num_labels"),
    ],
)
@pytest.mark.parametrize("rest", ["out", "out --calibration self"])
def test_in_a_config(refusal, settings, key, rest):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert f"config.json: {key} must be at most" in refusal(f"quantize model {rest}")


def test_large_settings_of_real_models_are_accepted(command):
    path = Path("model/config.json")
    settings = {"max_position_embeddings": 10**7, "num_labels": 21843, "label2id": {"depth": 20000}}
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert command("quantize model out").code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model out --calibration self --samples", "lower --samples or --seq-len"),
        ("quantize model out --calibration a.txt --seq-len", "lower --samples or --seq-len"),
        ("evaluate model model --text a.txt --samples", "lower --samples or --seq-len"),
        ("quantize model out --workers", "workers must be at most 1,024"),
        ("quantize model out --calibration self --method awq --option steps=", "at most 1,000"),
        ("quantize model out --calibration self --option passes=", "up to 100"),
    ],
)
def test_in_a_flag(refusal, line, message):
    Path("a.txt").write_text("some words")
    assert message in refusal(f"{line} {10**9}".replace("= ", "="))


def test_more_threads_than_can_start_do_no_harm(command):
    assert command(f"quantize model out --threads {10**9}").code == 0


def test_a_fault_of_the_program_keeps_its_traceback(command, monkeypatch):
    monkeypatch.setattr("anyquant_plugins.models.cli.commands.read_source", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command("inspect model")
