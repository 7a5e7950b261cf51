"""A lack of memory reaches the user as that, and is never taken for bad data."""

import numpy as np
import pytest
import torch

import anyquant as aq
from anyquant.extend import namespace
from anyquant_plugins.models.calibration.methods.factor import factorize

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def on_the_host(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def on_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def in_numpy(*_, **__):
    np.empty(2**60, np.uint8)  # CuPy's error is a MemoryError too


@pytest.fixture(params=[on_the_host, on_a_gpu, in_numpy])
def exhaust(request):
    return request.param


def lack_of_memory():
    return pytest.raises(
        (RuntimeError, MemoryError),
        match="allocate",
        check=lambda error: not isinstance(error, aq.AnyquantError),
    )


@pytest.mark.parametrize("method", ["gptq", "compensated"])
def test_in_the_cholesky_factorization(monkeypatch, exhaust, method):
    monkeypatch.setattr(namespace(torch.ones(1)).linalg, "cholesky", exhaust)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8))
    with lack_of_memory():
        aq.quantize_model(model, "int4-row", method=method, calibration=[torch.randn(16, 8)])


@pytest.mark.parametrize("array", [np.asarray, torch.asarray])
def test_a_hessian_without_a_factor_still_raises_the_damping(array):
    notices = []
    assert factorize(array(np.array([[1, 1.5], [1.5, 1]], np.float32)), 0.01, notices)
    assert notices == ["its inputs are degenerate; damping rose to 1."]


def test_while_reading_a_torch_file(tmp_path, monkeypatch, exhaust):
    torch.save({"w": torch.ones(2, 2)}, tmp_path / "model.pt")
    monkeypatch.setattr(torch, "load", exhaust)
    with lack_of_memory():
        aq.load(tmp_path / "model.pt")


def test_while_moving_to_a_device(monkeypatch, exhaust):
    q = aq.quantize(np.ones((2, 2), np.float32), "int8")
    monkeypatch.setattr(torch.Tensor, "to", exhaust)
    with lack_of_memory():
        q.to("torch", "cpu")


@pytest.mark.parametrize("scale", [torch.ones(()).half(), 1.0], ids=["tensor", "number"])
def test_while_widening_given_params(monkeypatch, exhaust, scale):
    monkeypatch.setattr("anyquant.definition.given_params.widen", exhaust)
    with lack_of_memory():
        aq.quantize(torch.ones(2, 2), "int8", params=aq.Params(scale))
