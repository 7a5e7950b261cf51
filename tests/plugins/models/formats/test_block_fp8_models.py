"""Block-FP8 models that transformers quantized, beside its own dequantization of them."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import anyquant as aq
from tiny_models import write_language_model

pytestmark = pytest.mark.needs("torch", "transformers")


@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_weights_are_those_that_transformers_decodes(tmp_path, scales):
    folder, out = tmp_path / "fp8", tmp_path / "out"
    write_language_model(folder)
    options = hf.FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scales)
    quantizer, arrays = Fp8Quantize(FineGrainedFP8HfQuantizer(options)), {}
    for name, weight in load_file(folder / "model.safetensors").items():
        arrays |= quantizer.convert({name: [weight]}) if "_proj" in name else {name: weight}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = options.to_dict()
    (folder / "config.json").write_text(json.dumps(config))

    decoded = aq.dequantize_checkpoint(folder, out, dtype="float32")
    assert sorted(decoded) == sorted(name for name in arrays if name.endswith("_proj.weight"))
    options.dequantize = True
    load = hf.AutoModelForCausalLM.from_pretrained
    theirs = load(folder, dtype=torch.float32, quantization_config=options).state_dict()
    torch.testing.assert_close(load(out, dtype=torch.float32).state_dict(), theirs, rtol=0, atol=0)
