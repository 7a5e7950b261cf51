"""Tells whether the CPU kernels can be loaded. Importing this module does not import Numba."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from anyquant import AnyquantWarning


def has_numba() -> bool:
    """Return whether Numba is installed. An installation may leave it out on purpose."""
    return find_spec("numba") is not None


@cache
def load_numba() -> bool:
    """Import Numba, and return whether that worked. Warn once if it is installed but broken."""
    if not has_numba():
        return False
    try:
        import_module("anyquant_backends.kernels.cpu.vectors")
    except ImportError as error:
        problem = f"the CPU kernels cannot be loaded ({error})"
        warnings.warn(f"{problem}, so the slower reference runs", AnyquantWarning, stacklevel=2)
        return False
    return True
