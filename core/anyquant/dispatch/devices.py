"""Tells the names of devices from those of backends."""

import sys
from typing import Any

from anyquant.common.arrays import Array, is_dtype
from anyquant.dispatch.lookup import backend_of, backend_with, is_device_object
from anyquant.errors import DTypeError
from anyquant.registry.entries import registry


def destination(x: Array, target: Any, device: Any) -> tuple[str | None, Any]:
    """Return the backend and the device that ``q.to(target, device)`` means for its array ``x``."""
    if is_dtype(target) or is_dtype(device):
        raise DTypeError("to() takes a backend or a device; for a dtype, use q.dequantize(dtype)")
    if target is None or device is not None or registry().find("backends", target):
        return target, device
    if not isinstance(target, str):
        return (None, target) if is_device_object(target) else (target, None)
    kinds = {name.partition(":")[0] for name in backend_of(x).devices()}
    if target == "cpu" and kinds and target not in kinds:  # The library cannot use the host.
        return "numpy", None
    named = ":" in target or target in {"cpu", "cuda", "gpu", *kinds}
    return (None, target) if named else (target, None)


def check_some_backend_has(device: Any) -> None:
    """Raise ``BackendError`` unless ``device`` could hold the arrays of some backend."""
    if device is not None and not is_device_object(device):
        # Libraries that are loaded come first, because importing another one can take seconds.
        backend_with(device, sys.modules)
