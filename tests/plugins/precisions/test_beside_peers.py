"""MX, NVFP4 and NF4 beside torchao, gfloat and bitsandbytes."""

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch
from bitsandbytes import functional as bitsandbytes
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import anyquant as aq
from samples import weights

pytestmark = pytest.mark.needs("bitsandbytes", "gfloat", "torch", "torchao")

# Rows of very different sizes, a zero block, and bfloat16 values for their many exact ties.
X = torch.from_numpy(weights((128, 256)) * np.geomspace(1e-2, 1e2, 128, dtype="f4")[:, None])
X[0, :64], X[::2] = 0, X[::2].bfloat16().float()

ELEMENTS = {
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp4": torch.float4_e2m1fn_x2,
}


@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
def test_mx_equals_torchao(name, rule):
    theirs = MXTensor.to_mx(X, ELEMENTS[name], 32, ScaleCalculationMode[rule.upper()])
    assert torch.equal(aq.fake_quantize(X, name, scale_rule=rule), theirs.dequantize(torch.float32))


@pytest.mark.parametrize(
    "name", ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4_e2m1", "mxint8"]
)
def test_mx_equals_gfloat(name):
    blocks, layout = (
        X[::5, 32:96].reshape(-1, 32).numpy(),
        getattr(gfloat.formats, f"format_info_{name}"),
    )
    theirs = [
        gfloat.quantize_block(layout, b.astype(float), gfloat.compute_scale_amax) for b in blocks
    ]
    np.testing.assert_array_equal(aq.fake_quantize(blocks, name), theirs)


def assert_equal_but_for_near_ties(ours, theirs):
    """Where they differ, the original lies as far from one as from the other."""
    apart = ~torch.isclose(ours, theirs, rtol=1e-6, atol=0)
    assert apart.float().mean() < 2e-3
    torch.testing.assert_close((ours + theirs)[apart] / 2, X[apart], rtol=1e-5, atol=0)


def test_nvfp4_equals_torchao():
    theirs = NVFP4Tensor.to_nvfp4(X, per_tensor_scale=per_tensor_amax_to_scale(X.abs().max()))
    assert_equal_but_for_near_ties(aq.fake_quantize(X, "nvfp4"), theirs.dequantize(torch.float32))


def test_nf4_equals_bitsandbytes():
    theirs = bitsandbytes.dequantize_4bit(
        *bitsandbytes.quantize_4bit(X, None, None, 64, False, "nf4")
    )
    assert_equal_but_for_near_ties(aq.fake_quantize(X, "nf4"), theirs)
