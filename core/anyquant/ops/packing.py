"""Packing codes for file formats that lay them out their own way."""

from anyquant.common.arrays import Array
from anyquant.dispatch.selection import kernels_for
from anyquant.formats.protocol import Format
from anyquant.scheme import Scheme


def pack_codes(codes: Array, element: Format) -> Array:
    """Valid codes of any shape as one uint8 stream, in C order and lowest bits first."""
    return kernels_for(codes, Scheme(element, scale_dtype=None)).pack(codes, element)


def unpack_codes(data: Array, element: Format, count: int) -> Array:
    """The first ``count`` codes of such a stream."""
    return kernels_for(data, Scheme(element, scale_dtype=None)).unpack(data, element, count)
