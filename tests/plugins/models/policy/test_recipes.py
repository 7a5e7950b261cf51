"""Recipes, calibration files and the flags around them, none of which needs Torch."""

import json
import sys

import pytest

import anyquant as aq
from anyquant.trees.recipe import as_recipe
from anyquant_plugins.models.data.corpus import read_corpus
from samples import write_model

TOML = 'Scheme = "INT4-g32"\n\n[Rules]\n"v_proj" = "Keep"\n"self_attn" = "int8-row"\n'
RECIPE = aq.Recipe("int4-g32", {"v_proj": None, "self_attn": "int8-row"})
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Grüß dich"}]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def test_the_first_rule_wins_and_only_rules_reach_optional_layers():
    recipe = aq.Recipe("int4", {"0.up": None, "up": "int8", "re:.*head": "fp8"})
    chosen = recipe.assign(["b.0.up", "b.10.up", "b.0.down"], ["embed", "lm_head"])
    assert {name: str(scheme) for name, scheme in chosen.items()} == {
        "b.10.up": "int8",
        "b.0.down": "int4",
        "lm_head": "fp8_e4m3",
    }
    with pytest.raises(aq.OptionError, match=r"'re:\.\*head' matches no layer"):
        recipe.assign(["b.0.up", "b.1.up"])
    with pytest.warns(aq.AnyquantWarning, match="'up' has no effect"):
        recipe.assign(["b.0.up", "head"])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_as_windows_saves_them(tmp_path, encoding):
    def saved(name, text):
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        return tmp_path / name

    assert as_recipe(str(saved("r.TOML", TOML))) == RECIPE
    assert list(read_corpus(saved("a.txt", " = é =\n\nb\n")).documents) == [" = é =\n\nb\n"]
    lines = f'\n{{"text": "é\u2028a"}}\n\n{{"text": null}}\n{json.dumps({"messages": CHAT})}'
    assert list(read_corpus(saved("records.txt", lines)).documents) == ["é\u2028a", CHAT]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('scheme = "int4"\n[rule]', "no key 'rule'; did you mean 'rules'"),
        ('[rules]\nscheme = "int4"', "starts with its scheme"),
        ("scheme = int4", "not TOML.*line 1.*'scheme = int4'"),
        ('scheme = "int4"\n[rules]\nmlp.up = "int8"', "in quotes"),
        ('scheme = "int4"\n[rules]\nmlp = 8', "needs a scheme"),
        ('scheme = "int4"\n[rules]\nmlp = "int8-64"', "the rule 'mlp': unknown scheme"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(aq.AnyquantError, match=f"r.toml: .*{message}"):
        aq.Recipe.load(tmp_path / "r.toml")


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
def test_each_layer_is_stored_in_its_rule_s_scheme(tmp_path, format):
    recipe = aq.Recipe("int4-g32", {**RECIPE.rules, "lm_head": "int3-row"})
    source, out = write_model(tmp_path / "model"), tmp_path / "out"
    report = aq.quantize_checkpoint(source, out, recipe, format=format, method="minmax")
    original, stored = aq.load(source), aq.load(out)
    assert report.skipped["model.layers.0.self_attn.v_proj.weight"] == "kept by the recipe"
    assert len({layer.scheme for layer in report.layers}) == 3
    for layer in report.layers:
        bits = 3 if "head" in layer.name else 8 if "self_attn" in layer.name else 4
        assert stored[layer.name].scheme.element.bits == bits
        assert aq.error(original[layer.name], stored[layer.name]).sqnr_db == layer.sqnr_db


@pytest.mark.parametrize(
    ("record", "document"),
    [
        ("plain", "plain"),
        ({"id": 1, "Text": "half \ud83d"}, "half ?"),
        ({"instruction": "a", "input": "b", "output": "c"}, "a\nb\nc"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        (CHAT, CHAT),
        ({"text": "", "instruction": "a", "input": "", "output": "c"}, "a\nc"),
        ({"text": " ", "messages": [], "system": "a", "question": "b", "answer": 0}, "a\nb\n0"),
        ({"text": float("nan"), "content": "a"}, "a"),
        ({"prompt": "a", "completion": None}, "a"),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}]}]}, CHAT[:1]),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, CHAT[:1]),
    ],
)
def test_the_usual_records_as_lines_or_an_array(tmp_path, record, document):
    for text in (f"{json.dumps(record)}\n" * 2, json.dumps([record] * 2, indent=2)):
        (tmp_path / "data.json").write_text(text)
        assert list(read_corpus(tmp_path / "data.json").documents) == [document] * 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \r\n", "holds no text"),
        (b"PK\x03\x04\x00\x00\x00\x00", "binary data"),
        (b'{"text": "a"}\n\n{"text": "b', "line 3 is not JSON"),
        (b'{"text": "a"}\n{"body": "b"}', "line 2: .* has the keys body"),
        (b'{"text": {"en": "a"}}', "line 1: a record needs"),
        (b'{"messages": [{"role": "user"}]}', "line 1: a message needs"),
    ],
)
def test_a_bad_calibration_file_is_explained(tmp_path, data, message):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(aq.FileFormatError, match=message):
        aq.quantize_checkpoint("unopened", tmp_path / "out", calibration=tmp_path / "data")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gptq"}, "needs calibration"),
        ({"bits": 4.5}, "^--bits .*needs calibration data; pass --calibration"),
        ({"samples": 4}, "--samples needs --calibration"),
        ({"scheme": "int8-row", "activations": "int8"}, "static, .*; pass --calibration"),
        ({"calibration": "self", "observer": "mse"}, "observer .* needs per-tensor activations"),
        ({"calibration": "self", "activations": "int8", "observer": "msee"}, "did you mean"),
        ({"calibration": "self", "samples": 0}, "positive integer"),
        ({"calibration": "self", "backend": "numpy"}, "drop --backend"),
        ({"calibration": "absent.txt"}, "cannot read absent.txt"),
        ({"calibration": "self"}, r"needs .*transformers; install anyquant's llm extra"),
    ],
)
def test_flags_are_checked_before_a_model_is_run(tmp_path, monkeypatch, options, message):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(write_model(tmp_path / "model"), tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("recipe", "bits", "is_noticed"),
    [
        (RECIPE, 4.5, True),
        (RECIPE, None, False),
        (aq.Recipe("int4-g32", {"v_proj": None}), 4.5, False),
    ],
)
def test_a_budget_that_overrides_a_rule_is_noticed(tmp_path, recipe, bits, is_noticed):
    source, out = write_model(tmp_path / "model"), tmp_path / "out"
    report = aq.quantize_checkpoint(
        source, out, recipe, calibration="self", bits=bits, dry_run=True
    )
    notice = "The bits budget overrides the bit widths that the recipe's rules give."
    assert (notice in report.notices) == is_noticed
    assert report.problems == ()
