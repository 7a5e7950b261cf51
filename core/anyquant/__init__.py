"""Quantize arrays, models and checkpoints, with any array library.

The names for writing plugins are in ``anyquant.extend``.
"""

from anyquant.common.lazy_names import attach_stub
from anyquant.moved import keep_pickled_paths
from anyquant.registry.companions import import_with

_public_name, __dir__, __all__ = attach_stub(__name__)


def __getattr__(name: str) -> object:
    if name != "__version__":
        return _public_name(name)
    from importlib.metadata import version  # It is slow to import.

    return version("anyquant")


keep_pickled_paths()
import_with("jax", "anyquant.ops.pytrees")
import_with("flax", "anyquant.ops.linen_boxes")
import_with("torch", "anyquant_backends.torch.serialization")
