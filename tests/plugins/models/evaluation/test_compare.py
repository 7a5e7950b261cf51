import dataclasses
import json
import math
import os
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import typer
from safetensors.numpy import save_file

import anyquant as aq
from anyquant.storage.safetensors import SafetensorsFile
from anyquant_plugins.models.checkpoint.sources import pieces
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.cli.commands import app
from anyquant_plugins.models.evaluation.report.depth_map import depth_map
from anyquant_plugins.models.evaluation.report.distribution import distribution_of
from samples import model_tensors, weights

pytestmark = [pytest.mark.needs("jinja2", "matplotlib"), pytest.mark.versions]

Q = "model.layers.0.self_attn.q_proj.weight"


def compared(command, line):
    result = command(f"compare {line} --json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def sqnr(x, y):
    x, y = (np.concatenate([a.astype(np.float64).ravel() for a in arrays]) for arrays in (x, y))
    return 10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
def test_an_output_is_measured_as_numpy_measures_it(command, tmp_path, format):
    aq.quantize_checkpoint("model", "out", "int4-g32", format=format, ignore="v_proj")
    found = compared(command, "model out")
    (result,), source, stored = found["results"], model_tensors(), aq.load("out")
    decoded = {x["name"]: stored[x["name"]].dequantize("float32") for x in result["layers"]}
    assert len(decoded) == 8
    for layer in result["layers"]:
        x, y = source[layer["name"]].astype(np.float32), decoded[layer["name"]]
        assert layer["error"]["sqnr_db"] == pytest.approx(sqnr([x], [y]), abs=1e-3)
        assert layer["error"]["max_error"] == np.abs(x - y).max()
    overall = sqnr([source[name] for name in decoded], decoded.values())
    assert result["error"]["sqnr_db"] == pytest.approx(overall, abs=1e-3)
    assert result["bits_per_weight"] == 4.5
    assert result["bytes"] == next((tmp_path / "out").glob("*.safetensors")).stat().st_size
    assert result["skipped"]["lm_head.weight"] == "output head"
    assert result["skipped"][Q.replace("q_", "v_")] == "linear layer, not quantized"
    assert found["notices"] == []
    text = command("compare model out").out
    assert f"SQNR: {overall:.1f} dB" in text
    assert all(name in text for name in decoded)


def test_schemes_give_what_quantize_would_and_write_nothing(command, tmp_path):
    schemes = ["int4-g64", "nf4", "nvfp4", "bf16"]
    results = compared(command, f"model --schemes {','.join(schemes)} --method minmax")["results"]
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    for scheme, tried in zip(schemes, results, strict=True):
        method = None if scheme == "bf16" else "minmax"
        aq.quantize_checkpoint("model", scheme, scheme, method=method, format="anyquant")
        (written,) = compared(command, f"model {scheme}")["results"]
        assert {x["name"]: x for x in tried["layers"]} == {x["name"]: x for x in written["layers"]}
        file = (tmp_path / scheme / "anyquant.safetensors").read_bytes()
        assert tried["bytes"] == len(file) - 8 - int.from_bytes(file[:8], "little")
    searched = compared(command, "model --schemes int4-g64")["results"][0]
    assert searched["error"]["sqnr_db"] > results[0]["error"]["sqnr_db"]


def test_a_scheme_that_does_not_fit_is_said(command):
    huge = np.full((4, 64), 1e9, np.float32)
    save_file({"a": weights((4, 96)), "b": weights((4, 256)), "huge": huge}, "w.safetensors")
    found = compared(command, "w.safetensors --schemes int4-g32,int4-g64,q8_0 --html page.html")
    short, refused = found["notices"]
    assert "int4-g64 does not fit every layer: 64 does not divide the width of a (96)." in short
    assert "q8_0 cannot hold huge" in refused
    assert found["results"][2]["skipped"] == {"huge": "q8_0 cannot hold its scales"}
    assert found["results"][2]["bytes"] == 4 * (96 + 256) * 34 // 32 + huge.nbytes
    assert "256 does not divide" in command("compare model --schemes q4_k --method minmax").out


def test_moved_factors_are_noticed_and_a_cast_is_not(command):
    source = {"norm.weight": weights(64), "up.weight": weights((8, 64))}
    factors = np.linspace(0.5, 2, 64, dtype=np.float32)
    save_file(source, "source.safetensors")
    moved = source["norm.weight"] / factors, source["up.weight"] * factors
    cast = source["norm.weight"].astype(np.float16), source["up.weight"]
    for name, (norm, up) in {"moved": moved, "cast": cast}.items():
        aq.save(f"{name}.safetensors", {"norm.weight": norm, "up.weight": aq.quantize(up, "int8")})
    (notice,) = compared(command, "source.safetensors moved.safetensors")["notices"]
    assert "(norm.weight)" in notice
    assert "anyquant evaluate" in notice
    assert compared(command, "source.safetensors cast.safetensors")["notices"] == []


def test_tensors_that_do_not_correspond_are_said(command):
    x = weights((32, 64))
    mask = np.full(4, -np.inf, np.float32)
    save_file({"same": x, "turned": x, "mixed": x, "gone": x, "mask": mask}, "a.safetensors")
    stored = {"same": x, "turned": x.T, "mixed": x[::-1], "new": x}
    aq.save(
        "b.safetensors", {k: aq.quantize(v, "int8") for k, v in stored.items()} | {"mask": mask}
    )
    found = compared(command, "a.safetensors b.safetensors")
    assert found["results"][0]["skipped"] == {
        "turned": "has another shape in the source",
        "gone": "not in the output",
        "new": "not in the source",
        "mask": "holds NaN or infinity",
    }
    unrelated, unmatched, nonfinite = found["notices"]
    assert "hardly resemble the source's (mixed)" in unrelated
    assert "and 1 more" in unmatched
    assert "(mask)" in nonfinite
    assert "no layer has the same name and shape" in command("compare model b.safetensors").err


@pytest.mark.needs("gguf")
def test_a_gguf_is_not_matched_with_other_formats_by_chance(command, monkeypatch):
    x = weights((8, 64))
    save_file({"output.weight": x, Q: x}, "source.safetensors")
    q = aq.quantize(x, "int8")
    aq.save("q.safetensors", {"output.weight": q, "blk.0.attn_q.weight": q})

    def as_gguf(name, *arguments, **options):
        found = open_checkpoint(name, *arguments, **options)
        return dataclasses.replace(found, format="gguf") if name == "q.safetensors" else found

    monkeypatch.setattr("anyquant_plugins.models.evaluation.weight_errors.open_checkpoint", as_gguf)
    result = command("compare source.safetensors q.safetensors")
    assert (result.code, result.out) == (1, "")
    assert "float.gguf --scheme fp16" in result.err


def test_a_float_output_is_measured_where_it_differs(command):
    aq.quantize_checkpoint("model", "out", "int4-g32")
    aq.dequantize_checkpoint("out", "plain", dtype="float32")
    packed, plain = (compared(command, f"model {name}")["results"][0] for name in ("out", "plain"))
    assert plain["error"] == pytest.approx(packed["error"])
    assert (len(plain["layers"]), plain["bits_per_weight"]) == (10, 32)
    assert "its matrices are the same" in command("compare model model").err
    assert "is itself quantized" in command("compare out model").out


@pytest.mark.parametrize("scheme", ["int4-asym-g32", "fp8-48x48", "nvfp4", "int8"])
def test_large_tensors_are_read_in_pieces(command, monkeypatch, scheme):
    save_file({"w": weights((1000, 64))}, "w.safetensors")
    aq.quantize_checkpoint("w.safetensors", "q.safetensors", scheme, method="minmax")
    whole = compared(command, "w.safetensors q.safetensors")["results"][0]
    read = SafetensorsFile.read
    sizes = []

    def watched(*arguments):
        sizes.append((array := read(*arguments)).size)
        return array

    monkeypatch.setattr(pieces, "PIECE", 4096)
    monkeypatch.setattr("anyquant_plugins.models.checkpoint.compute.data_free.WHOLE", 4096)
    monkeypatch.setattr(SafetensorsFile, "read", watched)
    for line in ("q.safetensors", f"--schemes {scheme} --method minmax"):
        (result,) = compared(command, f"w.safetensors {line}")["results"]
        assert result["error"] == pytest.approx(whole["error"], rel=1e-5)
    assert 0 < max(sizes) < 64_000 / 4


@pytest.mark.parametrize("scheme", ["int4-g32", "int4-asym-g32", "mxfp4", "nf4", "q4_1"])
def test_the_histogram_is_in_units_of_each_scale(scheme):
    x = weights((64, 128)) * np.logspace(-2, 2, 64, dtype=np.float32)[:, None]
    halves = [(half, aq.quantize(half, scheme, method="mse")) for half in (x[:32], x[32:])]
    units = []
    for half, q in halves:
        scale, zero_point, offset = (
            0 if part is None else np.repeat(part, 128 // part.shape[1], axis=1)
            for part in (q.scale, q.zero_point, q.offset)
        )
        units.append((half - offset) / scale + np.float32(zero_point))
    units, found = np.concatenate(units), distribution_of(iter(halves))
    edges = np.float32([-np.inf, *found.edges[1:-1], np.inf])
    assert found.counts == np.histogram(units, edges)[0].tolist()
    assert found.clipped == np.sum((units < found.kept[0]) | (units > found.kept[1]))


def test_clipping_begins_half_a_step_past_the_last_level():
    x = np.float32([0, 7.4, 7.6, -8.4, -8.6, 1e30])
    found = distribution_of(iter([(x, aq.quantize(x, "int4", params=aq.Params(1.0)))]))
    assert (found.levels, found.clipped, sum(found.counts)) == (tuple(range(-8, 8)), 3, 6)
    zeros = np.zeros(32, np.float32)
    assert distribution_of(iter([(zeros, aq.quantize(zeros, "q8_0"))])).clipped == 0


def test_the_map_holds_the_worst_layer_of_each_place():
    def layers(names):
        return [SimpleNamespace(name=n, error=aq.ErrorReport(0, 0, 0, 1, s)) for n, s in names]

    names = [("m.h.10.experts.0.up.weight", 9), ("m.h.10.experts.1.up.weight", 3), ("m.h.2.o", 5)]
    found = depth_map(layers([*names, ("lm_head.weight", 1)]))
    assert found.depths == [2, 10]
    assert {key: [(d, x.name) for d, x in row.items()] for key, row in found.rows.items()} == {
        "experts.*.up": [(10, "m.h.10.experts.1.up.weight")],
        "o": [(2, "m.h.2.o")],
    }
    assert list(depth_map(layers([("enc.0.q", 1), ("dec.0.q", math.inf)])).rows) == [
        "dec.q",
        "enc.q",
    ]
    assert depth_map(layers([("fc1.weight", 1)])) is None


@pytest.mark.parametrize("rest", ["q.safetensors", "--schemes int4-g32,fp8-row,fp16"])
def test_the_page_stands_alone_and_names_stay_text(command, tmp_path, rest):
    names = ["h.0.<script>alert(1)</script>", "h.1.$x^$", 'h.2." onclick="x', "{{7*7}}&amp;\x1b[2J"]
    tensors = {name: weights((8, 64), seed=seed) for seed, name in enumerate(names)}
    extremes = {"h.3.zeros": np.zeros((8, 64), np.float32), "<img src=x>": weights(4)}
    save_file(tensors | extremes, "<u>.safetensors")
    aq.quantize_checkpoint("<u>.safetensors", "q.safetensors", "int4-g32")
    (tmp_path / "page.html").write_text("old")
    result = command(f"compare <u>.safetensors {rest} --html page.html --force")
    assert result.code == 0
    assert "\x1b" not in result.out + result.err
    page = Page(tmp_path / "page.html")
    shown = [name.replace("\x1b", r"\x1b") for name in [*names, *extremes, "<u>.safetensors"]]
    assert all(name in page.text for name in shown)
    assert (page.tags.count("script"), page.tags.count("style")) == (1, 1)
    assert page.tags.count("svg") == (5 if rest == "q.safetensors" else 1 + 2 * 3)
    assert not {"img", "u", "link"} & set(page.tags)
    assert not {"onclick", "src"} & dict(page.attributes).keys()
    assert all(value[0] == "#" for key, value in page.attributes if key.endswith("href"))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("rest", ["q.safetensors", "--schemes int4-g32,fp16"])
def test_the_page_spells_out_control_characters(command, tmp_path, rest):
    odd = "\x1b[2J\0\x07\x9b\u202e"
    tensors = {f"h.0.{odd}": weights((8, 64)), f"{odd}.bias": weights(4)}
    save_file(tensors, "w\x1b.safetensors")
    aq.quantize_checkpoint("w\x1b.safetensors", "q.safetensors", "int4-g32")
    assert command(f"compare w\x1b.safetensors {rest} --html page.html").code == 0
    assert (tmp_path / "page.html").read_text(encoding="utf-8").replace("\n", "").isprintable()
    page, spelled = Page(tmp_path / "page.html"), r"\x1b[2J\x00\x07\x9b\u202e"
    assert all(name in page.text for name in (f"h.0.{spelled}", f"{spelled}.bias", r"w\x1b"))
    assert any(key == "title" and spelled in value for key, value in page.attributes)


def test_a_page_that_fails_leaves_the_old_one(command, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "page.html").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in command("compare model --schemes fp16 --html page.html --force").err
    assert (tmp_path / "page.html").read_text() == "old"
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model", "OUTPUT or --schemes"),
        ("model model --schemes nf4", "not both"),
        ("model model --method mse", "goes with --schemes"),
        ("model --schemes ,", "names between commas"),
        ("model --schemes nf4,int4-g6x", "unknown scheme"),
        ("model --schemes nf4 --method gptq", "needs calibration"),
        ("model --schemes nf4 --method rotate,mse", "a run of the model"),
        ("model --schemes nf4 --html missing/page.html", "cannot write missing"),
        ("model --schemes nf4 --html model", "is not a file"),
        ("model --schemes nf4 --html model/model.safetensors", "replaces only .html"),
        ("model ./absent", "does not exist"),
    ],
)
def test_mistakes_are_named_before_any_work(command, line, message):
    result = command(f"compare {line}")
    assert (result.code, result.out) == (1, "")
    assert result.err.startswith("error: ")
    assert message in result.err


@pytest.mark.parametrize("library", ["jinja2", "matplotlib"])
def test_only_the_page_needs_the_extra(command, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(
        sys.modules, "anyquant_plugins.models.evaluation.report.page", raising=False
    )
    monkeypatch.delitem(
        sys.modules, "anyquant_plugins.models.evaluation.report.plots", raising=False
    )
    assert "int8-row" in command("compare model --schemes int8-row").out
    refused = command("compare model --schemes int8-row --html page.html")
    assert refused.err.startswith("error: --html needs the report extra")


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_every_command_has_json_and_an_example(command, name):
    text = " ".join(command(f"{name} --help").out.split())
    assert "--json" in text
    assert f"anyquant {name} " in text.partition("Example")[2]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_no_error_message(command, flags):
    reading, writing = os.pipe()
    os.close(reading)
    line = [sys.executable, "-m", "anyquant", "inspect", "model", *flags]
    buffered = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with os.fdopen(writing) as closed:
        ended = subprocess.run(line, stdout=closed, stderr=subprocess.PIPE, env=buffered)
    assert ended.stderr == b""
