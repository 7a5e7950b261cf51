"""A checkpoint and the same model in memory take the same options, with the same meaning."""

import inspect

import pytest
import torch
import transformers as hf

import anyquant as aq
from samples import assert_same_tensor
from tiny_models import WORDS, load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

SHARED = (
    "scheme method activations kv_cache calibration observer bits max_loss ignore include options"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_language_model(tmp_path_factory.mktemp("source"))


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


def tokens_of(text):
    return torch.tensor(list(map(WORDS.index, text.read_text("utf-8").split()[:256]))).view(8, 32)


def test_every_option_of_a_model_is_one_of_a_checkpoint():
    in_memory = inspect.signature(aq.quantize_model).parameters
    on_disk = inspect.signature(aq.quantize_checkpoint).parameters
    assert in_memory.keys() - {"model"} == set(SHARED.split())
    assert all(in_memory[name].default == on_disk[name].default for name in SHARED.split())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scheme": "int4-g16", "ignore": ["layers.0", "re:.*o_proj"], "include": "lm_head"},
        {"scheme": "int8-row", "include": "re:.*(embed_tokens|lm_head)", "ignore": "lm_head"},
        {"scheme": aq.Recipe("int3-g16", {"down_proj": "int8-row", "k_proj": None})},
        {"scheme": "nvfp4"},
        {"scheme": "nvfp4", "method": "minmax", "convention": "half_range"},
        {"scheme": aq.Recipe("nvfp4", {"v_proj": "int8-row"})},
        {"scheme": "int4-g16", "activations": "int8-row"},
    ],
)
def test_both_give_the_same_weights(source, tmp_path, options):
    aq.quantize_checkpoint(source, tmp_path / "out", **options, format=_format(options))
    written = {k: q for k, q in aq.load(tmp_path / "out").items() if hasattr(q, "scheme")}
    model = aq.quantize_model(hf.AutoModelForCausalLM.from_pretrained(source), **options)
    packed = {
        f"{name}.weight": module.weight_quantizer.tensor
        for name, module in model.named_modules()
        if hasattr(module, "weight_quantizer")
    }
    assert packed.keys() == written.keys()
    for name, q in packed.items():
        assert_same_tensor(q, written[name])


def _format(options):
    return "compressed-tensors" if "activations" in options else "anyquant"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"bits": 1.5}, "from 2 to 16"),
        ({"bits": 17}, "from 2 to 16"),
        ({"bits": 4}, "needs calibration data"),
        ({"kv_cache": "fp8_e4m3"}, "needs calibration data"),
        ({"kv_cache": "fp8_e4m3-row"}, "one scale per tensor"),
        ({"activations": "int8"}, "are static"),
        ({"activations": "int8-row", "negative_scales": True}, "misread negative scales"),
        ({"observer": "mse"}, "needs per-tensor activations"),
        ({"method": "gptq"}, "needs calibration data"),
        ({"ignore": "nothing"}, "matches no tensor"),
        ({"ignore": "*"}, "to quantize"),
        (
            {"include": ["embed_tokens", "lm_head"], "ignore": "lm_head"},
            "lm_head.* was included but cannot be quantized: ignored on request",
        ),
    ],
)
def test_both_refuse_alike(source, tmp_path, options, problem):
    with pytest.raises(aq.AnyquantError, match=problem) as on_disk:
        aq.quantize_checkpoint(source, tmp_path / "out", "int8-row", **options)
    with pytest.raises(on_disk.type, match=problem):
        aq.quantize_model(load_float32(source), "int8-row", **options)


def test_a_checkpoints_kv_cache_scales_are_what_transformers_would_cache(source, text, tmp_path):
    out, plain, data = tmp_path / "out", tmp_path / "plain", {"samples": 8, "seq_len": 32}
    aq.quantize_checkpoint(source, out, "int8-row", kv_cache="fp8_e4m3", calibration=text, **data)
    aq.quantize_checkpoint(source, plain, "int8-row", calibration=text, **data)
    scales = aq.load(out)
    with torch.no_grad():
        cache = load_float32(plain)(tokens_of(text), use_cache=True).past_key_values
        rounded = load_float32(out)(tokens_of(text), use_cache=True).past_key_values
    for index, layer in enumerate(cache.layers):
        for part, values in (("k", layer.keys), ("v", layer.values)):
            scale = scales[f"model.layers.{index}.self_attn.{part}_scale"].item()
            assert scale == pytest.approx(values.abs().max().item() / 448, rel=2**-7)
    assert len(rounded.layers[0].keys.unique()) <= 256 < len(cache.layers[0].keys.unique())


def test_a_format_without_a_place_for_the_cache_is_refused_first(source, text, tmp_path):
    with pytest.raises(aq.OptionError, match="no place for the scales of a KV cache"):
        aq.quantize_checkpoint(
            source, tmp_path / "out", kv_cache="fp8_e4m3", calibration=text, format="anyquant"
        )
