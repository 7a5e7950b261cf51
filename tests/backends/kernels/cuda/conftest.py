"""The CUDA kernels on NumPy arrays: their real source and launches, run through the g++ shim."""

import ctypes
import math
import subprocess
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import use_plugin
from anyquant_backends.kernels.cuda.launcher import Launcher
from anyquant_backends.kernels.cuda.operations import CudaKernels
from anyquant_backends.kernels.cuda.records import THREADS
from anyquant_backends.kernels.cuda.variants import source_of

HERE = Path(__file__).parent
COMPILER = ["g++", "-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
# A misaligned vector load would fault on a device, and pass unnoticed here.
CHECKS = ["-fsanitize=alignment,bounds,shift-exponent", "-fno-sanitize-recover=all"]
ENTRY = """
extern "C" __attribute__((visibility("default"))) bool entry(const Argument* given, size_t count) {
    return call_with(%s, given, count);
}
"""
OUTCOMES = ["done", "the arguments do not match the kernel's", "threads wait at different barriers"]
MARGIN, POISON = 64, 0xA5


class Argument(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char_p), ("size", ctypes.c_size_t))


class HostLauncher(Launcher):
    most_thread_blocks = 2  # so that small tensors make the kernels loop

    def __init__(self, folder):
        self.launched = []
        self._folder, self._entries, self._margins = folder, {}, []
        source = (HERE / "scheduler.cpp").read_text()
        self._scheduler = self._build("scheduler", source, ["-O2"], ctypes.RTLD_GLOBAL)

    def _build(self, name, source, options, mode=ctypes.RTLD_LOCAL):
        library = self._folder / f"{name}.so"
        command = [*COMPILER, *options, f"-I{HERE}", "-xc++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(str(library), mode)

    def serves(self, x):
        return True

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
        if variant not in self._entries:
            source = f'#include "shim.h"\n{source_of(variant)}{ENTRY % variant.kernel}'
            options = ["-O0", "-fvisibility=hidden", "-Wno-narrowing", *CHECKS]
            self._entries[variant] = self._build(variant, source, options).entry
        arguments = [bytes(ctypes.c_int64(a) if type(a) is int else a) for a in arguments]
        given = (Argument * len(arguments))(*(Argument(each, len(each)) for each in arguments))
        count = ctypes.c_size_t(len(given))
        outcome = self._scheduler.run_grid(
            self._entries[variant], thread_blocks, THREADS, given, count
        )
        assert outcome == 0, f"{variant}: {OUTCOMES[outcome]}"
        assert (np.array(self._margins) == POISON).all(), f"{variant} wrote outside an array"
        self.launched.append(variant)


class HostPlugin:
    def __init__(self, kernels):
        self.kernels = kernels

    @aq.hookimpl
    def anyquant_kernels(self, register):
        register("cuda-on-host", lambda: self.kernels, library="numpy")


@pytest.fixture(scope="session")
def host_launcher(tmp_path_factory):
    return HostLauncher(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def host(host_launcher):
    """While it lasts, the CUDA kernels serve NumPy arrays."""
    host_launcher.launched.clear()
    plugin = HostPlugin(CudaKernels(host_launcher))
    with use_plugin(plugin, "cuda-on-host"):
        yield plugin.kernels


@pytest.fixture
def cupy():
    """CuPy with a device. Only the device may be missing."""
    import cupy

    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        pytest.skip(f"needs a physical GPU ({error})")
    return cupy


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

    return SimpleNamespace(name="cuda", kernels=KERNELS, put=cupy.asarray, get=cupy.asnumpy)
