"""Calibrating and evaluating checkpoints of every kind, judged by transformers."""

import json
import random

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import anyquant as aq
from anyquant_plugins.models.evaluation.predictions import evaluate_checkpoint
from anyquant_plugins.models.libraries import streamed_weights as weights
from tiny_models import SIZES, WORDS, write_language_model

pytestmark = pytest.mark.needs("torch", "PIL", "transformers")

DATA = {"samples": 24, "seq_len": 48}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
VISION |= {"image_size": 32, "patch_size": 8}
T5 = {
    "d_model": 32,
    "d_ff": 64,
    "d_kv": 16,
    "num_layers": 3,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
TEXT_MODELS = {
    "bert": (hf.AutoModel, {}),
    "distilbert": (
        hf.AutoModelForSequenceClassification,
        {"hidden_dim": 64, "num_labels": 5, "pad_token_id": 1},
    ),
    "roberta": (hf.AutoModelForMaskedLM, {"pad_token_id": 1}),
    "nomic_bert": (hf.AutoModel, {"pad_token_id": 1}),
    "t5": (hf.AutoModelForSeq2SeqLM, T5),
    "bart": (
        hf.AutoModelForSeq2SeqLM,
        BART
        | {
            "encoder_attention_heads": 2,
            "decoder_attention_heads": 2,
            "init_std": 0.15,
            "pad_token_id": 1,
        },
    ),
    "llama": (hf.AutoModelForSequenceClassification, {"num_labels": 5, "pad_token_id": 1}),
    "mixtral": (hf.AutoModelForCausalLM, {"num_local_experts": 4}),
    "qwen3_moe": (
        hf.AutoModelForCausalLM,
        {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    ),
    "gpt_oss": (hf.AutoModelForCausalLM, {"num_local_experts": 4, "head_dim": 16}),
}


def words(count, seed):
    """A few words are common, as in real text, so that the Hessians have something to show."""
    return random.Random(seed).choices(WORDS[4:], [1 / rank**2 for rank in range(1, 61)], k=count)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sentences.jsonl"
    path.write_text(
        "\n".join(json.dumps({"text": " ".join(words(8 + n % 5, n))}) for n in range(200))
    )
    return path


def picture(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    return Image.fromarray(coarse).resize((40, 48))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "class").mkdir()
    for number in range(24):
        picture(number).convert(["RGB", "L", "RGBA"][number % 3]).save(
            folder / "class" / f"{number}.PNG"
        )
    (folder / "class" / "0.txt").write_text("w1 w2\n")
    (folder / "._0.png").write_bytes(b"not an image")
    return folder


def errors(source, outputs, inputs):
    """Return each output's squared error, when transformers runs it on its decoded weights."""
    kind = getattr(hf, json.loads((source / "config.json").read_text())["architectures"][0])

    def run(folder):
        with torch.no_grad():
            return kind.from_pretrained(folder, dtype=torch.float32).eval()(**inputs)[0]

    for each in outputs:
        aq.dequantize_checkpoint(each, each.with_suffix(".float"), dtype="float32")
    return [aq.error(run(source), run(each.with_suffix(".float"))).mse for each in outputs]


def both(source, tmp_path, data, scheme="int3-row", **options):
    outputs, sizes = (
        (tmp_path / "plain", tmp_path / "fitted"),
        DATA if data.is_file() else {"samples": 24},
    )
    aq.quantize_checkpoint(source, outputs[0], scheme, format="anyquant", **options)
    return outputs, aq.quantize_checkpoint(
        source, outputs[1], scheme, format="anyquant", calibration=data, **sizes, **options
    )


def evaluated(source, output, data):
    return evaluate_checkpoint(str(source), str(output), data, 4, 48, None, lambda *_: None)


def tokens():
    return torch.tensor([[WORDS.index(word) for word in words(11, 1000 + n)] for n in range(32)])


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_calibration_lowers_the_error_of_every_kind_of_text_model(kind, text, tmp_path):
    auto, sizes = TEXT_MODELS[kind]
    source = write_language_model(tmp_path / "source", kind, auto, **sizes)
    outputs, report = both(source, tmp_path, text)
    inputs = {"input_ids": tokens()}
    inputs |= {"decoder_input_ids": tokens()[:, :4]} if kind in ("t5", "bart") else {}
    plain, fitted = errors(source, outputs, inputs)
    assert fitted < (1 if kind == "gpt_oss" else 0.8) * plain
    unreached = any("does not reach" in notice for notice in report.notices)
    assert unreached == (kind in ("gpt_oss", "nomic_bert"))
    before, after = (evaluated(source, each, text) for each in outputs)
    assert (before.perplexity is not None) == (auto is hf.AutoModelForCausalLM)
    if auto is hf.AutoModel:
        assert before.kl is None
        assert 0.5 < before.worst_cosine < before.cosine < after.cosine < 1
    else:
        assert 0 < after.kl < before.kl


def test_an_expert_that_gets_no_token_is_named(text, tmp_path):
    sizes = {"num_local_experts": 16, "num_experts_per_tok": 1}
    source = write_language_model(tmp_path / "source", "mixtral", **sizes)
    report = aq.quantize_checkpoint(
        source, tmp_path / "o", "int4-g32", calibration=text, samples=1, seq_len=4
    )
    assert any("experts." in each and "rounded without" in each for each in report.notices)
    assert sum("experts" in layer.name for layer in report.layers) == 2 * 16 * 3


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_an_encoder_and_a_decoder_are_held_one_block_at_a_time(kind, text, tmp_path, monkeypatch):
    source = write_language_model(
        tmp_path / "source", kind, *TEXT_MODELS[kind][:1], **TEXT_MODELS[kind][1]
    )
    held, resident = [], weights.resident
    monkeypatch.setattr(weights, "resident", lambda module: held.append(module) or resident(module))
    aq.quantize_checkpoint(source, tmp_path / "o", "int4-g32", calibration=text, **DATA)
    assert len(held) == {"t5": 5, "bart": 4}[kind]
    assert all(type(each).__name__.endswith(("Block", "Layer")) for each in held)


def write_image_model(folder, kind):
    torch.manual_seed(0)
    if kind == "resnet":
        config = hf.ResNetConfig(
            embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2], layer_type="basic"
        )
    else:
        config = hf.ViTConfig(**VISION, initializer_range=0.15)
    config.num_labels = 8
    hf.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("kind", "scheme"), [("resnet", "int3-row"), ("resnet", "int3-g16-h16"), ("vit", "int3-g32")]
)
def test_an_image_model_takes_a_folder_of_images(kind, scheme, images, text, tmp_path):
    source = write_image_model(tmp_path / "source", kind)
    outputs, _ = both(
        source, tmp_path, images, scheme, ignore="embedder.embedder" if "-h" in scheme else ()
    )
    inputs = hf.AutoImageProcessor.from_pretrained(source)(
        [picture(100 + n) for n in range(16)], return_tensors="pt"
    )
    plain, fitted = errors(source, outputs, inputs)
    assert fitted < 0.7 * plain
    result = evaluated(source, outputs[1], images)
    assert (result.tokens, result.perplexity) == (4, None)
    with pytest.raises(aq.CheckpointError, match="takes no text; give it a folder of images"):
        evaluated(source, outputs[1], text)


