"""Tells the names of devices from those of backends."""

import sys
from typing import Any

from anyquant.common.arrays import Array, is_dtype
from anyquant.common.options import is_integer
from anyquant.dispatch.lookup import backend_of, get_backend, host
from anyquant.errors import BackendError, DTypeError
from anyquant.registry.entries import registry


def destination(x: Array, target: Any, device: Any) -> tuple[str | None, Any]:
    """Return the backend and the device that ``q.to(target, device)`` means for its array ``x``."""
    if is_dtype(target) or is_dtype(device):
        raise DTypeError("to() takes a backend or a device; for a dtype, use q.dequantize(dtype)")
    if target is None or device is not None or registry().find("backends", target):
        return target, device
    if not isinstance(target, str):
        return (None, target) if _is_device_object(target) else (target, None)
    kinds = {name.partition(":")[0] for name in backend_of(x).devices()}
    if target == "cpu" and kinds and target not in kinds:  # The library cannot use the host.
        return "numpy", None
    named = ":" in target or target in {"cpu", "cuda", "gpu", *kinds}
    return (None, target) if named else (target, None)


def check_some_backend_has(device: Any) -> None:
    """Raise ``BackendError`` unless ``device`` could hold the arrays of some backend."""
    if device is None or _is_device_object(device):
        return
    probe, known = host().from_buffer(bytearray(1), "uint8", ()), {}
    # Libraries that are loaded come first, because importing another one can take seconds.
    entries = [entry for entry in registry().entries("backends") if entry.library]
    for entry in sorted(entries, key=lambda entry: entry.library not in sys.modules):
        try:
            backend = get_backend(entry.name)
            known[entry.name] = backend.devices()
            if isinstance(device, str):
                backend.adopt(probe, device)
                return
        except BackendError:
            continue
    choices = "; ".join(f"{name} has {', '.join(own)}" for name, own in known.items() if own)
    raise BackendError(f"no backend has the device {device!r}: {choices}")


def _is_device_object(value: object) -> bool:
    kinds = " ".join(kind.__name__.lower() for kind in type(value).__mro__)
    return is_integer(value) or "device" in kinds or "sharding" in kinds
