"""The array libraries that the shared suite runs on."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from anyquant.testing.pytest_plugin import Library


class Numpy(Library):
    name = "numpy"
    owner = None  # the backend of these arrays, other than NumPy
    defers = True  # whether ``array @ other`` is left to an unknown ``other``
    dtypes = ("float16", "bfloat16", "float32", "float64")

    def __init__(self):
        """These classes state what ``Library`` would find out by trying."""

    def asarray(self, x):
        return x

    def dtype(self, name):
        """The library's own dtype object. The test is skipped if it has none."""
        return np.dtype(getattr(ml_dtypes, name, name))

    def numpy(self, x):
        return np.asarray(x)


class Reference(Numpy):
    name = backend = "reference"


class Strict(Numpy):
    """On a device other than the default, so that a table made elsewhere is caught."""

    name = "array_api_strict"
    dtypes = ("float32", "float64")
    defers = False

    def __init__(self):
        import array_api_strict

        self.strict = array_api_strict

    def asarray(self, x):
        return self.strict.asarray(x, device=self.strict.Device("device1"))

    def dtype(self, name):
        if not hasattr(self.strict, name):
            pytest.skip(f"array-api-strict has no {name}")
        return getattr(self.strict, name)

    def numpy(self, x):
        return np.asarray(x.to_device(self.strict.Device("CPU_DEVICE")))


class Torch(Numpy):
    name = owner = "torch"
    device = "cpu"

    def __init__(self):
        import torch

        self.torch = torch

    def asarray(self, x):
        if x.dtype.name == "bfloat16":
            return self.asarray(x.astype(np.float32)).bfloat16()
        return self.torch.from_numpy(x.copy()).to(self.device)

    def dtype(self, name):
        return getattr(self.torch, name)

    def numpy(self, x):
        if x.dtype == self.torch.bfloat16:
            return self.numpy(x.float()).astype(ml_dtypes.bfloat16)
        return x.cpu().numpy()


class TorchReference(Torch):
    """What devices without kernels run."""

    backend = "reference"


class TorchCuda(Torch):
    device = "cuda"

    def __init__(self):
        super().__init__()
        if not self.torch.cuda.is_available():
            pytest.skip("needs a physical GPU")


class TorchSimulated(Torch):
    device = "sim"

    def __init__(self):
        super().__init__()
        if not hasattr(self.torch, "sim"):
            pytest.skip("it needs --simulate")


class Cupy(Numpy):
    name = owner = "cupy"

    def __init__(self):
        import cupy

        self.asarray, self.numpy = cupy.asarray, cupy.asnumpy
        if not has_gpu(cupy):
            pytest.skip("needs a physical GPU")


def has_gpu(cupy):
    try:
        return cupy.cuda.runtime.getDeviceCount() > 0
    except cupy.cuda.runtime.CUDARuntimeError:
        return False


class Jax(Numpy):
    name = owner = "jax"
    assignable = False
    dtypes = ("float16", "bfloat16", "float32")

    def __init__(self):
        import jax.numpy

        self.asarray = jax.numpy.asarray
        self.dtype = partial(getattr, jax.numpy)


class Dask(Numpy):
    name = "dask"
    dtypes = ("float16", "float32", "float64")
    lazy = True
    assignable = False

    def __init__(self):
        import dask.array

        dask.config.set(scheduler="synchronous")
        self.dask = dask.array

    def asarray(self, x):
        """In two chunks, where there are values for two."""
        return self.dask.from_array(x, (*(max(n * 2 // 3, 1) for n in x.shape[:1]), *x.shape[1:]))


class Mlx(Numpy):
    """It needs the plugin in examples/mlx."""

    name = owner = "mlx"
    defers = False

    def __init__(self):
        import mlx.core

        from anyquant_mlx.backend import BACKEND

        self.mlx, self.asarray, self.numpy = mlx.core, BACKEND.adopt, BACKEND.to_host

    def dtype(self, name):
        if not hasattr(self.mlx, name):
            pytest.skip(f"MLX has no {name}")
        return getattr(self.mlx, name)


LIBRARIES = {
    "numpy": Numpy,
    "reference": Reference,
    "strict": Strict,
    "torch": Torch,
    "torch-reference": TorchReference,
    "torch-cuda": TorchCuda,
    "torch-simulated": TorchSimulated,
    "cupy": Cupy,
    "jax": Jax,
    "dask": Dask,
    "mlx": Mlx,
}