@pytest.mark.parametrize("with_images", [False, True])
def test_a_vision_language_model_takes_text_or_images(with_images, images, text, tmp_path):
    source = write_language_model(tmp_path / "source")
    tokenizer = hf.AutoTokenizer.from_pretrained(
        source, extra_special_tokens={"image_token": "user"}
    )
    pixels = hf.AutoImageProcessor.from_pretrained(write_image_model(tmp_path / "vit", "vit"))
    processor = hf.LlavaProcessor(pixels, tokenizer, 8, "default", num_additional_image_tokens=1)
    parts = hf.CLIPVisionConfig(**VISION), hf.LlamaConfig(**SIZES)
    config = hf.LlavaConfig(
        vision_config=parts[0], text_config=parts[1], image_token_index=WORDS.index("user")
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained(source)
    processor.save_pretrained(source)
    outputs, report = both(source, tmp_path, images if with_images else text, include="fc1")
    assert any("no calibration data arrived" in each for each in report.notices) != with_images
    inputs = {"input_ids": tokens()}
    if with_images:
        inputs = processor(
            [picture(100 + n) for n in range(8)], ["user w1 w2"] * 8, return_tensors="pt"
        )
    plain, fitted = errors(source, outputs, inputs)
    assert fitted < 0.8 * plain
    assert evaluated(source, outputs[1], images if with_images else text).kl > 0


@pytest.mark.parametrize(
    ("tied", "name"), [(True, "embed_tokens"), (False, "embed_tokens"), (False, "lm_head")]
)
def test_the_head_and_the_embedding_are_calibrated(tied, name, text, tmp_path):
    source = write_language_model(tmp_path / "source", tie_word_embeddings=tied)
    outputs, report = both(source, tmp_path, text, aq.Recipe("int8-row", {name: "int3-row"}))
    assert not any(name in notice for notice in report.notices)
    plain, fitted = errors(source, outputs, {"input_ids": tokens()})
    assert fitted < 0.7 * plain

    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        expected = model(tokens()).logits
        batches = [torch.tensor([[WORDS.index(x) for x in words(48, n)]]) for n in range(24)]
        rules = dict.fromkeys([name, "lm_head"] if tied else [name], "int3-row")
        aq.quantize_model(model, aq.Recipe("int8-row", rules), calibration=batches)
        assert aq.error(expected, model(tokens()).logits).mse < 0.7 * plain


def test_a_size_uses_the_measured_sensitivity(text, tmp_path):
    source = write_language_model(tmp_path / "source", hidden_size=64, intermediate_size=128)
    model = hf.AutoModelForCausalLM.from_pretrained(source)
    with torch.no_grad():  # Nothing in the weights' relative errors shows that this block is idle.
        model.model.layers[1].post_attention_layernorm.weight.mul_(1e-3)
    model.save_pretrained(source)
    options = {"size": 75_000, "format": "anyquant", "dry_run": True}
    blind, measured = (
        {
            x.name: x.bits_per_weight
            for x in aq.quantize_checkpoint(source, tmp_path / "o", **options, **data).layers
        }
        for data in ({}, {"calibration": text, **DATA})
    )
    idle = "model.layers.1.mlp.up_proj.weight"
    assert measured[idle] < 2.5 < 4 < blind[idle]
    report = aq.quantize_checkpoint(source, tmp_path / "o", size=75_000, calibration=text, **DATA)
    assert (
        0.97 * 75_000 <= sum(each.stat().st_size for each in (tmp_path / "o").iterdir()) <= 75_000
    )
    assert report.method == "compensated"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["bert", "t5", "mixtral"])
