"""An exported graph multiplies no bytes by signed bytes, whose sums saturate without VNNI."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import anyquant as aq

pytestmark = [
    pytest.mark.needs("torch", "onnx", "onnxruntime", "onnxscript"),
    pytest.mark.filterwarnings("error::anyquant.AnyquantWarning"),
]


@pytest.mark.parametrize(
    ("scheme", "activations", "stored"),
    [
        ("int8-row", "int8-asym", np.uint8),
        ("int8-asym-row", "int8", np.uint8),
        ("int8-row", "int8-row", np.uint8),
        ("int7-row", "int8-asym", np.int8),
    ],
)
def test_int8_weights_are_stored_unsigned(tmp_path, scheme, activations, stored):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8)), torch.randn(6, 64)
    calibration = None if activations.endswith("row") else [x]
    aq.quantize_model(model, scheme, method="mse", activations=activations, calibration=calibration)
    aq.export_model(model, path := tmp_path / "model.onnx", example=x)
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    assert {array.dtype for array in arrays if array.size == 64 * 96} == {np.dtype(stored)}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [result] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert aq.error(model(x).detach().numpy(), result).sqnr_db > 60


def test_a_convolution_with_a_batch_norm(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3))
    model[1].weight.data.normal_()
    x = torch.randn(4, 3, 12, 12)
    aq.quantize_model(model.eval(), "int8-row", activations="int8-asym", calibration=[x])
    aq.export_model(model, path := tmp_path / "model.onnx", example=x)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [result] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert aq.error(model(x).detach().numpy(), result).sqnr_db > 33
