import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import anyquant as aq
from samples import assert_same_bits, assert_same_tensor, model_tensors, weights, write_model

pytestmark = pytest.mark.versions

Q_PROJ = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "my modèle")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
@pytest.mark.parametrize(
    "scheme", ["int4-g32", "int3-asym-row", "int8", "int6-asym-16x32", "fp8-row"]
)
def test_a_checkpoint_holds_what_quantize_gives(model, out, format, scheme):
    report = aq.quantize_checkpoint(model, out, scheme, format=format)
    loaded, layers = aq.load(out), {layer.name: layer for layer in report.layers}
    assert loaded.keys() == model_tensors().keys()
    for name, weight in model_tensors().items():
        if "_proj" in name:
            q = aq.quantize(weight, scheme, method="mse", scale_dtype="bf16")
            assert_same_tensor(loaded[name], q)
            assert layers[name].sqnr_db == aq.error(weight, q).sqnr_db
        else:
            assert_same_bits(loaded[name], weight)
    assert set(report.skipped.values()) == {"embedding", "norm", "output head", "router"}
    assert report.output_bytes == sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
def test_dequantizing_restores_a_plain_model(model, out, tmp_path, format):
    aq.quantize_checkpoint(model, out, "uint4-g32", format=format)
    aq.dequantize_checkpoint(out, tmp_path / "plain", dtype="float32")
    plain = load_file(tmp_path / "plain" / "model.safetensors")
    assert_same_bits(plain[Q_PROJ], aq.load(out)[Q_PROJ].dequantize("float32"))
    assert_same_bits(plain["lm_head.weight"], model_tensors()["lm_head.weight"])
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    with pytest.raises(aq.CheckpointError, match="already quantized"):
        aq.quantize_checkpoint(out, tmp_path / "again", "int8-row")
    with pytest.raises(aq.CheckpointError, match="no quantized tensors"):
        aq.dequantize_checkpoint(model, tmp_path / "again")


@pytest.mark.parametrize("width", [256, 72])
def test_the_default_is_8_bits_at_any_width(tmp_path, out, width):
    report = aq.quantize_checkpoint(write_model(tmp_path / "m", model_tensors(width)), out)
    assert (report.scheme, report.method) == ("int8-row", "mse")
    bits = {layer.name: layer.bits_per_weight for layer in report.layers}
    assert bits[Q_PROJ] == pytest.approx(8 + 16 / width)


def test_a_group_that_does_not_fit_is_known_before_any_work(tmp_path, out):
    model, started = write_model(tmp_path / "m", model_tensors(576)), []
    with pytest.raises(aq.CheckpointError, match=r"proj.weight \(576\).*groups of 64 fit"):
        aq.quantize_checkpoint(model, out, "int4-g128", progress=lambda *step: started.append(step))
    assert (started, listing(tmp_path)) == ([], ["m"])


