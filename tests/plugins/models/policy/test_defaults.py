"""With no scheme, size or budget, the result is a model that still does its job."""

import copy
import re

import pytest
import torch
import transformers as hf
from PIL import Image
from torch import nn

import anyquant as aq
from anyquant.registry.entries import registry
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.policy import conventions
from anyquant_plugins.models.policy.layers import Role
from manual import run_command
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "PIL", "transformers")

TOKENS = torch.tensor([[3, 14, 15, 9, 26]])


def schemes_of(report):
    return {layer.name.removesuffix(".weight"): layer.scheme.split()[0] for layer in report.layers}


def packed_in(model):
    modules = ((name, getattr(m, "weight_quantizer", None)) for name, m in model.named_modules())
    return {name: str(packed.tensor.scheme) for name, packed in modules if packed is not None}


def divergence(expected, actual):
    p, q = (logits.detach().float().log_softmax(-1) for logits in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


def resnet(folder):
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[64, 512], depths=[1, 2])
    model = hf.ResNetForImageClassification(config).eval()
    model.save_pretrained(folder)
    hf.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "config", "format", "tables"),
    [
        ("llama", {}, "compressed-tensors", {}),
        ("llama", {"tie_word_embeddings": True}, "compressed-tensors", {}),
        ("gpt2", {"max_position_embeddings": 16}, "anyquant", {"transformer.wte": "int8-g64"}),
    ],
)
def test_a_language_model_keeps_its_predictions(tmp_path, kind, config, format, tables):
    source, out = write_language_model(tmp_path / "source", kind, **config), tmp_path / "out"
    report, scope = aq.quantize_checkpoint(source, out), {}
    assert (report.format, report.warning) == (format, None)
    assert {n: s for n, s in schemes_of(report).items() if not re.search(r"\.\d", n)} == tables
    exec(report.loading_code, scope)
    model = hf.AutoModelForCausalLM.from_pretrained(source)
    assert divergence(model(TOKENS).logits, scope["model"](TOKENS).logits) < 0.003


def test_calibration_with_a_method_does_not_lower_the_bits(tmp_path):
    source = write_language_model(tmp_path / "source", "gpt2")
    data = {"calibration": write_text(tmp_path / "text.txt"), "samples": 4, "seq_len": 16}
    report = aq.quantize_checkpoint(source, tmp_path / "out", method="compensated", **data)
    assert set(schemes_of(report).values()) == {"int8-row", "int8-g64"}
    model, loaded = hf.GPT2LMHeadModel.from_pretrained(source), aq.load_pretrained(tmp_path / "out")
    assert divergence(model(TOKENS).logits, loaded(TOKENS).logits) < 0.003


def test_float_activations_get_float_weights(tmp_path):
    source = write_language_model(tmp_path / "source")
    report = aq.quantize_checkpoint(source, tmp_path / "out", activations="fp8_e4m3-row")
    assert set(schemes_of(report).values()) == {"fp8_e4m3-row"}


def test_an_encoder_gets_its_token_table_quantized_and_loads_plainly(tmp_path):
    source = write_language_model(tmp_path / "source", "bert", hf.AutoModel, vocab_size=512)
    report = aq.quantize_checkpoint(source, tmp_path / "out")
    assert [n for n in schemes_of(report) if "embeddings" in n] == ["embeddings.word_embeddings"]
    before, after = (hf.AutoModel.from_pretrained(tmp_path / name) for name in ("source", "out"))
    assert aq.error(before(TOKENS)[0].detach(), after(TOKENS)[0].detach()).cosine > 0.999


def test_a_format_that_would_leave_a_large_table_as_floats_is_passed_over(tmp_path):
    sizes = {"vocab_size": 50_000, "hidden_size": 256, "intermediate_size": 12_288}
    source = write_language_model(tmp_path / "source", tie_word_embeddings=True, **sizes)
    report = aq.quantize_checkpoint(source, tmp_path / "out", dry_run=True)
    assert report.format == "anyquant"
    assert report.output_bytes < 0.65 * report.source_bytes
    named = aq.quantize_checkpoint(source, tmp_path / "out", "int8-row", dry_run=True)
    assert named.format == "compressed-tensors"


def test_ignoring_a_tied_head_keeps_its_embedding(tmp_path):
    source = write_language_model(tmp_path / "source", "gpt2")
    report = aq.quantize_checkpoint(source, tmp_path / "out", ignore="lm_head", dry_run=True)
    model = aq.quantize_model(hf.GPT2LMHeadModel.from_pretrained(source), ignore="lm_head")
    assert "transformer.wte" not in schemes_of(report) | packed_in(model)


def test_a_convolutional_model_keeps_its_head_and_its_smallest_layers(tmp_path):
    model, images = resnet(tmp_path / "source"), torch.randn(4, 3, 32, 32)
    report = aq.quantize_checkpoint(tmp_path / "source", tmp_path / "out")
    quantized = aq.quantize_model(copy.deepcopy(model))
    assert packed_in(quantized).keys() == schemes_of(report).keys()
    assert not [name for name in schemes_of(report) if re.search("embedder|classifier", name)]
    assert report.overall_bits_per_weight < 0.65 * 16
    assert aq.error(model(images).logits.detach(), quantized(images).logits.detach()).cosine > 0.999


