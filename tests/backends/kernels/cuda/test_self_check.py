"""Each path of the kernels is probed before its first use, and gives way if it fails."""

import math
import os
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
import host_cuda
from anyquant.extend import Binning, Kernels, Rounding
from anyquant_backends.kernels.cuda.launcher import noting_variants
from anyquant_backends.kernels.cuda.probes import path_of, small_shape
from samples import assert_same_bits, assert_same_tensor, weights

pytestmark = [pytest.mark.needs("cupy"), pytest.mark.no_gpu]

X, SCHEME = weights((8, 256)), aq.get_scheme("int8-g32")
PARAMS = aq.quantize(X, SCHEME, backend="reference").params
DATA = Kernels().encode(X, SCHEME, PARAMS, Rounding())[0]
CALLS = {
    "pack": (DATA.view(np.int8), SCHEME.element),
    "unpack": (DATA, SCHEME.element, X.size),
    "block_range": (X, SCHEME),
    "encode": (X, SCHEME, PARAMS, Rounding()),
    "store": (X, SCHEME, PARAMS),
    "decode": (DATA, X.shape, SCHEME, PARAMS, X.dtype),
    "multiply": (X[:3], DATA, X.shape, SCHEME, PARAMS),
    "round_trip": (X, SCHEME, PARAMS, Rounding("stochastic", seed=5)),
    "minmax": (X, SCHEME, "amax", Rounding(), False),
    "encode_tallied": (X, SCHEME, PARAMS, Rounding()),
    "count_bins": (X, SCHEME, Binning(1)),
    "squared_errors": (X, SCHEME, PARAMS.map(lambda p: p.reshape(1, -1)), np.ones(64, np.float32)),
}


@pytest.fixture
def launched(checked):
    return checked.unchecked.launcher.launched


def test_every_operation_of_the_kernels_is_checked(checked):
    kinds = type(checked.unchecked).__mro__[:2]
    own = {name for kind in kinds for name in vars(kind) if not name.startswith("_")}
    assert own - {"accepts"} == set(CALLS) <= set(vars(type(checked)))


@pytest.mark.parametrize("operation", CALLS)
def test_a_path_is_probed_once_and_then_runs(checked, launched, problems, operation):
    states = random.getstate(), np.random.get_bit_generator().state["state"]["pos"]
    for _ in range(2):
        getattr(checked, operation)(*CALLS[operation])
    assert list(problems.values()) == [None]
    assert launched == launched[:1] * 3
    assert states == (random.getstate(), np.random.get_bit_generator().state["state"]["pos"])


@pytest.mark.parametrize("operation", CALLS)
def test_a_kernel_that_writes_nothing_gives_way(checked, launched, monkeypatch, operation):
    monkeypatch.setattr(host_cuda, "launch", lambda *_: None)
    with pytest.warns(aq.AnyquantWarning, match=f"{operation} of .*differs.*Please report"):
        found = getattr(checked, operation)(*CALLS[operation])
    np.testing.assert_equal(found, getattr(Kernels(), operation)(*CALLS[operation]))
    assert len(launched) == 1


def test_kernels_that_cannot_be_compiled_give_way_with_one_warning(checked, problems, monkeypatch):
    def refuse(variant, *_):
        raise aq.BackendError(f"NVRTC cannot compile {variant}")

    monkeypatch.setattr(host_cuda, "launch", refuse)
    with pytest.warns(aq.AnyquantWarning, match="NVRTC cannot compile") as warned:
        q, values = aq.quantize(X, "nvfp4"), aq.fake_quantize(X, "nvfp4")
    assert_same_tensor(q, aq.quantize(X, "nvfp4", backend="reference"))
    assert_same_bits(values, q.dequantize(backend="reference"))
    assert len(warned) == 1 < len(problems)


def test_a_variant_that_failed_serves_no_other_path(checked, launched, monkeypatch):
    aq.quantize(X, "int8-g16")
    with monkeypatch.context() as patch:
        patch.setattr(host_cuda, "launch", lambda *_: None)
        with pytest.warns(aq.AnyquantWarning, match="differs"):
            aq.quantize(X, "int8-g32")
    aq.quantize(X, "int8-g64")
    failed = launched[0]
    launched.clear()
    for scheme in ("int8-g16", "int8-g32", "int8-g64"):
        assert_same_tensor(aq.quantize(X, scheme), aq.quantize(X, scheme, backend="reference"))
    assert launched
    assert failed not in launched


@pytest.mark.parametrize(
    ("shape", "name", "dtype"),
    [
        ((4096, 11_008), "int4-g128", ml_dtypes.bfloat16),
        ((4096, 4096), "int8-row", np.float32),
        ((4096, 11_008), "int8-row", np.float32),
        ((512, 32_768), "int8-row", np.float32),
        ((64, 200_001), "int8-asym-row", np.float32),
        ((8, 2048, 4096), "fp8_e4m3", np.float32),
        ((32 * 1_000_001,), "nvfp4", np.float32),
        ((4100, 4104), "fp8_e4m3-128x128", np.float32),
        ((512, 512, 3, 3), "int8-ch0", np.float64),
        ((50_000, 768), "int8-ch1", np.float32),
        ((), "int8", np.float32),
    ],
)
def test_a_small_probe_launches_the_variants_of_a_large_call(
    checked, problems, monkeypatch, shape, name, dtype
):
    x, scheme = np.zeros(shape, dtype), aq.get_scheme(name)
    options = "amax", Rounding(), False
    path = path_of("minmax", scheme, x.dtype.name, shape, *options)
    assert math.prod(small_shape(path, shape)) <= 2**17
    assert checked._for("minmax", x, scheme, *options) is checked.unchecked
    monkeypatch.setattr(host_cuda, "launch", lambda *_: None)
    with noting_variants() as variants:
        checked.minmax(x, scheme, *options)
    assert [variants] == list(checked._launched.values())


def test_new_seeds_and_batch_sizes_need_no_new_probe(checked, problems):
    for rows in range(1, 5):
        aq.fake_quantize(X[:rows], SCHEME, rounding="stochastic", seed=rows)
    assert list(problems.values()) == [None]


def test_wrong_options_are_not_a_failed_probe(checked, problems):
    with pytest.raises(aq.OptionError, match="codebook"):
        aq.quantize(X, "nf4", rounding="up")
    assert not any(problems.values())


def test_the_command_says_that_there_is_no_gpu():
    command = [sys.executable, "-m", "anyquant", "list", "--check"]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, capture_output=True, text=True, check=True, env=hidden)
    assert "no usable CUDA driver or device" in run.stdout
    assert run.stdout.endswith("There is no GPU here, so nothing was checked.\n")
