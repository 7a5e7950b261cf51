"""Calibration, evaluation and the command on a device, which lacks float64 as Apple's GPUs do."""

import copy
from collections import Counter, UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.libraries import streamed_weights
from device_checks import (
    ModelsOnDevice,
    assert_same_bytes,
    language_model,
    measured,
)
from samples import assert_same_tensor, model_tensors, weights, write_model
from simulated_device import DEVICE, RULES, watching

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(autouse=True)
def without_float64(monkeypatch):
    monkeypatch.setattr(RULES, "has_float64", False)


@pytest.fixture(name="torch")
def library():
    return torch


@pytest.fixture
def device():
    return DEVICE.type


class TestOnTheSimulatedDevice(ModelsOnDevice):
    pass


@pytest.mark.parametrize("device", ["sim", "sim:0", DEVICE], ids=repr)
def test_a_device_alone_chooses_the_backend(tmp_path, device):
    source, output = write_model(tmp_path / "source"), tmp_path / "out.safetensors"
    with watching() as encoding:
        aq.quantize_checkpoint(source, output, "int8-row", format="anyquant", device=device)
    with watching() as decoding:
        aq.dequantize_checkpoint(output, tmp_path / "floats", device=device)
    assert encoding.operators["round"]
    assert decoding.operators["mul"]
    assert {x.device for x in aq.load(output, device=device).values()} == {DEVICE}
    assert aq.ModelQuantizer(device=device).quantize_tensor(weights(8), "fc").device == DEVICE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "sim", "backend": "numpy"}, "numpy backend has only the device 'cpu'"),
        ({"device": "sim", "backend": "numpy", "calibration": "self"}, "in Torch.*drop --backend"),
        ({"device": "abacus"}, "no backend has the device 'abacus'.*torch has cpu"),
        ({"device": "meta"}, "holds no values"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(tmp_path, options, message):
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(write_model(tmp_path / "source"), tmp_path / "out", **options)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 32), nn.Linear(32, 32)

    def forward(self, parts, lengths=None):
        x, (offset, name) = parts["x"], parts["more"]
        assert name == "offset"
        x = x if lengths is None else pack_padded_sequence(x, lengths)
        return self.head(x.data + offset.float())


@pytest.mark.parametrize("kind", ["dict", "mapping", "packed", "placed"])
def test_nested_batches_are_moved_unless_they_were_placed(kind):
    x, lengths, model = torch.randn(6, 2, 32), torch.tensor([6, 4]), Nested()
    parts = {"x": x, "more": (torch.randn(32, dtype=torch.float64), "offset")}
    batch = {
        "mapping": {"parts": UserDict(parts)},
        "packed": [parts | {"x": pack_padded_sequence(x, lengths)}],
        "placed": (parts, lengths),
    }.get(kind, (parts,))
    moved, options = copy.deepcopy(model).to(DEVICE), {"activations": "int8", "ignore": "lstm*"}
    aq.quantize_model(model, "int8-row", calibration=[batch], method="minmax", **options)
    if kind == "placed":  # The lengths must stay on the CPU.
        batch = (
            {"x": x.to(DEVICE), "more": (parts["more"][0].float().to(DEVICE), "offset")},
            lengths,
        )
    aq.quantize_model(moved, "int8-row", calibration=[batch], method="minmax", **options)
    torch.testing.assert_close(moved.state_dict(), model.state_dict(), check_device=False)
    assert kind != "mapping" or batch["parts"]["x"] is x


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("job", ["evaluate", "self"])
def test_weights_stay_on_the_device_while_there_is_room(tmp_path, monkeypatch, job):
    (source, text), uploads, read = (
        language_model(tmp_path),
        Counter(),
        streamed_weights.read_tensor,
    )
    aq.quantize_checkpoint(source, tmp_path / "out", "int4-g32")

    def counted(checkpoint, name, device):
        uploads[checkpoint.source.name, name] += 1
        return read(checkpoint, name, device)

    def run(free_memory):
        monkeypatch.setattr(RULES, "free_memory", free_memory)
        uploads.clear()
        if job == "evaluate":
            return measured(source, tmp_path / "out", text, "--device=sim"), set(uploads.values())
        model = load_model(open_checkpoint(source), "sim")
        windows = model.generate(2, 5)
        assert all(parameter.is_meta for parameter in model._model.parameters())
        return windows, set(uploads.values())

    monkeypatch.setattr(streamed_weights, "read_tensor", counted)
    (roomy, few), (crowded, many) = run(90), run(10)
    assert roomy == crowded
    # Loading runs the model once. Then come four windows, or four tokens.
    assert (few, many) == ({1 + 1}, {1 + 4})


@pytest.mark.parametrize("scheme", ["int4-g32", "q4_k", "binary-g32"])
def test_float64_importances_are_taken(scheme):
    x, importance = torch.randn(4, 256), np.random.default_rng(0).random(256)
    expected = aq.quantize(x, scheme, method="mse", importance=importance)
    found = aq.quantize(x.to(DEVICE), scheme, method="mse", importance=importance)
    assert aq.error(expected.dequantize(), found.dequantize().cpu()).sqnr_db > 40


def test_float64_scales_are_taken():
    x, params = torch.randn(4, 8), aq.Params(np.full((4, 1), 0.03))
    expected = aq.quantize(x, "int8-row", params=params)
    assert_same_tensor(aq.quantize(x.to(DEVICE), "int8-row", params=params).to("cpu"), expected)


def test_a_float64_checkpoint_gets_the_same_bytes(tmp_path):
    assert_same_bytes(tmp_path, "int4-g32", ["--device=sim"], model_tensors(dtype=np.float64))


def test_the_command_uses_the_cuda_kernels_where_cupy_is_installed(tmp_path, gpu):
    gpu(cupy=True)
    with watching() as log:
        assert_same_bytes(tmp_path, "int4-g32", ["--device=sim"])
    assert log.steps
    assert not log.operators["round"]


@pytest.mark.needs("transformers")
def test_loading_in_float64_says_what_to_do(tmp_path):
    aq.quantize_checkpoint(language_model(tmp_path)[0], tmp_path / "out", "int8-row")
    with pytest.raises(aq.DTypeError, match="has no float64; pass dtype='float32'"):
        aq.load_pretrained(tmp_path / "out", dtype="float64", device=DEVICE)
