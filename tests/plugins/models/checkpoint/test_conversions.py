"""A quantized source keeps its codes in another format, or is decoded and quantized again."""

import shutil
from itertools import pairwise

import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.checkpoint.plan import planner
from anyquant_plugins.models.checkpoint.sources import pieces
from lora_files import lora_tensors, write_adapter
from other_tools import CASES, STORED, UP, assert_same_values, floats, levels, stored_arrays
from samples import contents, weights, write_model

WEIGHT = f"{UP}.weight"
SYMMETRIC = ["gptq-2", "gptq-3", "gptq-4", "gptq-8-row"]
UNORDERED = [*SYMMETRIC, "awq", "gptq-4-asym", "gptq-5-asym", "gptq-7"]
EXACT = {
    "anyquant": CASES,
    "compressed-tensors": [*UNORDERED, "gptq-mixed", "modelopt-fp8"],
    "gptq": [*UNORDERED, "gptq-4-ordered", "gptq-3-asym-ordered"],
    "awq": ["awq", "gptq-2", "gptq-4", "gptq-4-asym"],
    "mlx": ["gptq-2", "gptq-3", "gptq-4"],
}


def weights_of(folder):
    return {name: x for name, x in aq.load(folder).items() if not name.endswith("_scale")}


@pytest.mark.parametrize(("format", "case"), [(x, case) for x in EXACT for case in EXACT[x]])
def test_every_value_is_kept(format, case, tmp_path):
    report = aq.quantize_checkpoint(STORED / case, tmp_path / "out", format=format)
    assert "7 layers were quantized already, and keep their codes." in report.notices
    assert not any("rounded" in notice for notice in report.notices)
    assert (report.method, report.advice, report.warning) == (None, None, None)
    assert_same_values(weights_of(tmp_path / "out"), weights_of(STORED / case))


@pytest.mark.parametrize("case", [*SYMMETRIC, "gptq-3-asym-ordered", "gptq-4-ordered", "awq"])
def test_the_tools_own_arrays_come_back(case, tmp_path):
    aq.quantize_checkpoint(STORED / case, tmp_path / "own", format="anyquant")
    aq.quantize_checkpoint(tmp_path / "own", tmp_path / "back", format=case.partition("-")[0])
    assert_same_values(*(stored_arrays(x) for x in (tmp_path / "back", STORED / case)))


def test_a_source_whose_codes_all_stay_is_planned_once(tmp_path, monkeypatch):
    calls, select = [], planner.select_tensors
    monkeypatch.setattr(planner, "select_tensors", lambda *x: calls.append(x) or select(*x))
    aq.quantize_checkpoint(STORED / "gptq-4", tmp_path / "out", format="anyquant")
    assert len(calls) == 1


@pytest.mark.needs("gguf")
@pytest.mark.parametrize(
    ("scheme", "formats"), [("iq2_xs", "anyquant or gguf"), ("tcq2", "anyquant")]
)
def test_a_refused_codec_names_the_formats_that_hold_it(scheme, formats, tmp_path):
    with pytest.raises(aq.SchemeError, match=f"needs the {formats} format"):
        aq.quantize_checkpoint(STORED / "gptq-4", tmp_path / "out", scheme, format="mlx")


