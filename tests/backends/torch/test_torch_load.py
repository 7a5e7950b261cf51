"""``torch.load`` reads quantized tensors with its default of ``weights_only=True``."""

import subprocess
import sys

import pytest
import torch

import anyquant as aq

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

X = torch.randn(4, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scheme", ["int4-asym-g32", "fp8_e4m3", "nvfp4", "mxfp4", "nf4", "q4_k"])
def test_a_saved_tensor_loads(scheme, tmp_path):
    q = aq.quantize(X, scheme)
    values = q.dequantize()
    torch.save({"q": q, "params": q.params}, tmp_path / "q.pt")
    loaded = torch.load(tmp_path / "q.pt", weights_only=True)
    assert loaded["q"].scheme == q.scheme
    assert torch.equal(loaded["q"].dequantize(), values)
    assert torch.equal(loaded["params"].scale, q.scale)


@pytest.mark.parametrize("imports", ["torch, anyquant", "anyquant, torch"])
def test_importing_anyquant_is_enough(imports, tmp_path):
    torch.save(aq.quantize(X, "int4-g32"), tmp_path / "q.pt")
    code = f"import {imports}; print(torch.load('q.pt').scheme, type(torch.__loader__).__name__)"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.stdout == f"int4-g32 {type(torch.__loader__).__name__}\n", done.stderr
