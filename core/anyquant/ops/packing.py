"""Packs and unpacks codes, for file formats that have their own layout."""

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import kernels_for
from anyquant.formats.protocol import Format
from anyquant.scheme import Scheme


def pack_codes(codes: SupportsArrayAPI, element: Format) -> Array:
    """Pack codes of any shape into a flat uint8 array, in C order and lowest bits first.

    The codes must be valid for ``element``. They are not checked.
    """
    return kernels_for(codes, Scheme(element, scale_dtype=None)).pack(codes, element)


def unpack_codes(data: SupportsArrayAPI, element: Format, count: int) -> Array:
    """Return the first ``count`` codes that ``pack_codes`` stored in ``data``, as a flat array."""
    return kernels_for(data, Scheme(element, scale_dtype=None)).unpack(data, element, count)
