"""NVFP4 and block FP8 with their activations, judged by transformers and compressed-tensors."""

import json

import pytest
import torch
import transformers as hf
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import generate_gparam
from safetensors.torch import load_file, save_file

import anyquant as aq
from anyquant_plugins.models.evaluation.predictions import evaluate_checkpoint
from tiny_models import WORDS, load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "compressed_tensors", "transformers")

SIZES = {"samples": 8, "seq_len": 32}
PRESETS = {"NVFP4": ("nvfp4", "nvfp4"), "FP8_BLOCK": ("fp8_e4m3-128x128", "fp8_e4m3-g128")}
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    write_language_model(folder, hidden_size=128, intermediate_size=256, initializer_range=0.05)
    load_float32(folder).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def tokens(text):
    return torch.tensor(list(map(WORDS.index, text.read_text("utf-8").split()[:256]))).view(8, 32)


def streamed(source, out, text, scheme, activations, **options):
    options |= {"activations": activations, "calibration": text, **SIZES}
    aq.quantize_checkpoint(source, out, scheme, **options)
    return load_file(out / "model.safetensors")


def exported(source, out, tokens, scheme, activations, **options):
    model = load_float32(source)
    aq.quantize_model(model, scheme, activations=activations, calibration=[tokens], **options)
    aq.export_model(model, out)
    return model


@torch.no_grad()
def logits(model, tokens):
    return model(tokens).logits


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("in_memory", [False, True])
@torch.no_grad()
def test_runtimes_round_as_we_do(source, text, tokens, tmp_path, preset, in_memory):
    out = tmp_path / "out"
    if in_memory:
        model = exported(source, out, tokens, *PRESETS[preset])
    else:
        streamed(source, out, text, *PRESETS[preset])

    config = json.loads((out / "config.json").read_text())["quantization_config"]
    (group,), theirs = config["config_groups"].values(), preset_name_to_scheme(preset, ["Linear"])
    unused = {"observer", "zp_dtype"}  # Neither matters once a symmetric model is calibrated.
    for part in ("weights", "input_activations"):
        ours = QuantizationArgs(**group[part]).model_dump(exclude=unused)
        assert ours == getattr(theirs, part).model_dump(exclude=unused)

    # transformers decodes NVFP4 weights to bfloat16, so a float32 model has it decode them while
    # loading. It rounds activations only without that.
    whole = json.loads((out / "config.json").read_text())
    assert whole["quantization_config"].pop("dequantize", False) == (preset == "NVFP4")
    (out / "config.json").write_text(json.dumps(whole))
    judge = hf.AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16)
    loaded = aq.load_pretrained(out)
    found = logits(loaded, tokens)
    assert (logits(judge, tokens) - found).norm() < 0.25 * found.norm()
    if in_memory:
        torch.testing.assert_close(found, logits(model, tokens))
    weight = judge.get_submodule(f"{ATTENTION}.q_proj").weight.float()
    # One layer is compared, since a value on a rounding boundary changes all the later ones.
    layer, theirs = (m.get_submodule(f"{ATTENTION}.q_proj") for m in (loaded, load_float32(out)))
    torch.testing.assert_close(weight, layer.weight, rtol=0.02, atol=0)
    x = loaded.model.layers[0].input_layernorm(loaded.model.embed_tokens(tokens))
    rounded = forward_quantize(theirs, x, "input", theirs.quantization_scheme.input_activations)
    assert (layer.input_quantizer(x) - rounded).norm() < 0.05 * (x - rounded).norm()

    p, q = (each[:, :-1].log_softmax(-1) for each in (logits(load_float32(source), tokens), found))
    result = evaluate_checkpoint(source, out, text, 8, 32, None, lambda *_: None)
    assert result.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.02)
    aq.dequantize_checkpoint(out, tmp_path / "floats")
    weights_only = logits(load_float32(tmp_path / "floats"), tokens)[:, :-1].log_softmax(-1)
    assert (p.exp() * (p - weights_only)).sum(-1).mean() < 0.8 * result.kl


