"""A quantized tensor acts as an array beside Torch's gradients and devices."""

import pytest
import torch

import anyquant as aq
from samples import weights

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def test_products_pass_gradients_on_either_side():
    q = aq.quantize(torch.from_numpy(weights((6, 32))), "int4-g16")

    def gradient(w):
        x = torch.from_numpy(weights((3, 6), seed=1)).requires_grad_()
        ((x @ w @ w.T).sum() + (w @ (w.T @ x.T)).square().sum()).backward()
        return x.grad

    torch.testing.assert_close(gradient(q), gradient(q.dequantize()), rtol=1e-4, atol=1e-2)


def test_torch_s_devices_move_a_tensor():
    q = aq.quantize(torch.ones(2, 32), "nvfp4")
    assert q.to("meta").data.is_meta
    assert q.to(torch.device("meta"))[1].scale.shape == (2,)
    assert aq.ModelQuantizer(device="meta").quantize_tensor(torch.ones(2), "a").data.is_meta


def test_another_library_s_array_is_not_moved_silently():
    with pytest.raises(aq.DTypeError, match="different libraries"):
        torch.ones(2, 6) @ aq.quantize(weights((6, 32)), "int8")
