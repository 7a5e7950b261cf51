"""A stand-in for CuPy with two devices, whose memory is the host's: `pytest -p host_cupy`.

Importing this module replaces CuPy for good. NumPy does the arithmetic, and host_cuda runs our
kernels. It refuses to mix devices, and notes each context, wait and launch. It cannot show CuPy's
own arithmetic, or what a driver does.
"""

import ctypes
import pickle
import sys
import threading
from types import ModuleType, SimpleNamespace

import cupy as real
import numpy as np

import host_cuda
from anyquant_backends.kernels.cuda import launcher
from anyquant_backends.kernels.cuda.records import THREADS

CAPABILITIES = ("80", "90")
LOG = SimpleNamespace(contexts=set(), waits=[], launches=[], loaded=[])


class Thread(threading.local):
    device, has_context, stream, is_capturing = 0, False, 0, False


THREAD = Thread()


def getDevice():
    return THREAD.device


def setDevice(device):
    """Since CUDA 12 this makes a context."""
    assert type(device) is int
    assert 0 <= device < len(CAPABILITIES)
    THREAD.device, THREAD.has_context = device, True
    LOG.contexts.add(device)


def getDeviceProperties(device):
    return {"name": b"Stand-in", "major": int(CAPABILITIES[device][0]), "minor": 0}


def get_current_stream(device_id=-1):
    device = THREAD.device if device_id == -1 else device_id
    return SimpleNamespace(ptr=THREAD.stream + device, is_capturing=lambda: THREAD.is_capturing)


def _wait(kind):
    assert not THREAD.is_capturing, f"a {kind} ends the capture"
    LOG.waits.append(kind)


class Device:
    def __init__(self, device=None):
        self.id, self._previous = getDevice() if device is None else int(device), []
        self.compute_capability = CAPABILITIES[self.id]

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    __hash__ = None

    def __enter__(self):
        self._previous.append(getDevice())
        setDevice(self.id)
        return self

    def __exit__(self, *args):
        setDevice(self._previous.pop())


class MemoryPointer:
    def __init__(self, array):
        self.ptr, self.device_id = array.host.ctypes.data, array.device.id

    def memset_async(self, value, size, stream=None):
        assert self.device_id == getDevice()
        ctypes.memset(self.ptr, value, size)


class Module:
    def load(self, cubin):
        self.variant, capability = pickle.loads(cubin)
        self.device = getDevice()
        assert str(capability) == CAPABILITIES[self.device]
        LOG.loaded.append((self.variant, self.device))

    def get_function(self, name):
        assert name == self.variant.kernel
        return self._launch

    def _launch(self, grid, block, args, shared_mem=0, stream=None):
        assert (getDevice(), THREAD.has_context, block) == (self.device, True, (THREADS,))
        assert all(type(a) is int or (a.size == 1 and a.dtype.fields) for a in args)
        LOG.launches.append((self.variant, self.device, stream.ptr))
        host_cuda.launch(self.variant, min(grid[0], 2), args)


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    __module__ = "cupy"

    def __init__(self, host):
        self.host, self.device = np.asarray(host), Device()
        setDevice(self.device.id)

    data = property(MemoryPointer)

    def get(self, stream=None, order="C", out=None, blocking=True):
        _wait("read")
        with self.device:
            return self.host.copy(order)

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _computing(getattr(ufunc, method))(*arguments, **options)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real.ndarray, name):
            raise AttributeError(name)
        found = getattr(self.host, name)
        if callable(found):
            return lambda *rest, **own: _computing(getattr(np.ndarray, name))(self, *rest, **own)
        return _computing(getattr)(self, name) if isinstance(found, np.ndarray) else found

    def __len__(self):
        return len(self.host)


def _unwrapped(value):
    if isinstance(value, ndarray):
        if value.device.id != getDevice():
            raise ValueError(f"the array is on device {value.device.id}, which is not current")
        return value.host
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    return type(value)(map(_unwrapped, value)) if type(value) in (tuple, list) else value


def _wrapped(value):
    if type(value) in (tuple, list):
        return type(value)(map(_wrapped, value))
    return ndarray(value) if isinstance(value, np.ndarray | np.generic) else value


def _computing(function):
    def compute(*arguments, **options):
        options = {name: _unwrapped(value) for name, value in options.items()}
        with np.errstate(all="ignore"):
            return _wrapped(function(*_unwrapped(arguments), **options))

    compute.__name__ = function.__name__
    return compute


def empty(shape, dtype=float, order="C"):
    host = np.empty(shape, dtype, order)
    ctypes.memset(host.ctypes.data, 0xA5, host.nbytes)  # Code that reads it too early then shows.
    return ndarray(host)


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if not isinstance(a, ndarray):
        _wait("upload" if blocking else "queued upload")
    elif a.device.id == getDevice() and dtype in (None, a.dtype) and not copy:
        return a
    return ndarray(np.array(a.host if isinstance(a, ndarray) else a, dtype, order=order or "K"))


def _module(name, like=None, **members):
    """Return a module with the members that CuPy's shares with ``like``, and with these."""
    original, module = sys.modules[name], ModuleType(name)
    for key in dir(original) if like else ():
        if not key.startswith("_") and (value := vars(like).get(key)) is not None:
            is_function = callable(value) and not isinstance(value, type)
            setattr(module, key, _computing(value) if is_function else value)
    vars(module).update(members, __spec__=original.__spec__)
    assert all(hasattr(original, key) for key in members), members
    module.__all__ = [key for key in vars(module) if not key.startswith("_")]
    sys.modules[name] = module
    return module


for _name in ("__getitem__", "__setitem__"):
    setattr(ndarray, _name, _computing(getattr(np.ndarray, _name)))
for _kind in (bool, int, float):
    setattr(ndarray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.get()))

_runtime = _module(
    real.cuda.runtime.__name__,
    getDevice=getDevice,
    setDevice=setDevice,
    getDeviceCount=lambda: len(CAPABILITIES),
    getDeviceProperties=getDeviceProperties,
    driverGetVersion=lambda: 13000,
    is_hip=False,
)
_cuda = _module(
    "cupy.cuda",
    runtime=_runtime,
    driver=_module(real.cuda.driver.__name__, ctxGetCurrent=lambda: int(THREAD.has_context)),
    device=_module("cupy.cuda.device", Device=Device),
    nvrtc=real.cuda.nvrtc,
    Device=Device,
    Module=Module,
    MemoryPointer=MemoryPointer,
    get_current_stream=get_current_stream,
)
_module(
    "cupy",
    np,
    __version__=real.__version__,
    cuda=_cuda,
    linalg=_module("cupy.linalg", np.linalg),
    fft=_module("cupy.fft", np.fft),
    ndarray=ndarray,
    empty=empty,
    asarray=asarray,
    asnumpy=lambda a: a.get() if isinstance(a, ndarray) else np.asarray(a),
)
launcher.image_of = lambda variant, capability: pickle.dumps((variant, capability))