def test_a_bare_file_gives_a_file_in_our_format(tmp_path):
    tensors = {"w": weights((4, 50)), "steps": np.array(3), "none": np.zeros((0, 2), np.float32)}
    save_file(tensors, tmp_path / "in.safetensors")
    report = aq.quantize_checkpoint(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    loaded = aq.load(tmp_path / "out.safetensors")
    assert (report.format, str(loaded["w"].scheme), loaded["steps"]) == ("anyquant", "int8-row", 3)
    with pytest.raises(aq.CheckpointError, match=r"needs a config\.json"):
        aq.quantize_checkpoint(
            tmp_path / "in.safetensors", tmp_path / "o", "int8", format="compressed-tensors"
        )


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
def test_shards_in_and_out(model, out, tmp_path, format):
    sharded = tmp_path / "sharded"
    aq.quantize_checkpoint(model, sharded, "int4-g32", shard_size=20_000)
    assert "model.safetensors.index.json" in listing(sharded)
    aq.quantize_checkpoint(sharded, out, "int4-g32", format=format, shard_size=30_000)
    places = json.loads(next(out.glob("*.index.json")).read_text())["weight_map"]
    held = {name: p.name for p in out.glob("*.safetensors") for name in safe_open(p, "np").keys()}  # noqa: SIM118
    assert places == held
    assert len(set(held.values())) > 1
    expected = aq.quantize(model_tensors()[Q_PROJ], "int4-g32", method="mse", scale_dtype="bf16")
    assert_same_tensor(aq.load(out)[Q_PROJ], expected)

    shard = next((tmp_path / "sharded").glob("model-00002*"))
    shard.unlink()
    for _ in ("with the index", "and without"):
        with pytest.raises(aq.SourceNotFoundError, match=shard.name):
            aq.load(tmp_path / "sharded")
        (tmp_path / "sharded" / "model.safetensors.index.json").unlink(missing_ok=True)


def test_a_quantized_source_keeps_its_codes_or_is_refused(model, out, tmp_path):
    aq.quantize_checkpoint(model, out, "int4-g64", activations="int8-row", ignore="o_proj")
    report = aq.quantize_checkpoint(out, tmp_path / "a", "q4_0", format="anyquant")
    before, after = (aq.load(folder)[Q_PROJ] for folder in (out, tmp_path / "a"))
    assert (str(after.scheme), report.method) == ("q4_0", None)
    assert_same_bits(after.codes, before.codes)
    assert_same_bits(after.dequantize("float32"), before.dequantize("float32"))
    assert report.skipped[Q_PROJ.replace("q_", "o_")] == "not quantized in the source"
    assert report.notices == (
        "8 layers were quantized already, and keep their codes.",
        "The source's quantization of activations is not carried over.",
    )
    for source, options, message in [
        (out, {"scheme": "int3-g64"}, "already quantized: .* and int3.* cannot hold"),
        (out, {"scheme": "int4-g32", "method": "hqq"}, "a method does not apply"),
        (out / "model.safetensors", {"scheme": "int8"}, "already quantized, since it has"),
    ]:
        with pytest.raises(aq.AnyquantError, match=message):
            aq.quantize_checkpoint(source, tmp_path / "b", **options)


def test_converting_says_when_it_rounds_a_scale(tmp_path, out):
    aq.quantize_checkpoint(write_model(tmp_path / "m", model_tensors(dtype="f4")), out, "int4-g32")
    report = aq.quantize_checkpoint(out, tmp_path / "a", "q4_0", format="anyquant")
    assert "Scales had to be rounded in 10 layers" in report.notices[-1]
    assert_same_bits(aq.load(tmp_path / "a")[Q_PROJ].codes, aq.load(out)[Q_PROJ].codes)


def test_an_index_cannot_reach_outside_its_folder(model):
    (model / "model.safetensors").rename(model.parent / "outside.safetensors")
    index = {"weight_map": {Q_PROJ: "../outside.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(aq.FileFormatError, match="not a file within"):
        aq.load(model)


def test_ignore_wins_over_include_and_the_config_follows(model, out):
    report = aq.quantize_checkpoint(
        model, out, include=["lm_head", "q_proj"], ignore="layers.0.*.q_proj"
    )
    assert report.skipped[Q_PROJ] == "ignored on request"
    assert isinstance(aq.load(out)["lm_head.weight"], aq.QuantizedTensor)
    ignored = config_of(out)["ignore"]
    assert {Q_PROJ.removesuffix(".weight"), "model.layers.1.mlp.gate"} <= set(ignored)
    assert not any("lm_head" in pattern for pattern in ignored)
    assert any("vLLM fuses" in notice for notice in report.notices)


def test_a_tied_head_is_stored_once(tmp_path, out):
    tensors = model_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    model = write_model(tmp_path / "m", tensors, tie_word_embeddings=True)
    assert "stored once" in aq.quantize_checkpoint(model, out).skipped["lm_head.weight"]
    assert "lm_head.weight" not in aq.load(out)
    with pytest.raises(aq.CheckpointError, match="tied to the output head"):
        aq.quantize_checkpoint(model, tmp_path / "other", include="embed_tokens")


def test_a_head_that_differs_from_its_embedding_is_kept(tmp_path, out):
    aq.quantize_checkpoint(write_model(tmp_path / "m", tie_word_embeddings=True), out)
    assert_same_bits(aq.load(out)["lm_head.weight"], model_tensors()["lm_head.weight"])


def test_conv1d_is_grouped_along_its_input_or_skipped(tmp_path, out):
    tensors = {
        "h.0.attn.c_attn.weight": weights((64, 192)),
        "h.0.moe.experts.up": weights((2, 8, 64)),
    }
    model = write_model(tmp_path / "m", tensors)
    with pytest.raises(aq.CheckpointError, match=r"nothing to quantize.*Conv1D.*--format anyquant"):
        aq.quantize_checkpoint(model, out)
    report = aq.quantize_checkpoint(model, out, "int4-g32", method="minmax", format="anyquant")
    assert report.skipped == {}
    experts = aq.fake_quantize(tensors["h.0.moe.experts.up"], "int4-g32")
    assert_same_bits(aq.load(out)["h.0.moe.experts.up"].dequantize(), experts)
    expected = aq.fake_quantize(tensors["h.0.attn.c_attn.weight"].T, "int4-g32").T
    assert_same_bits(aq.load(out)["h.0.attn.c_attn.weight"].dequantize(), expected)


@pytest.mark.parametrize(
    ("options", "negative"),
    [({}, True), ({"negative_scales": False}, False), ({"activations": "int8-row"}, False)],
)
def test_negative_scales_are_for_weight_only_checkpoints(model, out, options, negative):
    aq.quantize_checkpoint(model, out, "int4-g32", **options)
    assert (aq.load(out)[Q_PROJ].scale < 0).any() == negative


@pytest.mark.parametrize(("scheme", "warned"), [("int8-asym", True), ("int4-g32", False)])
def test_a_scheme_that_vllm_cannot_run_gets_a_notice(model, out, scheme, warned):
    assert (
        any("vLLM" in notice for notice in aq.quantize_checkpoint(model, out, scheme).notices)
        == warned
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "fp6_e3m2-row"}, "--format anyquant"),
        ({"scheme": "int8-ch1"}, "no blocks like"),
        ({"format": "compresed-tensors"}, "did you mean 'compressed-tensors'"),
        ({"ignore": "qq_proj"}, "matches no tensor"),
        ({"ignore": "re:("}, "regular expression"),
        ({"include": "model.norm"}, "cannot be quantized: norm"),
        ({"scheme": "int4-g32", "activations": "fp8-row"}, "activations can be int8-row"),
        ({"activations": "int8-row", "negative_scales": True}, "misread"),
        (
            {"activations": "int8-row", "method": "minmax", "convention": "signed_extreme"},
            "misread",
        ),
        ({"activations": "int8-row", "format": "anyquant"}, "only weights"),
    ],
)
def test_bad_options_write_nothing(model, out, options, message):
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(model, out, **options)
    assert listing(out.parent) == [model.name]