def test_offsets_that_must_be_rounded_are_named_and_the_codes_stay(tmp_path):
    report = aq.quantize_checkpoint(STORED / "awq", tmp_path / "out", format="mlx")
    assert any("had to be rounded" in notice for notice in report.notices)
    new, old = (aq.load(folder)[WEIGHT] for folder in (tmp_path / "out", STORED / "awq"))
    np.testing.assert_array_equal(levels(new), levels(old))
    assert aq.error(floats(old), new).sqnr_db > 60


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gptq-4-ordered", {"format": "mlx"}),
        ("gptq-4-ordered", {"format": "compressed-tensors"}),
        ("modelopt-nvfp4", {"format": "gptq"}),
        ("gptq-4", {"scheme": "int3-g32"}),
        ("gptq-4", {"size": 22_000, "format": "mlx"}),
    ],
)
def test_rounding_twice_needs_the_flag(case, options, tmp_path):
    with pytest.raises(aq.CheckpointError, match=r"already quantized.*--requantize"):
        aq.quantize_checkpoint(STORED / case, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
    report = aq.quantize_checkpoint(STORED / case, tmp_path / "out", requantize=True, **options)
    assert "7 layers were decoded, and are quantized a second time." in report.notices
    old, new = (aq.load(folder)[WEIGHT] for folder in (STORED / case, tmp_path / "out"))
    layer = next(layer for layer in report.layers if layer.name == WEIGHT)
    assert layer.sqnr_db == pytest.approx(aq.error(floats(old), floats(new)).sqnr_db, abs=0.01)
    assert layer.sqnr_db > 14


def test_the_default_format_is_one_that_holds_the_codes(tmp_path):
    assert aq.quantize_checkpoint(STORED / "awq", tmp_path / "a").format == "compressed-tensors"
    report = aq.quantize_checkpoint(STORED / "gptq-4-ordered", tmp_path / "b")
    assert report.format == "anyquant"
    assert_same_values(aq.load(tmp_path / "b"), aq.load(STORED / "gptq-4-ordered"))


@pytest.mark.parametrize("case", ["gptq-8-row", "modelopt-fp8"])
def test_eight_bits_need_no_flag(case, tmp_path):
    aq.quantize_checkpoint(STORED / case, tmp_path / "out", "int4-g32", method="minmax")
    values = floats(aq.load(STORED / case)[WEIGHT])
    expected = aq.quantize(values, "int4-g32", scale_dtype="fp16")
    np.testing.assert_array_equal(floats(aq.load(tmp_path / "out")[WEIGHT]), floats(expected))
    assert not any("scale" in name for name in aq.load(tmp_path / "out"))


def test_only_what_cannot_stay_is_quantized_again(command, tmp_path):
    line = f"quantize {STORED / 'gptq-mixed'} out --scheme int4-g32"
    assert "--requantize" in command(line).err
    result = command(f"{line} --requantize")
    assert "6 layers were quantized already" in result.out + result.err
    new, old = aq.load(tmp_path / "out"), aq.load(STORED / "gptq-mixed")
    np.testing.assert_array_equal(floats(new[WEIGHT]), floats(old[WEIGHT]))
    assert new["model.layers.0.mlp.down_proj.weight"].scheme.element.bits == 4


def test_an_adapter_merges_into_a_quantized_base(tmp_path):
    shapes, base, out = {UP: (64, 64)}, STORED / "gptq-4", tmp_path / "out"
    adapter = write_adapter(tmp_path / "lora", shapes)
    with pytest.raises(aq.CheckpointError, match=r"an adapter is merged.*--requantize"):
        aq.quantize_checkpoint(base, out, "int8-g32", adapter=adapter)
    aq.quantize_checkpoint(base, out, "int8-g32", adapter=adapter, requantize=True)
    (a, b), new, old = lora_tensors(shapes).values(), aq.load(out), aq.load(base)
    assert aq.error(floats(old.pop(WEIGHT)) + 0.5 * b @ a, floats(new.pop(WEIGHT))).sqnr_db > 40
    assert_same_values(new, old)


@pytest.mark.parametrize("scheme", ["int4-g32", "uint3-g64", "uint8-g32"])
def test_pieces_give_the_bytes_of_whole_tensors(scheme, tmp_path, monkeypatch):
    tensors = {f"layers.0.{name}.weight": weights((352, 128)).astype("f2") for name in "ab"}
    source = write_model(tmp_path / "source", tensors)
    formats = ["gptq", *["awq"] * ("4" in scheme.split("-")[0]), "compressed-tensors", "mlx"]

    def chain(root):
        root.mkdir()
        aq.quantize_checkpoint(source, root / "gptq", scheme, format="gptq")
        for old, new in pairwise(formats):
            aq.quantize_checkpoint(root / old, root / new, format=new)
        aq.quantize_checkpoint(root / "gptq", root / "again", "int2-g32", requantize=True)
        return {name: contents(root / name) for name in [*formats, "again"]}

    whole = chain(tmp_path / "whole")
    monkeypatch.setattr(pieces, "PIECE", 1024)
    assert chain(tmp_path / "pieces") == whole


@pytest.mark.needs("gguf", "torch", "transformers", "sentencepiece")
def test_gptq_to_compressed_tensors_to_mlx_to_gguf_keeps_every_code(tmp_path):
    from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint

    source = shutil.copytree(STORED / "gptq-4", tmp_path / "gptq")
    (source / "vocab.json").write_text('{"a": 0, "b": 1, "ab": 2}')
    (source / "merges.txt").write_text("a b")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    original = aq.load(source)
    for name, format in [("ct", "compressed-tensors"), ("mlx", "mlx"), ("last.gguf", None)]:
        aq.quantize_checkpoint(source, source := tmp_path / name, format=format)
    last = open_checkpoint(source).as_model()
    assert_same_values({name: last.read(name) for name in last.tensors}, original)
    for name, q in original.items():
        if isinstance(q, aq.QuantizedTensor):
            assert last.tensors[name].scheme == aq.get_scheme("q4_1")
            np.testing.assert_array_equal(levels(last.read(name)), levels(q))
