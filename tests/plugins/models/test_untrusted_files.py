"""Files that were made to do harm, or that fuzzing found."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyquant as aq
from anyquant_plugins.models.data.corpus import read_corpus
from fuzz.targets import joined, split
from samples import assert_same_bits, weights, write_model

pytestmark = pytest.mark.needs("onnx")

ENTRY = '{"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}'
HOSTILE = "[bold]w[/]\x1b]0;title\a\x9b2J\u202e\r\n"


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "..\\x", "{root}/x", "/{root}/x", "\\{root}/x", "C:x", "x\0"]
)
def test_an_index_names_nothing_outside_its_folder(refusal, tmp_path, name):
    Path("model/model.safetensors").rename("x")
    index = {"weight_map": {"lm_head.weight": name.format(root=tmp_path)}}
    Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    assert "not a file within its folder" in refusal("inspect model")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (f'{{"w": {ENTRY}, "w": {ENTRY}}}', "has the key 'w' twice"),
        (f'{{"v": {ENTRY}, "w": {ENTRY}}}', "overlaps"),
        (f'{{"w": {ENTRY.replace("[0, 1]", "[1, 2]")}}}', "follows a gap"),
        (f'{{"w": {ENTRY.replace("[0, 1]", "[-1, 0]")}}}', "overlaps"),
        (f'{{"w": {ENTRY.replace("[0, 1]", "[false, true]")}}}', "no consistent shape"),
        (f'{{"w": {ENTRY.replace("[1]", "[-1, -1]")}}}', "no consistent shape"),
        (f'{{"w": {ENTRY.replace("1]", f"{2**50}]")}}}', "is truncated"),
        (f'{{"\\ud800": {ENTRY}}}', "is not Unicode text"),
        ('{"w": ' + "[" * 200 + "]" * 200 + "}", "nested more than 64 levels"),
        ('{"w": ' + "[" * 10**6, "nested more than 64 levels"),
    ],
    ids=lambda text: text[:40],
)
def test_a_header_is_checked_before_anything_is_read(refusal, header, message):
    Path("x.safetensors").write_bytes(joined(header.encode(), b"\0"))
    assert message in refusal("quantize x.safetensors out.safetensors")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_json_over_100_mb_is_not_read(refusal, name):
    Path("model", name).write_bytes((10**8 + 1).to_bytes(8, "little") + b"{")
    os.truncate(Path("model", name), 10**8 + 9)
    assert "over 100 MB is refused" in refusal("inspect model")


def test_a_config_may_repeat_a_key_as_in_transformers_but_an_index_may_not(command, refusal):
    Path("model/config.json").write_text('{"a": 1, "a": 2}')
    command("quantize model out")
    assert json.loads(Path("out/config.json").read_text())["a"] == 2
    Path("model/model.safetensors").rename("model/x")
    Path("model/model.safetensors.index.json").write_text('{"weight_map": {"w": "x", "w": "y"}}')
    assert "has the key 'w' twice" in refusal("inspect model")


def test_a_config_that_could_be_parsed_but_not_written_is_refused(refusal):
    Path("model/config.json").write_text('{"a": ' * 500 + "1" + "}" * 500)
    assert "config.json is nested more than 64 levels" in refusal("quantize model out")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_pipe_is_not_waited_for(refusal, name):
    Path("model", name).unlink()
    os.mkfifo(Path("model", name))
    assert f"{name} is not a regular file" in refusal("quantize model out")


def test_a_huge_count_of_shards_costs_nothing(refusal):
    Path("model/model.safetensors").rename(f"model/model-1-of-{'9' * 200}.safetensors")
    assert "lacks the shard model-2-of-999" in refusal("inspect model")


def with_changed_scheme(path, scheme, change):
    q = aq.quantize(weights((2, 32)), scheme)
    aq.save(path, {"w": q})
    header, body = split(path.read_bytes())
    record = json.loads(header["__metadata__"]["anyquant"])
    change(record["schemes"][0])
    header["__metadata__"]["anyquant"] = json.dumps(record)
    path.write_bytes(joined(header, body))
    return q


def nest(description):
    for _ in range(40):
        description["scale_dtype"] = dict(description)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (nest, "levels of scales"),
        (lambda scheme: scheme["element"].update(signed=-(2**40)), "signed cannot be"),
        (
            lambda scheme: scheme.update(element={"kind": "codebook", "values": "01", "name": ""}),
            "values cannot be",
        ),
    ],
)
def test_a_scheme_that_would_take_no_end_of_time_or_memory(tmp_path, change, message):
    with_changed_scheme(tmp_path / "x", "int8", change)
    with pytest.raises(aq.FileFormatError, match=message):
        aq.load(tmp_path / "x")


def test_what_cannot_be_read_is_not_written(tmp_path):
    scheme = aq.get_scheme("int8")
    for _ in range(6):
        scheme = aq.Scheme("int8", scale_dtype=scheme)
    with aq.use_backend("reference"):
        aq.save(tmp_path / "x", {"w": aq.quantize(weights(4), scheme)})
        assert aq.load(tmp_path / "x")["w"].scheme == scheme
        deeper = aq.quantize(weights(4), aq.Scheme("int8", scale_dtype=scheme))
    with pytest.raises(aq.SchemeError, match="levels of scales"):
        aq.save(tmp_path / "x", {"w": deeper})
    with pytest.raises(aq.OptionError, match="not Unicode text"):
        aq.save(tmp_path / "x", {"\udce9": weights(4)})


def test_a_scheme_cannot_pass_for_a_preset(tmp_path):
    q = with_changed_scheme(tmp_path / "x", "int8", lambda scheme: scheme.update(preset="q4_k"))
    loaded = aq.load(tmp_path / "x")["w"]
    assert str(loaded.scheme) == "int8"
    assert_same_bits(loaded.dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda: aq.observer("mse", "int8"), "octaves", 255),
        (lambda: aq.observer("mse", "int8"), "counts", -1),
        (lambda: aq.observer("minmax", "int8"), "high", np.nan),
        (lambda: aq.observer("moving_average", "int8"), "batches", 0),
        (aq.FP8Quantizer, "history", np.nan),
        (aq.FP8Quantizer, "overflows", -1),
    ],
)
def test_state_that_no_data_gives_is_refused(make, name, value):
    used = make()
    (used.update if isinstance(used, aq.Observer) else used.quantize)(weights(8))
    state = used.state_dict()
    with pytest.raises(aq.FileFormatError, match=f"'{name}' has values outside"):
        make().load_state_dict(state | {name: np.full_like(state[name], value)})


@pytest.mark.parametrize("values", [[np.nan, np.inf], [-3.4e38, 3.4e38], [0, 1e-45]])
@pytest.mark.parametrize("name", ["minmax", "moving_average", "percentile"])
def test_the_state_of_extreme_data_still_loads(name, values):
    x = np.float32([values, [1, 2]])
    first, second = (aq.observer(name, "uint4-ch0", nonfinite="saturate") for _ in "12")
    second.load_state_dict(first.update(x).update(x).state_dict())
    assert second.samples == 8


def test_fp8_state_after_an_overflow_still_loads():
    first, second = (aq.FP8Quantizer(aq.FP8Config(nonfinite="propagate")) for _ in "12")
    for values in ([1, 2], [np.nan, 1], [np.inf, 1], [3.4e38, 1]):
        first.quantize(np.float32(values))
    second.load_state_dict(first.state_dict())
    assert second.get_stats() == first.get_stats()


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (aq.Recipe.load, "scheme = " + "[" * 5000, "nested too deeply"),
        (aq.Recipe.load, "scheme = " + "9" * 5000, "number that is too long"),
        (aq.Recipe.load, 'scheme = "int8"\nrules = {"re:a{99999999999}" = "keep"}', "regular"),
        (read_corpus, '{"text": ' + "9" * 5000 + "}", "line 1 is not JSON"),
        (read_corpus, '{"a": ' * 200 + "1" + "}" * 200, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:18],
)
def test_text_that_exhausts_its_parser(tmp_path, read, text, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(aq.AnyquantError, match=message):
        read(tmp_path / "text")


def test_no_command_prints_a_name_s_escapes(command):
    name = f"{HOSTILE}.weight"
    write_model(Path("odd"), {name: weights((2, 32)), f"{HOSTILE}.bias": weights(2)})
    save_file({name: np.full((2, 32), np.nan, np.float32)}, "nan.safetensors")
    Path("r.toml").write_text('scheme = "int8"\nrules = {absent = "keep"}')
    for line in (
        "inspect odd",
        "inspect odd --json",
        "quantize odd out --dry-run",
        "quantize odd out",
        "quantize odd out --force --json",
        "dequantize out plain --json",
        "quantize odd other --scheme int4-g64",
        "quantize odd other --include bias --ignore weight",
        "quantize odd other --recipe r.toml",
        "quantize nan.safetensors other.safetensors",
    ):
        result = command(line)
        shown = result.out + result.err
        assert "[bold]w[/]\\" in shown, line
        assert shown.replace("\n", "").isprintable(), line


def test_the_progress_bar_shows_a_name_as_plain_text(command, monkeypatch):
    save_file({HOSTILE: weights((2, 32))}, "odd.safetensors")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    drawn = command("quantize odd.safetensors out.safetensors").err
    assert "[bold]w[/]\\x1b]0;title\\x07" in drawn
    assert not {"\a", "\x9b", "\u202e"} & set(drawn)
