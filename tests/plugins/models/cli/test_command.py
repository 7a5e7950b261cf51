import json

import pytest
from safetensors.numpy import save_file

import anyquant as aq
from samples import weights

pytestmark = pytest.mark.versions


def test_quantize_inspect_dequantize(command):
    result = command("quantize model out/ --scheme int4-g64")
    assert result.code == 0
    assert "Quantizing: 0%" in result.err
    for text in (
        "layers in int4-g64",
        "4.25 in the quantized",
        "x smaller",
        "router: ",
    ):
        assert text in result.out
    assert "15 tensors, 10 quantized" in command("inspect out").out
    assert "10 tensors decoded" in command("dequantize out plain --dtype float16").out
    listed = json.loads(command("inspect plain --json").out)
    assert {tensor["dtype"] for tensor in listed["tensors"]} == {"float16", "bfloat16"}


def test_a_dry_run_prints_the_plan_and_fails_with_its_problems(command, tmp_path):
    result = command("quantize model out --scheme int8-row --dry-run")
    assert (result.code, result.out.count("int8-row (bf16 scale)")) == (0, 11)
    assert "Would write out" in result.out
    result = command("quantize model out --dry-run --ignore nothing")
    assert (result.code, "Problem: the ignore pattern" in result.out) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_shard_size_takes_units(command, tmp_path):
    assert command("quantize model out --scheme int4-g64 --shard-size 20KiB").code == 0
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 2
    assert "2.5GB" in command("quantize model other --shard-size large").err


def test_flags_reach_the_run(command):
    flags = "--scheme int5-row --format anyquant --ignore v_proj --include lm_head --threads 3"
    report = json.loads(command(f"quantize model out {flags} --no-negative-scales --json").out)
    assert (report["scheme"], report["format"], len(report["layers"])) == (
        "int5-row",
        "anyquant",
        9,
    )
    assert aq.load("out")["lm_head.weight"].scale.min() > 0
    assert aq.get_num_threads() == 3
    flags = "--scheme int8-row --method minmax --activations int8-row --backend reference"
    assert "by minmax" in command(f"quantize model out {flags} --force").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model out --scheme int4-64", "did you mean 'int4-g64'"),
        ("quantize model out --method best", "unknown method 'best'"),
        ("quantize model out --recipe absent.toml", "cannot read absent.toml"),
        ("quantize model out --recipe r.toml --scheme int8", "--scheme or --recipe"),
        ("evaluate model model --text absent.txt", "cannot read absent.txt"),
        ("quantize model out --backend tpu", "unknown backend 'tpu'"),
        ("quantize model out --threads 0", "positive integer"),
        ("quantize model out.safetensors", "is a folder"),
        ("quantize ./nowhere out", "./nowhere does not exist"),
        ("quantize model/config.json out", "not a safetensors file"),
        ("quantize model model/config.json/out", "overlaps"),
        ("dequantize model out --dtype int8", "dtype must be one of"),
        ("inspect .", "holds no .safetensors file"),
    ],
)
def test_bad_input_gets_one_line_and_a_nonzero_exit(command, tmp_path, line, message):
    result = command(line)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_names_are_shown_as_plain_text(command):
    save_file({"[red]w\x1b[2J": weights((2, 32))}, "odd.safetensors")
    for line in ("inspect odd.safetensors", "quantize odd.safetensors q.safetensors --dry-run"):
        assert "[red]w\\x1b[2J" in command(line).out


def test_list_shows_what_is_installed(command):
    shown = command("list").out
    assert all(
        name in shown for name in ("numpy", "numba", "fp8_e4m3", "mse", "compressed-tensors")
    )


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        (EOFError("Ran out of input"), 1, "a file or stream ended too early: Ran out of input"),
        (MemoryError(), 1, "there is not enough memory"),
        (OSError(5, "Input/output error", "a.bin"), 1, "Input/output error: 'a.bin'"),
        (KeyboardInterrupt(), 130, "the command was interrupted"),
    ],
)
def test_a_failure_from_elsewhere_is_named_in_one_line(
    command, monkeypatch, failure, code, message
):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr("anyquant_plugins.models.cli.commands.find_source", fail)
    result = command("inspect model")
    assert (result.code, result.err.count("\n")) == (code, 1)
    assert result.err.endswith(f"{message}\n")
