"""The calls in the manual's migration tables, and what it says of their results."""

import json
import re
from pathlib import Path

import pytest
import torch
from bitsandbytes import functional as bitsandbytes
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from torch import nn
from torchao import quantization as torchao
from torchao.prototype.mx_formats.mx_tensor import MXTensor

import anyquant as aq
from manual import migrations, run_command
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs(
    "bitsandbytes", "compressed_tensors", "torch", "torchao", "transformers"
)

X = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))
ROWS = [
    row for peer in ("torchao", "bitsandbytes", "TransformerEngine") for row in migrations(peer)
]
NAMES = {**vars(torchao), **vars(bitsandbytes), "MXTensor": MXTensor, "torch": torch, "aq": aq}
# What decides how a runtime reads and computes.
FIELDS = {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic"}


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 32))


def values_of(call):
    """What a call leads to: a model's outputs, or a tensor's values."""
    match result := eval(call, {**NAMES, "x": X, "model": build()}):
        case nn.Module():
            return result(X)
        case aq.FP8Config():
            model = aq.prepare_fp8(build(), forward=result, backward=result)
            (outputs := model(X)).sum().backward()
            assert all(parameter.grad.any() for parameter in model.parameters())
            return outputs
        case aq.QuantizedTensor():
            return result.dequantize()
        case MXTensor():
            return result.dequantize(torch.float32)
        case (data, bitsandbytes.QuantState() as state):
            return bitsandbytes.dequantize_4bit(data, state)
        case torch.Tensor() | float():
            return torch.as_tensor(result)
    torchao.quantize_(model := build(), result)
    return model(X)


@pytest.mark.parametrize(("theirs", "ours", "results"), ROWS, ids=[row[0] for row in ROWS])
def test_python_calls(theirs, ours, results):
    values = values_of(ours).detach()
    if results.startswith("**Equal scales"):
        torchao.quantize_(model := build(), eval(theirs, NAMES))
        peer = model[0].weight
        q = eval(ours, {"aq": aq, "model": build()})[0].weight_quantizer.tensor
        torch.testing.assert_close(q.scale, peer.scale)
        levels = build()[0].weight.detach().view(*q.scale.shape, -1) / q.scale[..., None]
        apart = levels.view(q.shape)[q.codes != peer.qdata].abs()
        torch.testing.assert_close(apart, torch.full_like(apart, q.scheme.element.max + 0.5))
    elif results.startswith("**Equal"):
        torch.testing.assert_close(values, values_of(theirs))
    else:
        exact = build()(X).detach() if re.search("model|Config", ours) else X
        assert 10 < aq.error(X @ X.T if "matmul" in ours else exact, values).sqnr_db < 60


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    return write_language_model(tmp_path_factory.mktemp("source"), **sizes)


COMMANDS = migrations("llm-compressor")


@pytest.mark.parametrize(("theirs", "ours", "results"), COMMANDS, ids=[row[0] for row in COMMANDS])
def test_commands(theirs, ours, results, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(Path("train.txt"))
    run_command(ours.replace("SOURCE", str(source)))
    config = json.loads(Path("out/config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    if results.startswith("The preset's config"):
        preset = preset_name_to_scheme(re.search(r'scheme="(\w+)"', theirs)[1], ["Linear"])
        kept = {"weights": FIELDS, "input_activations": FIELDS}
        written = QuantizationScheme.model_validate(group)
        assert written.model_dump(include=kept) == preset.model_dump(include=kept)
