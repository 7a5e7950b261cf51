"""Converts between Torch tensors and NumPy arrays that share the same CPU memory."""

import ml_dtypes
import numpy as np
import torch

from anyquant.extend import dtype_name

# Neither library converts these dtypes, so they are passed as integers of the same width.
_CARRIERS = {
    name: np.dtype(f"int{8 * np.dtype(getattr(ml_dtypes, name)).itemsize}")
    for name in dir(torch)
    if name.startswith(("bfloat16", "float8_")) and hasattr(ml_dtypes, name)
}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = dtype_name(dtype)
    return np.dtype(getattr(ml_dtypes, name) if name in _CARRIERS else name)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    carrier = _CARRIERS.get(dtype_name(tensor.dtype))
    if carrier is None:
        return tensor.numpy()
    return tensor.view(getattr(torch, carrier.name)).numpy().view(numpy_dtype(tensor.dtype))


def from_numpy(array: np.ndarray | np.generic) -> torch.Tensor:
    """Return a view, or a copy if Torch cannot view the array, as when it is read-only."""
    array, name = np.asarray(array), dtype_name(array.dtype)
    if name in _CARRIERS:
        return from_numpy(array.view(_CARRIERS[name])).view(getattr(torch, name))
    if array.flags.behaved:
        try:
            return torch.from_numpy(array)
        except ValueError:  # Torch lacks these strides or this byte order.
            pass
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
