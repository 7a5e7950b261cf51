"""Speech models and detectors on files, and ``evaluate`` as a check, judged by transformers."""

import json

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf
from PIL import Image

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.data.corpus import read_corpus
from anyquant_plugins.models.data.media import read_audio
from damage import command
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "PIL", "soundfile", "soxr", "transformers")

BLOCKS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
BLOCKS |= {"num_attention_heads": 2, "initializer_range": 0.15}


def tone(hertz, rate=16000, seconds=0.5):
    return np.float32(0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate))


def sound(number):
    return tone(200 + 150 * number, seconds=0.3 + 0.1 * (number % 2))


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    for number in range(8):
        soundfile.write(folder / f"{number}.WAV", sound(number), 16000, "FLOAT")
        Image.new("RGB", (8, 8)).save(folder / f"{number}.png")
    return folder


def write_speech_model(folder, kind):
    torch.manual_seed(0)
    if kind == "ctc":
        sizes = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 8}
        model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**BLOCKS, **sizes))
        extractor = hf.Wav2Vec2FeatureExtractor()
    else:
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
        sizes = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()}
        sizes |= {"d_model": 32, "vocab_size": 40, "init_std": 0.3}
        sizes |= {"max_source_positions": 50, "max_target_positions": 10}
        tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
        config = hf.WhisperConfig(
            **sizes, **tokens, decoder_start_token_id=1, begin_suppress_tokens=None
        )
        model = hf.WhisperForConditionalGeneration(config)
        extractor = hf.WhisperFeatureExtractor(chunk_length=1)
    model.save_pretrained(folder)
    extractor.save_pretrained(folder)
    return model.eval(), extractor


def decoded(model, output):
    aq.dequantize_checkpoint(output, output.with_suffix(".float"), dtype="float32")
    return type(model).from_pretrained(output.with_suffix(".float")).eval()


