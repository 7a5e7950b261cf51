"""The model that calibration and ``evaluate`` run, against the one that transformers loads."""

from collections import defaultdict

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from gguf_models import write_model, write_text
from gguf_variants import VARIANTS
from sweep.tiny_architectures import differences, outputs_of, tiny

pytestmark = [
    pytest.mark.needs("torch", "transformers", "sentencepiece"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

# Between them, these have rotary tables, position ids, scaled embeddings, masks and batch norms.
WITH_BUFFERS = "bart bert clip gemma3 gpt_neo gptj llava modernbert qwen2_vl resnet swin xglm"


@pytest.mark.parametrize("name", WITH_BUFFERS.split())
def test_an_empty_model_gets_its_buffers_and_weights(name, tmp_path):
    model = tiny(name, tmp_path)
    expected = outputs_of(model.model_class.from_pretrained(model.folder), model.inputs)
    streamed = load_model(open_checkpoint(model.folder), None)._model
    assert not differences(outputs_of(streamed, model.inputs), expected)
    assert all(parameter.is_meta for parameter in streamed.parameters())


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt2", "gpt_neox", "lfm2", "llama", "qwen3_next"])
def test_watchers_see_what_transformers_caches(name, tmp_path):
    model, window, seen = tiny(name, tmp_path), [3, 4, 5, 6], defaultdict(list)
    streamed = load_model(open_checkpoint(model.folder), None)
    sites = [(module, slot) for module in streamed.attention() for slot in "kv"]
    streamed.watch_cache({site: seen[site].append for site in sites}, [window])
    theirs = model.model_class.from_pretrained(model.folder)
    with torch.no_grad():
        cache = theirs(torch.tensor([window]), use_cache=True).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    expected = [[values] for layer in layers for values in (layer.keys, layer.values)]
    assert expected
    torch.testing.assert_close([seen[site] for site in sites], expected)


@pytest.mark.parametrize("inputs_first", [False, True])
def test_experts_that_a_converter_turns_by_their_shape_are_read(inputs_first, tmp_path):
    kind, tokenizer, config = VARIANTS["qwen3-vl-moe"]
    source = write_model(tmp_path / "source", kind, tokenizer, torch.float32, **config)
    theirs, window = hf.AutoModelForImageTextToText.from_pretrained(source), [3, 4, 5, 6]
    with torch.no_grad():
        expected = theirs(torch.tensor([window])).logits[0].log_softmax(-1)
    if inputs_first:
        stored = load_file(source / "model.safetensors")
        turned = {n: x.mT.contiguous() if "experts" in n else x.clone() for n, x in stored.items()}
        del theirs, stored  # Windows cannot replace a file that is mapped.
        save_file(turned, source / "model.safetensors")
    streamed = load_model(open_checkpoint(source), None)
    torch.testing.assert_close(streamed.log_probabilities(window), expected)

    data = {"calibration": write_text(tmp_path / "text.txt"), "samples": 4, "seq_len": 16}
    aq.quantize_checkpoint(source, tmp_path / "out", "int8-row", format="anyquant", **data)
    with torch.no_grad():
        logits = aq.load_pretrained(tmp_path / "out")(torch.tensor([window])).logits
    assert aq.error(expected, logits[0].log_softmax(-1)).sqnr_db > 30
