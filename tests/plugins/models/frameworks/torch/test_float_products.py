"""Calibration may choose another library for float32 products, but never a lower precision."""

import pytest
import torch
from torch import nn

import anyquant as aq
from anyquant_plugins.models.frameworks.torch.float_products import fastest_float_products

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def settings():
    backends = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    return torch.get_float32_matmul_precision(), [own.fp32_precision for own in backends]


@pytest.mark.parametrize("shape", [(1, 64, 700), (17, 33, 65), (512, 2048, 256), (4, 64, 64, 64)])
def test_products_keep_all_of_float32_s_precision(shape):
    *batch, rows, inner, columns = shape
    a, b = torch.randn(*batch, rows, inner), torch.randn(*batch, inner, columns)
    with fastest_float_products():
        product = a @ b
    assert (product - a.double() @ b.double()).abs().max() < 1e-4 * inner**0.5


def test_a_model_can_ask_for_the_precision_and_the_settings_come_back():
    class Asking(nn.Linear):
        def forward(self, x):
            seen.append(settings())
            return super().forward(x)

    seen, before = [], settings()
    aq.quantize_model(nn.Sequential(Asking(64, 64)), "int4-g32", calibration=[torch.randn(99, 64)])
    assert seen
    assert settings() == before


def test_overlapping_uses_restore_the_settings_after_the_last():
    before, first, second = settings(), fastest_float_products(), fastest_float_products()
    first.__enter__(), second.__enter__()
    during = settings()
    first.__exit__(None, None, None)
    assert settings() == during
    second.__exit__(None, None, None)
    assert settings() == before


def test_an_inherited_precision_is_still_inherited(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "ieee")
    with fastest_float_products():
        pass
    torch.backends.fp32_precision = "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