def evaluated(*arguments):
    result = command("evaluate", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def divergences(expected, actual):
    p, q = (torch.distributions.Categorical(logits=x.logits) for x in (expected, actual))
    return torch.distributions.kl_divergence(p, q).flatten()


@pytest.mark.parametrize("kind", ["whisper", "ctc"])
def test_a_speech_model_is_calibrated_and_judged_on_its_tokens(kind, speech, tmp_path):
    source, plain, fitted = (tmp_path / name for name in ("source", "plain", "fitted"))
    model, extractor = write_speech_model(source, kind)
    aq.quantize_checkpoint(source, plain, "int4-row", format="anyquant")
    aq.quantize_checkpoint(
        source, fitted, "int4-row", format="anyquant", calibration=speech, samples=6
    )
    quantized, rows = decoded(model, plain), []
    with torch.no_grad():
        for number in range(8):
            inputs = dict(extractor(sound(number), sampling_rate=16000, return_tensors="pt"))
            if kind == "whisper":
                tokens = hf.GenerationMixin.generate(model, **inputs, max_length=10)
                inputs["decoder_input_ids"] = tokens[tokens != 0][None]
            rows.append(divergences(model(**inputs), quantized(**inputs)))
    before, after = (
        evaluated(source, x, "--audio", speech, "--samples", 8) for x in (plain, fitted)
    )
    assert before["tokens"] == len(torch.cat(rows)) > 16
    assert before["loss"] == before["kl"] == pytest.approx(torch.cat(rows).mean().item(), rel=0.01)
    assert after["loss"] < 0.8 * before["loss"]


def test_a_detector_is_judged_on_its_boxes_too(speech, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    torch.manual_seed(0)
    config = hf.YolosConfig(**BLOCKS, image_size=[32, 32], patch_size=8, num_detection_tokens=5)
    (model := hf.YolosForObjectDetection(config).eval()).save_pretrained(source)
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (source / "preprocessor_config.json").write_text(json.dumps(settings))
    recipe = aq.Recipe("int2-row", {"bbox_predictor": "int2-row"})
    aq.quantize_checkpoint(source, out, recipe, format="anyquant", ignore=["vit", "class_labels*"])
    processor = hf.AutoImageProcessor.from_pretrained(source)
    inputs = processor(Image.open(speech / "0.png"), return_tensors="pt")
    with torch.no_grad():
        a, b = (x(**inputs).pred_boxes for x in (model, decoded(model, out)))
    result = evaluated(source, out, "--images", speech / "0.png", "--samples", 1)
    assert (result["measured_output"], result["kl"], result["top1"]) == ("boxes", 0, 1)
    assert result["loss"] == pytest.approx(((a - b).norm() / a.norm()).item() ** 2, rel=1e-3)
    assert 0 < result["box_iou"] < 0.99


def test_evaluate_fails_above_the_limit(tmp_path):
    source, out = write_language_model(tmp_path / "source"), tmp_path / "out"
    aq.quantize_checkpoint(source, out, "int4-g32", method="minmax")
    given = [source, out, "--text", write_text(tmp_path / "a.txt"), "--samples", 2, "--seq-len", 32]
    result = evaluated(*given)
    assert 0 < result["loss"] == result["kl"] < result["loss_p99"]
    for factor, status, word in ((1.01, 0, "within"), (0.99, 1, "above")):
        shown = command("evaluate", *given, "--max-loss", factor * result["loss"])
        assert shown.exit_code == status
        for words in (result["meaning"], "99th percentile", "Perplexity", f"is {word} the limit"):
            assert words in shown.stdout
    assert command("evaluate", *given, "--max-loss", 0, "--json").exit_code == 1
    assert "at least 0, not nan" in command("evaluate", *given, "--max-loss", "nan").stderr


def test_data_of_the_wrong_kind_says_what_the_model_needs(speech, tmp_path):
    write_speech_model(listener := tmp_path / "whisper", "whisper")
    for source, data, message in (
        (listener, write_text(tmp_path / "a.txt"), "no text; give it a folder of audio files"),
        (listener, speech / "0.png", "no images; give it a folder of audio files"),
        (listener, "self", "calibration text; give it a folder of audio files"),
        (write_language_model(tmp_path / "llama"), speech / "0.WAV", "no audio; give it a file of"),
    ):
        with pytest.raises(aq.CheckpointError, match=message):
            aq.quantize_checkpoint(source, tmp_path / "o", "int4-row", calibration=data, samples=1)


def test_further_samples_are_other_files(speech, tmp_path):
    write_speech_model(tmp_path, "ctc")
    model, corpus = load_model(open_checkpoint(tmp_path), None), read_corpus(speech)
    samples = corpus.samples(model, 5, 2) + corpus.further_samples(model, 5, 2)
    assert len({x["input_values"].numpy().tobytes() for x in samples}) == len(samples) == 8
    assert corpus.further_samples(model, 8, 2) == []


@pytest.mark.versions
@pytest.mark.parametrize(("suffix", "rate"), [("wav", 8000), ("flac", 44100), ("mp3", 48000)])
def test_any_recording_becomes_one_channel_at_the_model_s_rate(suffix, rate, tmp_path):
    path = tmp_path / f"é.{suffix}"
    soundfile.write(path, tone(440, rate)[:, None] * [1.5, 0.5], rate)
    values = read_audio(path, 16000)
    assert (values.dtype, values.shape) == (np.float32, (8000,))
    np.testing.assert_allclose(values[800:-800], tone(440)[800:-800], atol=0.02)


@pytest.mark.versions
def test_long_and_damaged_recordings(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(50, 1000, 100), 1000)
    assert read_audio(path, 2000).shape == (30 * 2000,)
    for values, message in (([], "holds no sound"), ([0, np.nan], "holds NaN")):
        soundfile.write(path, np.float32(values), 1000, "FLOAT")
        with pytest.raises(aq.FileFormatError, match=message):
            read_audio(path, 2000)
    path.write_bytes(b"not a sound")
    with pytest.raises(aq.FileFormatError, match=r"a\.wav cannot be read as audio"):
        read_audio(path, 2000)
