"""Which schemes the CPU kernels handle. This module does not import Numba."""

import sys

from anyquant import Codebook, Float, Int, PowerOfTwo, Scheme


def has_kernels(scheme: Scheme) -> bool:
    element = scheme.element
    packable = (element.bits <= 8 or element.bits == 16) and sys.byteorder == "little"
    is_power_cast = type(element) is PowerOfTwo and element.bits == 8 and not scheme.scaled
    return packable and (is_describable(element) or is_power_cast)


def is_describable(element: object) -> bool:
    """Return whether a record can describe the format to kernels."""
    if type(element) is Float:
        return element.bits <= 16 and element.min_exponent <= 100
    return type(element) is Int or (type(element) is Codebook and element.bits <= 8)
