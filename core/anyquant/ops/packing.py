"""Packs and unpacks codes, for file formats that have their own layout."""

import math

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, device_of, namespace, size_of
from anyquant.dispatch.lookup import kernels_for
from anyquant.formats.protocol import Format
from anyquant.scheme import Scheme


def pack_codes(codes: SupportsArrayAPI, element: Format) -> Array:
    """Pack codes of any shape into a flat uint8 array, in C order and lowest bits first.

    The codes must be valid for ``element``. They are not checked.
    """
    return kernels_for(codes, Scheme(element, scale_dtype=None)).pack(codes, element)


def flip_signs(data: Array, bits: int) -> Array:
    """Flip the top bit of each packed code, which adds or subtracts half the range of integers.

    The stream must end at a whole group of 8 codes.
    """
    xp = namespace(data)
    signs = sum(1 << bit for bit in range(bits - 1, 8 * bits, bits)).to_bytes(bits, "little")
    if len(set(signs)) == 1:
        return data ^ signs[0]
    # Broadcasting is slow over rows of a few bytes.
    repeats = math.gcd(size_of(data) // bits, 256)
    pattern = xp.asarray(list(signs * repeats), dtype=xp.uint8, device=device_of(data))
    return xp.reshape(xp.reshape(data, (-1, bits * repeats)) ^ pattern, data.shape)


def unpack_codes(data: SupportsArrayAPI, element: Format, count: int) -> Array:
    """Return the first ``count`` codes that ``pack_codes`` stored in ``data``, as a flat array."""
    return kernels_for(data, Scheme(element, scale_dtype=None)).unpack(data, element, count)