@torch.no_grad()
def test_the_global_input_scale_is_that_of_compressed_tensors(source, text, tokens, tmp_path):
    found = streamed(source, tmp_path / "a", text, "nvfp4", "nvfp4", method="minmax")
    exported(source, tmp_path / "b", tokens, "nvfp4", "nvfp4", method="minmax")
    model = load_float32(source).model
    x = model.layers[0].input_layernorm(model.embed_tokens(tokens))
    for tensors in (found, load_file(tmp_path / "b/model.safetensors")):
        for name in "qkv":
            scale = tensors[f"{ATTENTION}.{name}_proj.input_global_scale"]
            torch.testing.assert_close(scale, generate_gparam(x.min(), x.max()))


@pytest.mark.parametrize("method", ["mse", "gptq", "compensated"])
def test_calibrated_fp8_layers_that_are_fused_share_both_scales(source, text, tmp_path, method):
    found = streamed(source, tmp_path / "out", text, "fp8_e4m3", "fp8_e4m3", method=method)
    for part in ("weight", "input"):
        q, k, v, o = (found[f"{ATTENTION}.{x}_proj.{part}_scale"].item() for x in "qkvo")
        assert q == k == v != o
    assert evaluate_checkpoint(source, tmp_path / "out", text, 8, 32, None, lambda *_: 0).kl < 0.005


def test_a_saved_model_keeps_its_global_input_scales(source, tokens, tmp_path):
    model = aq.quantize_model(
        load_float32(source), "nvfp4", activations="nvfp4", calibration=[tokens[:1]], method="mse"
    )
    aq.save_model(model, tmp_path / "model.safetensors")
    restored = aq.load_model(load_float32(source), tmp_path / "model.safetensors")
    assert torch.equal(logits(restored, tokens), logits(model, tokens))
    dynamic = aq.quantize_model(load_float32(source), "nvfp4", activations="nvfp4")
    assert not torch.equal(logits(dynamic, tokens), logits(model, tokens))


def test_nvfp4_activations_cannot_be_written_without_calibration(source, tmp_path):
    with pytest.raises(aq.SchemeError, match="need calibration data"):
        aq.quantize_checkpoint(source, tmp_path / "out", "nvfp4", activations="nvfp4")
    model = aq.quantize_model(load_float32(source), "nvfp4", activations="nvfp4")
    with pytest.raises(aq.SchemeError, match="need calibration data"):
        aq.export_model(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())
    with pytest.raises(aq.CalibrationError, match="needs calibration data"):
        aq.quantize_model(load_float32(source), "nvfp4", activations="nvfp4", observer="mse")


def test_groups_of_activations_must_match_the_tiles(source, tmp_path):
    for scheme in ("fp8_e4m3-64x64", "fp8_e4m3-row"):
        with pytest.raises(aq.SchemeError, match="not fp8_e4m3-g128"):
            aq.quantize_checkpoint(source, tmp_path / "out", scheme, activations="fp8_e4m3-g128")


@pytest.mark.parametrize("value", [None, 0.0, float("nan")])
def test_a_damaged_global_input_scale_is_refused(source, text, tmp_path, value):
    tensors = streamed(source, tmp_path / "out", text, "nvfp4", "nvfp4", method="minmax")
    del tensors[name := f"{ATTENTION}.k_proj.input_global_scale"]
    damaged = {} if value is None else {name: torch.tensor([value])}
    save_file(tensors | damaged, tmp_path / "out/model.safetensors")
    with pytest.raises(aq.FileFormatError, match=name):
        aq.load_pretrained(tmp_path / "out")


def test_an_export_says_when_training_has_parted_fused_input_scales(source, tokens, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(source).train()
    aq.prepare_qat(model, "int8-row", activations="int8", learn_scales=True)(tokens)
    model.get_submodule(f"{ATTENTION}.k_proj").input_quantizer.log_gain.data += 1
    with pytest.warns(aq.AnyquantWarning, match=r"k_proj\.input_scale.*differ"):
        aq.export_model(aq.convert_model(model), tmp_path / "out")
