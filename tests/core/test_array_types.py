"""mypy accepts each library's arrays and dtypes. It needs Torch, JAX and Dask installed."""

import sys

import pytest

from paths import ROOT
from typing_checks import check_types

pytestmark = [pytest.mark.needs("torch", "jax", "dask"), pytest.mark.lint]

SCRIPT = """
import dask.array.core
import jax
import numpy as np
import torch

import anyquant as aq

def use(a: torch.Tensor, b: jax.Array, c: dask.array.core.Array) -> None:
    reveal_type(aq.error(a, aq.quantize(a, torch.float8_e4m3fn)))  # ErrorReport
    reveal_type(aq.error(b, aq.quantize(b, jax.numpy.int8)))  # ErrorReport
    reveal_type(aq.error(c, aq.quantize(c, np.float16)))  # ErrorReport
    aq.quantize([a], "int8")  # arg-type
    aq.quantize(a, 4)  # arg-type
    q = aq.quantize(a, "int8")
    reveal_type(aq.concat([q.T, q.T]))  # QuantizedTensor
    aq.quantize(q, "int8")  # arg-type
    q.dequantise()  # attr-defined
"""


def test_mypy_accepts_the_arrays_and_dtypes_of_other_libraries(tmp_path):
    sources = ",".join(str(ROOT / folder) for folder in ("core", "backends", "plugins"))
    settings = f"[mypy]\nfollow_imports = silent\nmypy_path = {sources}\n"
    (tmp_path / "mypy.ini").write_text(settings)
    check_types(SCRIPT, sys.executable, tmp_path)
