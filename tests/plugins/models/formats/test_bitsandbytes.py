"""Models that transformers and bitsandbytes quantize, beside bitsandbytes' own decoding."""

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
import transformers as hf

import anyquant as aq
from other_tools import UP, altered, distance, floats
from pieces import assert_rows_match
from tiny_models import write_language_model

pytestmark = pytest.mark.needs("torch", "transformers", "bitsandbytes", "accelerate")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SETTINGS = {
    "nf4": NF4,
    "fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "nested": NF4 | {"bnb_4bit_use_double_quant": True},
    "for sharding": NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}
TOKENS = torch.arange(16)[None]


def write(root, settings, kind="llama"):
    """The widths are 96 and 320, so that some blocks of 64 reach into the next row."""
    sizes = {"n_inner": 320} if kind == "gpt2" else {"intermediate_size": 320}
    source = write_language_model(root / "source", kind, hidden_size=96, **sizes)
    config = hf.BitsAndBytesConfig(**settings)
    model = hf.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
    model.save_pretrained(root / "bnb")
    return model, root / "bnb"


def decoded(layer):
    if isinstance(layer, bnb.nn.Linear8bitLt):
        return bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    layer.weight.quant_state.dtype = torch.float32
    return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "llama") for name in SETTINGS), ("nf4", "gpt2")]
)
def test_the_values_are_those_of_bitsandbytes(name, kind, tmp_path):
    model, folder = write(tmp_path, SETTINGS[name], kind)
    tensors, kinds = aq.load(folder), (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt)
    layers = {path: own for path, own in model.named_modules() if isinstance(own, kinds)}
    assert len(layers) >= 8
    assert tensors.keys() == aq.load(tmp_path / "source").keys()
    for path, layer in layers.items():
        q, expected = tensors[f"{path}.weight"], decoded(layer).numpy()
        assert q.scheme.element.bits == (8 if name == "int8" else 4)
        # bitsandbytes multiplies by 1/127 last, and its FP4 kernel has its own copy of the map.
        tolerance = 3e-7 * (name in ("int8", "fp4"))
        np.testing.assert_allclose(floats(q), expected.T if kind == "gpt2" else expected, tolerance)
    assert_rows_match(folder)

    aq.dequantize_checkpoint(folder, tmp_path / "floats", dtype="float32")
    plain = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "floats", dtype="float32")
    with torch.no_grad():
        packed = aq.load_pretrained(folder, dtype="float32")
        assert distance(packed(TOKENS).logits, plain(TOKENS).logits) < 1e-4


def test_int8_converts_exactly(tmp_path):
    _, folder = write(tmp_path, SETTINGS["int8"])
    assert aq.quantize_checkpoint(folder, tmp_path / "out").format == "compressed-tensors"
    new, old = (floats(aq.load(path)[f"{UP}.weight"]) for path in (tmp_path / "out", folder))
    np.testing.assert_array_equal(new, old)


@pytest.mark.parametrize(
    ("name", "arrays", "cause"),
    [
        ("nf4", {".absmax": None}, "absmax is missing"),
        ("nf4", {".absmax": np.ones(3, "f4")}, "the config implies"),
        ("nf4", {".absmax": np.full(480, np.nan, "f4")}, "NaN"),
        ("nf4", {".quant_map": np.zeros(16, "f4")}, "not a 4-bit code"),
        ("nf4", {".quant_state.bitsandbytes__nf4": None}, "0 quant_state"),
        ("nf4", {".quant_state.bitsandbytes__nf4": np.frombuffer(b"{}", "u1")}, "not that of"),
        ("nf4", {"": np.zeros((5, 1), "u1")}, "do not hold shape"),
        ("nested", {".nested_absmax": None}, "nested_absmax is missing"),
        ("int8", {"_format": np.ones((), "u1")}, "tiles"),
    ],
)
def test_an_inconsistent_layer_is_named(name, arrays, cause, tmp_path):
    _, folder = write(tmp_path, SETTINGS[name])
    arrays = {f"{UP}.weight{end}": array for end, array in arrays.items()}
    with pytest.raises(aq.AnyquantError, match=f"{UP}.weight: .*{cause}"):
        aq.load(altered(folder, tmp_path / "damaged", arrays))
