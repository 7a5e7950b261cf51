"""The CUDA kernels on NumPy arrays: their real source and launches, run through the g++ shim."""

import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
import host_cuda
from anyquant.extend import use_plugin
from anyquant_backends.kernels import self_check
from anyquant_backends.kernels.cuda.checked import CheckedKernels
from anyquant_backends.kernels.cuda.launcher import Launcher
from anyquant_backends.kernels.cuda.operations import CudaKernels

MARGIN, POISON = 64, 0xA5


class HostLauncher(Launcher):
    most_thread_blocks = 2  # so that small tensors make the kernels loop

    def __init__(self):
        self.launched, self._margins = [], []

    def serves(self, x):
        return True

    def device(self, x):
        return "the host"

    def is_capturing(self, x):
        return False

    def allocate(self, shape, dtype, like, fill=None):
        dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
        memory = np.full(math.prod(shape) * dtype.itemsize + 2 * MARGIN, POISON, np.uint8)
        self._margins = [*self._margins[-30:], memory[:MARGIN], memory[-MARGIN:]]
        array = memory[MARGIN:-MARGIN].view(dtype).reshape(shape)
        if fill is not None:
            array[...] = fill
        return array

    def contiguous(self, x):
        return np.asarray(x, order="C")

    def copy(self, x):
        return x.copy()

    def pointer(self, x):
        return x.ctypes.data

    def launch(self, variant, thread_blocks, arguments, like):
        host_cuda.launch(variant, thread_blocks, arguments)
        assert (np.array(self._margins) == POISON).all(), f"{variant} wrote outside an array"
        self.launched.append(variant)


class HostPlugin:
    def __init__(self, kernels):
        self.kernels = kernels

    @aq.hookimpl
    def anyquant_kernels(self, register):
        register("cuda-on-host", lambda: self.kernels, library="numpy")


@pytest.fixture
def host():
    """While it lasts, the CUDA kernels serve NumPy arrays."""
    plugin = HostPlugin(CudaKernels(HostLauncher()))
    with use_plugin(plugin, "cuda-on-host"):
        yield plugin.kernels


@pytest.fixture
def problems(monkeypatch):
    """The results of the probes, of which none has run yet."""
    monkeypatch.setattr(self_check, "PROBLEMS", {})
    return self_check.PROBLEMS


@pytest.fixture
def checked(problems):
    """Like ``host``, but each path is probed first, as on a device."""
    plugin = HostPlugin(CheckedKernels(HostLauncher()))
    with use_plugin(plugin, "cuda-on-host"):
        yield plugin.kernels


@pytest.fixture
def cupy():
    """CuPy with a device. Only the device may be missing, and no kernel may give way."""
    import cupy

    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        pytest.skip(f"needs a physical GPU ({error})")
    yield cupy
    assert not {path: problem for path, problem in self_check.PROBLEMS.items() if problem}


@pytest.fixture
def torch(cupy):
    import torch

    assert torch.cuda.is_available(), "there is a GPU, but this build of Torch cannot use it"
    return torch


@pytest.fixture(params=[pytest.param("host", marks=pytest.mark.no_gpu), "gpu"])
def place(request):
    """The kernels, through the shim or on a GPU, and the way there and back for an array."""
    if request.param == "host":
        kernels = request.getfixturevalue("host")
        return SimpleNamespace(name="cuda-on-host", kernels=kernels, put=np.asarray, get=np.asarray)
    cupy = request.getfixturevalue("cupy")
    from anyquant_backends.cupy.launcher import KERNELS

    return SimpleNamespace(
        name="cuda", kernels=KERNELS.unchecked, put=cupy.asarray, get=cupy.asnumpy
    )
