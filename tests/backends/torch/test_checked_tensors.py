"""Tensors that do not fit their scheme, and weights that do not fit their format, are refused."""

import pytest
import torch

import anyquant as aq

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def test_torch_load_refuses_a_tensor_that_kernels_would_read_out_of_bounds(tmp_path):
    q = aq.quantize(torch.ones(4, 256), "int4-g32")
    vars(q)["shape"] = (1 << 17, 1024)
    torch.save(q, tmp_path / "q.pt")
    with pytest.raises(aq.ShapeError, match="packed codes"):
        torch.load(tmp_path / "q.pt", weights_only=True)


def test_a_weight_that_float16_would_clip_is_refused():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    torch.nn.init.constant_(model[0].weight, 1e6)
    with pytest.raises(aq.ScaleError, match=r"^0: the value 1e\+06 lies outside fp16"):
        aq.quantize_model(model, "fp16")