@pytest.mark.parametrize(("value", "message"), [(np.nan, "1 value is NaN"), (1e7, "outside fp16")])
def test_a_failure_midway_names_the_tensor_and_keeps_the_old_output(tmp_path, out, value, message):
    tensors = model_tensors()
    tensors[Q_PROJ][3, 3] = value
    model = write_model(tmp_path / "m", tensors)
    out.mkdir()
    (out / "model.safetensors").write_text("old")
    with pytest.raises(aq.AnyquantError, match=f"^{Q_PROJ}: .*{message}"):
        aq.quantize_checkpoint(
            model, out, aq.get_scheme("int8-row", scale_dtype="fp16"), force=True
        )
    assert (listing(tmp_path), (out / "model.safetensors").read_text()) == (["m", "out"], "old")


def test_a_folder_that_holds_anything_needs_force(model, out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(aq.OutputExistsError, match="--force"):
        aq.quantize_checkpoint(model, out)
    assert listing(out) == ["notes.txt"]


@pytest.mark.parametrize("relative", [".", "inside"])
def test_the_output_may_not_overlap_the_source(model, relative):
    before = listing(model)
    with pytest.raises(aq.OptionError, match="overlaps the source"):
        aq.quantize_checkpoint(model, model / relative, force=True)
    assert listing(model) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(model, out, encoding):
    (model / "config.json").write_bytes('{\r\n"name": "é"\r\n}\r\n'.encode(encoding))
    aq.quantize_checkpoint(model, out)
    assert json.loads((out / "config.json").read_text())["name"] == "é"


def test_another_tool_s_quantization_is_named(tmp_path, out):
    model = write_model(tmp_path / "m", quantization_config={"quant_method": "aqlm"})
    with pytest.raises(aq.FileFormatError, match="already quantized, by 'aqlm'"):
        aq.quantize_checkpoint(model, out)