def test_the_summary_of_a_convolutional_model_is_true_and_short(tmp_path):
    resnet(tmp_path / "source")
    (tmp_path / "images").mkdir()
    for shade in (0, 200):
        Image.new("RGB", (32, 32), (shade, 90, 30)).save(tmp_path / "images" / f"{shade}.png")
    flags = f"--calibration {tmp_path / 'images'} --samples 2 --method compensated"
    printed = run_command(f"anyquant quantize {tmp_path / 'source'} {tmp_path / 'out'} {flags}")
    assert "nothing to quantize" not in printed
    assert printed.count("always zero") == 1
    assert printed.count("Note:") <= 3


def test_an_image_model_with_data_meets_the_default_loss_on_other_images(tmp_path):
    source = tmp_path / "source"
    model, pixels = resnet(source), torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8).numpy()
    (tmp_path / "images").mkdir()
    for number, values in enumerate(pixels):
        Image.fromarray(values).save(tmp_path / "images" / f"{number}.png")
    data = {"calibration": tmp_path / "images", "samples": 4}
    report = aq.quantize_checkpoint(source, tmp_path / "out", **data)
    processor = hf.ConvNextImageProcessor.from_pretrained(source)
    aside = processor(list(pixels[1::2]), return_tensors="pt")
    expected = divergence(
        model(**aside).logits, aq.load_pretrained(tmp_path / "out")(**aside).logits
    )
    assert report.loss == pytest.approx(expected, rel=0.05, abs=1e-6)
    assert report.loss <= 0.03
    assert report.bits_per_weight < 8


@pytest.mark.parametrize("scheme", [None, "int4-g32"])
def test_a_detector_keeps_every_prediction_head(tmp_path, scheme):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.YolosConfig(**sizes, num_hidden_layers=1, image_size=[32, 32])
    model = hf.YolosForObjectDetection(config)
    model.save_pretrained(tmp_path / "source")
    report = aq.quantize_checkpoint(tmp_path / "source", tmp_path / "out", scheme, dry_run=True)
    for names in (schemes_of(report), packed_in(aq.quantize_model(model, scheme))):
        assert {name.partition(".")[0] for name in names} == {"vit"}


@pytest.mark.parametrize(
    ("module", "is_head"),
    [
        *((name, True) for name in ("bbox_predictor.layers.0", "decoder.bbox_embed.0.layers.1")),
        *((name, True) for name in ("class_embed.3", "pre_classifier", "decoder.decoder_pred")),
        *((name, True) for name in ("discriminator_predictions.dense", "roi_heads.box_head.fc6")),
        *((name, False) for name in ("h.0.multi_head_attention.Wq", "layers.0.multihead_attn.q")),
    ],
)
def test_heads_are_known_by_what_their_names_say(module, is_head):
    assert conventions.is_head(module) == is_head


def test_a_plain_module_keeps_its_last_layer_and_gives_no_warning(recwarn):
    layers = nn.Embedding(100, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4)
    assert packed_in(aq.quantize_model(nn.Sequential(*layers))) == {
        "0": "int8-row",
        "1": "int8-row",
    }
    assert packed_in(aq.quantize_model(nn.Linear(64, 4))) == {"": "int8-row"}
    assert not [each for each in recwarn if each.category is aq.AnyquantWarning]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_summary_s_way_to_go_smaller_works(tmp_path, kind):
    source = write_language_model(tmp_path / "source", kind, hidden_size=128)
    report = aq.quantize_checkpoint(source, tmp_path / "out")
    size = re.search(r"use --size (\S+)\.", report.advice)[1]
    smaller = aq.quantize_checkpoint(source, tmp_path / "smaller", size=size, dry_run=True)
    assert not smaller.problems
    assert smaller.output_bytes < 0.9 * report.output_bytes


@pytest.mark.parametrize(
    ("scheme", "warns"), [("int2-g32", True), ("int4-g32", True), ("int6-g32", False)]
)
def test_a_scheme_is_obeyed_with_a_warning_if_it_is_likely_to_ruin(tmp_path, scheme, warns):
    source = write_language_model(tmp_path / "source")
    printed = run_command(f"anyquant quantize {source} {tmp_path / 'out'} --scheme {scheme}")
    assert f"14 layers in {scheme}" in printed
    assert ("likely to ruin" in printed) == warns


def test_the_summary_gives_the_loader_that_saves_memory_too(tmp_path):
    source, out = write_language_model(tmp_path / "source"), tmp_path / "out"
    usual, _, packed = run_command(f"anyquant quantize {source} {out}").partition("to floats")
    assert "LlamaForCausalLM.from_pretrained(" in usual
    scope = {}
    exec("\n".join(line.strip() for line in packed.splitlines()[1:3]), scope)
    scope["model"](TOKENS)
    assert len(packed_in(scope["model"])) == 14


@pytest.mark.parametrize(
    "config",
    [
        {"_class_name": "FluxTransformer2DModel", "_diffusers_version": "0.36.0"},
        {"architecture": "vit_tiny", "pretrained_cfg": {"classifier": "fc"}},
    ],
)
def test_no_answer_depends_on_the_order_of_the_plugins(config):
    shapes = {"blocks.0.to_q": (64, 64), "moe.conv": (8, 8, 3, 3), "fc": (4, 64)}
    tensors = {f"{n}.weight": TensorInfo(f"{n}.weight", s, "float32") for n, s in shapes.items()}
    plugins = [entry.value for entry in registry().entries("conventions")]
    assert {plugin.default_format(config) for plugin in plugins} == {None, "anyquant"}
    answers = [item for plugin in plugins for item in plugin.tensor_roles(tensors, config).items()]
    assert len(set(answers)) == len(dict(answers))
    assert dict(answers)["moe.conv.weight"] is Role.CONVOLUTION
