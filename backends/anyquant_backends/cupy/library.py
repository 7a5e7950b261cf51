"""Imports CuPy, or raises an error that says why it cannot be used."""

from anyquant import BackendError

try:
    import cupy
except ImportError as error:
    raise BackendError(
        f"CuPy cannot be imported ({error}); run pip install cupy-cuda13x nvidia-cuda-nvrtc, or "
        "cupy-cuda12x nvidia-cuda-nvrtc-cu12 for a CUDA 12 driver"
    ) from error

try:
    DEVICE_COUNT: int = cupy.cuda.runtime.getDeviceCount()
except RuntimeError as error:
    raise BackendError(f"CuPy finds no usable CUDA driver or device ({error})") from error

__all__ = ["DEVICE_COUNT", "cupy"]