def test_padded_positions_count_for_nothing(kind, side, tmp_path):
    auto, sizes = TEXT_MODELS[kind]
    source = write_language_model(tmp_path / "source", kind, auto, **sizes)
    ids, lengths = tokens(), torch.arange(32)[:, None] // 8 + 5
    mask = torch.arange(11) < lengths if side == "right" else torch.arange(11) >= 11 - lengths
    decoder = {"decoder_input_ids": ids[:, :11]} if kind == "t5" else {}

    def state(batches):
        model = auto.from_pretrained(source, dtype=torch.float32)
        aq.quantize_model(
            model,
            "int4-g32",
            activations="int8",
            calibration=batches,
        )
        return model.state_dict()

    bare = [
        {
            "input_ids": ids[rows][mask[rows]].view(8, -1),
            **{key: x[rows] for key, x in decoder.items()},
        }
        for rows in (slice(at, at + 8) for at in range(0, 32, 8))
    ]
    expected = state(
        [{**each, "attention_mask": torch.ones_like(each["input_ids"])} for each in bare]
    )
    for pad in (1, 50):
        found = state(
            [{"input_ids": ids.masked_fill(~mask, pad), "attention_mask": mask.long(), **decoder}]
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_data_of_the_wrong_kind_is_refused(images, tmp_path):
    source = write_language_model(tmp_path / "source", "bert", hf.AutoModel)
    for data, options, message in (
        (images, {"samples": 4}, "takes no images; give it a file of text"),
        (images, {}, "has 24 images, fewer than 32; pass --samples 24"),
        ("self", {"seq_len": 8}, "cannot generate calibration text"),
    ):
        with pytest.raises(aq.AnyquantError, match=message):
            aq.quantize_checkpoint(source, tmp_path / "o", calibration=data, **options)
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "a.jpg").write_bytes(b"not an image")
    with pytest.raises(aq.FileFormatError, match="cannot be read as an image"):
        evaluate_checkpoint(
            *[str(write_image_model(tmp_path / "vit", "vit"))] * 2,
            tmp_path / "broken",
            1,
            8,
            None,
            print,
        )
